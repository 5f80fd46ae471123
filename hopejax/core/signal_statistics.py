"""Statistics of a projection on data: the retained variance (Eq. 1) and output correlations."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from hopejax.core.patches import (
    MAX_SAMPLES,
    Padding,
    sample_patches,
    validate_finite,
    validate_layer_inputs,
)


class SignalStats(NamedTuple):
    """Holds the statistics of a kernel on sample inputs, as returned by `signal_stats`.

    M is the number of filters, and D the number of inputs of a filter.

    Attributes:
        mean_correlation: Mean absolute correlation over pairs of output channels; 0 if M is 1.
        max_correlation: Largest absolute correlation over those pairs; 0 if M is 1.
        variance_kept: Fraction of the input patches' variance that lies in the span of the filters.
            It does not depend on their norms or on the angles between them.
        pca_variance_kept: Upper bound of `variance_kept`, which M principal components reach.
        random_variance_kept: Expected `variance_kept` of M random filters, min(1, M / D).
        correlations: Absolute correlations (M, M). A constant channel has 0 with every other.

    Examples:
        >>> import hopejax
        >>> import numpy as np
        >>> stats = hopejax.signal_stats(np.eye(8, 2), np.random.default_rng(0).random((100, 8)))
        >>> stats.random_variance_kept, stats.correlations.shape
        (0.25, (2, 2))
    """

    mean_correlation: float
    max_correlation: float
    variance_kept: float
    pca_variance_kept: float
    random_variance_kept: float
    correlations: np.ndarray


def signal_stats(
    kernel: ArrayLike,
    inputs: ArrayLike,
    *,
    strides: int | Sequence[int] = 1,
    padding: Padding = "SAME",
) -> SignalStats:
    """Measures how much input variance a kernel retains, and how correlated its outputs are.

    With X a centered sample of up to 8,192 input patches, and Q an orthonormal basis of the span
    of the filters:

        variance_kept = ‖XQ‖_F² / ‖X‖_F²

    It runs in NumPy, so call it outside `jit`.

    Args:
        kernel: Kernel of a convolution (*window, C, M) or a dense layer (C, M), in Flax's layout.
        inputs: Sample inputs of the layer, (batch..., spatial..., C).
        strides: Strides of the layer: an integer, or one for each spatial axis.
        padding: Padding of the layer: "SAME", "VALID", or a (low, high) pair for each spatial axis.

    Returns:
        A `SignalStats`.

    Raises:
        TypeError: If `kernel` or `inputs` is a sparse matrix.
        ValueError: If either is complex or not finite, if the shapes, `strides` or `padding` do
            not match, or if all patches are equal.

    Examples:
        >>> import hopejax
        >>> import numpy as np
        >>> inputs = np.array([[2.0, 0.0], [-2.0, 0.0], [0.0, 1.0], [0.0, -1.0]])
        >>> stats = hopejax.signal_stats(np.array([[0.0], [1.0]]), inputs)
        >>> print(f"{stats.variance_kept:.2f} {stats.pca_variance_kept:.2f}")
        0.20 0.80
    """
    kernel = validate_finite("kernel", kernel)
    if kernel.ndim < 2 or not kernel.size:
        raise ValueError(
            f"kernel must be a non-empty array of shape (*window, C, M), got shape {kernel.shape}."
        )
    inputs = validate_layer_inputs(inputs, kernel.shape)
    window = kernel.shape[:-2]
    axis_strides = np.asarray(strides)
    has_valid_length = axis_strides.size in (1, len(window))
    if not has_valid_length or np.any((axis_strides < 1) | (axis_strides % 1 != 0)):
        raise ValueError(
            f"strides must be a positive integer or a sequence of {len(window)} positive integers "
            f"for a kernel of shape {kernel.shape}, got {strides}."
        )
    is_padding_mode = isinstance(padding, str) and padding in ("SAME", "VALID")
    if not is_padding_mode and np.shape(padding) != (len(window), 2):
        raise ValueError(
            "padding must be 'SAME', 'VALID' or a pair (low, high) for each of "
            f"{len(window)} spatial axes, got {padding!r}."
        )
    patches = sample_patches(inputs, window, MAX_SAMPLES, strides=strides, padding=padding)
    if not len(patches):
        raise ValueError(
            f"inputs must not be smaller than the window {window} after padding, got shape "
            f"{inputs.shape}."
        )
    stats = compute_patch_stats(kernel, patches)
    if stats is None:
        raise ValueError(f"inputs must have nonzero variance, got {len(patches)} equal patches.")
    return stats


def compute_patch_stats(kernel: np.ndarray, patches: np.ndarray) -> SignalStats | None:
    """Computes the `SignalStats` of `kernel` on the flattened input `patches` (N, D).

    Returns None if all patches are equal.
    """
    if not (patches != patches[:1]).any():
        return None
    matrix = kernel.reshape(-1, kernel.shape[-1]).astype(np.float64)
    input_size, num_filters = matrix.shape
    centered = patches.astype(np.float64)
    centered -= centered.mean(0)
    outputs = centered @ matrix
    covariance = outputs.T @ outputs
    total_variance = np.vdot(centered, centered)

    stddevs = np.sqrt(covariance.diagonal())
    stddevs[stddevs == 0] = 1
    correlations = np.minimum(np.abs(covariance) / stddevs / stddevs[:, None], 1)
    np.fill_diagonal(correlations, 0)

    # Normalizing keeps the pseudoinverse from truncating a filter with a small norm.
    norms = np.linalg.norm(matrix, axis=0).clip(np.finfo(np.float32).tiny)
    normalized = matrix / norms
    inverse_cosines = np.linalg.pinv(normalized.T @ normalized, 1e-12, hermitian=True)
    inverse_gram = inverse_cosines / norms / norms[:, None]
    # Both Gram matrices of the patches have the same nonzero eigenvalues, so use the smaller.
    gram = centered.T @ centered if len(centered) >= input_size else centered @ centered.T
    pca_variance = np.linalg.eigvalsh(gram)[-num_filters:].sum()
    return SignalStats(
        mean_correlation=float(correlations.sum() / max(1, num_filters * (num_filters - 1))),
        max_correlation=float(correlations.max()),
        variance_kept=min(1.0, float(np.vdot(inverse_gram, covariance) / total_variance)),
        pca_variance_kept=min(1.0, float(pca_variance / total_variance)),
        random_variance_kept=min(1.0, num_filters / input_size),
        correlations=correlations + np.eye(num_filters),
    )

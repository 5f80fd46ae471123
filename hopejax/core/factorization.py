"""Low-rank factorization of a trained kernel into an orthonormal projection and a model layer."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from hopejax.core.masks import PROJECTION_KERNEL
from hopejax.core.patches import MAX_SAMPLES, sample_patches, validate_finite, validate_layer_inputs
from hopejax.support.system import limit_blas_threads

# Weight of the isotropic prior on the inputs. It decays once the samples outnumber the input size.
_PRIOR_WEIGHT = 0.1
# Added to the gradient moments, relative to their mean. The gradients at an image's positions are
# correlated, so a few images underestimate most directions.
_DAMPING = 0.6
_INLIER_FRACTION = 0.95


class SplitKernel(NamedTuple):
    """Holds a factorized layer as NumPy arrays, as returned by `split_kernel`.

    Attributes:
        projection: Kernel of the projection, with `rank` orthonormal filters.
        model: Kernel of the model layer.
        bias: Bias of the model layer.
        variance_kept: Fraction of the output variance that the two layers reproduce.

    Examples:
        >>> import hopejax
        >>> import numpy as np
        >>> kernel = np.random.default_rng(0).normal(size=(16, 10))
        >>> split = hopejax.split_kernel(kernel)
        >>> layer = hopejax.HopeDense(10, split.rank)
        >>> x = np.ones((2, 16))
        >>> np.allclose(layer.apply({"params": split.params}, x), x @ kernel, atol=0.05)
        True
    """

    projection: np.ndarray
    model: np.ndarray
    bias: np.ndarray
    variance_kept: float

    @property
    def rank(self) -> int:
        """Number of filters of the projection."""
        return self.projection.shape[-1]

    @property
    def params(self) -> dict[str, Any]:
        """The arrays as the parameter tree of a `HopeConv` or a `HopeDense`."""
        model = {"kernel": self.model, "bias": self.bias}
        return {"projection": {PROJECTION_KERNEL: self.projection}, "model": model}


def split_kernel(
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    rank: int | None = None,
    variance: float | None = None,
    inputs: ArrayLike | None = None,
    separable: bool = False,
) -> SplitKernel:
    """Factorizes a trained layer into an orthonormal projection and a model layer.

    The projection U and the model layer's kernel V reproduce the leading principal components of
    the layer's outputs. With W the kernel as a matrix:

        W ≈ U V,  UᵀU = I

    With neither `rank` nor `variance`, the rank is full and the factorization is exact. Grouped,
    dilated and transposed convolutions are not supported. It runs in NumPy, outside `jit`.

    Args:
        kernel: Kernel of a convolution (*window, C, K) or a dense layer (C, K), in Flax's layout.
        bias: Bias (K,) of the layer, if it has one. The result always has a bias, which preserves
            the mean output on `inputs`.
        rank: Number of filters of the projection.
        variance: Fraction of the output variance to retain, in (0, 1], as an alternative to `rank`.
        inputs: Sample inputs of the layer, (batch..., spatial..., C), of which up to 8,192 patches
            are used. Without them, the result is the truncated SVD of the kernel.
        separable: Whether to split an S x T convolution into S x 1 and 1 x T instead of S x T and
            1 x 1. That usually has a much lower error at the same cost.

    Returns:
        A `SplitKernel`, in float32 unless `kernel` is float64.

    Raises:
        TypeError: If an array is sparse, or `rank` is not an integer.
        ValueError: If an array is complex, not finite or of the wrong shape, if `rank` or
            `variance` is out of range, or if both are given.

    Examples:
        >>> import hopejax
        >>> import numpy as np
        >>> split = hopejax.split_kernel(np.diag([3.0, 1.0]), rank=1)
        >>> print(f"{split.variance_kept:.2f}")
        0.90
        >>> split = hopejax.split_kernel(np.ones((3, 3, 8, 16)), rank=4, separable=True)
        >>> split.projection.shape, split.model.shape
        ((3, 1, 8, 4), (1, 3, 4, 16))
    """
    kernel = validate_finite("kernel", kernel)
    if kernel.ndim < 2 or not kernel.size or (separable and kernel.ndim != 4):
        expected = "(S, T, C, K) with separable=True" if separable else "(*window, C, K)"
        raise ValueError(
            f"kernel must be a non-empty array of shape {expected}, got shape {kernel.shape}."
        )
    *window, _, num_filters = kernel.shape
    bias = np.zeros(num_filters) if bias is None else validate_finite("bias", bias)
    if bias.shape != (num_filters,):
        raise ValueError(
            f"bias must have shape ({num_filters},) for a kernel of shape {kernel.shape}, got "
            f"{bias.shape}. The filters must be on the kernel's last axis, as in Flax."
        )
    if rank is not None and variance is not None:
        raise ValueError(f"Pass rank or variance, not both: got rank={rank}, variance={variance}.")
    if variance is not None and not 0 < variance <= 1:
        raise ValueError(f"variance must be a fraction in (0, 1], got {variance}.")
    patches = None
    if inputs is not None:
        inputs = validate_layer_inputs(inputs, kernel.shape)
        projection_window = [window[0], 1] if separable else window
        patches = sample_patches(inputs, projection_window, MAX_SAMPLES)
    with limit_blas_threads():
        components = PrincipalComponents(kernel, separable, patches)
    max_rank = len(components.variances)
    if variance is not None and variance < 1:
        residuals = components.compute_residual_variances()
        rank = 1 + int(np.argmax(residuals[1:] <= (1 - variance) * residuals[0]))
    rank = max_rank if rank is None else rank
    if not 1 <= operator.index(rank) <= max_rank:
        raise ValueError(
            f"rank must be in [1, {max_rank}] for a kernel of shape {kernel.shape}, got {rank}."
        )
    with limit_blas_threads():
        return components.factorize(rank, bias)


def orthonormalize_factors(
    projection: np.ndarray, model: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormalizes the first of two consecutive kernels, preserving their composition.

    Args:
        projection: The first kernel (..., M), with M filters.
        model: The second kernel (..., M, K).

    Returns:
        Q in the shape of `projection`, and `R @ model`, where QR is the QR decomposition of
        `projection` flattened to a matrix with M columns.
    """
    matrix = projection.reshape(-1, projection.shape[-1]).astype(np.float64)
    basis, triangular = np.linalg.qr(matrix)
    basis = basis.reshape(projection.shape)
    return basis.astype(projection.dtype), (triangular @ model).astype(model.dtype)


class PrincipalComponents:
    """Computes the principal components of a layer's outputs, to factorize it at any rank.

    Args:
        kernel: Kernel of the layer, (*window, C, K).
        separable: Whether to split an S x T window into S x 1 and 1 x T.
        patches: Sample input patches of the projection, (N, D).
        gradients: Sample gradients of a loss with respect to the outputs. If given, each direction
            is weighted by its effect on that loss.
        center: Whether to subtract the mean of `patches`, which requires a layer with a bias.
        min_prior_weight: Minimum variance, relative to the mean variance of `patches`, that is
            added to every input direction. It regularizes against unrepresentative samples.

    Attributes:
        variances: Variance along each component, in descending order.
        inlier_variance: Their sum without the 5% of `patches` that have the largest outputs. In a
            transformer, a few tokens can have nearly all of a layer's variance.
    """

    def __init__(
        self,
        kernel: np.ndarray,
        separable: bool = False,
        patches: np.ndarray | None = None,
        gradients: np.ndarray | None = None,
        *,
        center: bool = True,
        min_prior_weight: float = 0,
    ) -> None:
        *window, num_channels, num_filters = kernel.shape
        self._dtype = np.float64 if kernel.dtype == np.float64 else np.float32
        if separable:
            projection_window = [window[0], 1]
            model_window = [1, window[1]]
            # The outputs are then those of each kernel column, before the sum over the columns.
            kernel = kernel.swapaxes(1, 2)
        else:
            projection_window = window
            model_window = [1] * len(window)
        self._projection_shape = (*projection_window, num_channels, -1)
        self._model_shape = (*model_window, -1, num_filters)
        input_size = math.prod(projection_window) * num_channels
        self._matrix = kernel.astype(np.float64).reshape(input_size, -1)
        self._metric_cholesky = None if gradients is None else _compute_moment_cholesky(gradients)
        self._weighted_matrix = self._matrix
        if self._metric_cholesky is not None:
            self._weighted_matrix = self._matrix @ self._metric_cholesky
        self._mean = np.zeros(input_size)
        matrix = self._weighted_matrix
        output_basis = None
        if matrix.shape[0] < matrix.shape[1]:
            # The outputs lie in the row space, in which their covariance matrix is smaller.
            output_basis, triangular = np.linalg.qr(matrix.T)
            matrix = triangular.T
        covariance = matrix.T @ matrix
        self.inlier_variance = covariance.trace()
        if patches is not None:
            if center:
                self._mean = patches.mean(0, dtype=np.float64)
            centered = patches - self._mean
            outputs = centered @ matrix
            # The prior covers directions that no sample spans, which keeps full rank exact.
            prior_weight = max(_PRIOR_WEIGHT * min(1, input_size / len(patches)), min_prior_weight)
            prior = prior_weight * (centered.var() or 1)
            self.inlier_variance *= prior
            self.inlier_variance += _compute_inlier_variance(outputs, center)
            covariance = outputs.T @ outputs / len(outputs) + prior * covariance
        variances, directions = np.linalg.eigh(covariance)
        if output_basis is not None:
            directions = output_basis @ directions
        self.variances = variances[::-1].clip(0)
        self._directions = directions[:, ::-1]

    def compute_residual_variances(self) -> np.ndarray:
        """Computes the unexplained output variance at each rank, from 0 to full rank."""
        return np.append(self.variances[::-1].cumsum()[::-1], 0)

    def factorize(self, rank: int, bias: np.ndarray) -> SplitKernel:
        """Factorizes the layer at `rank`, and adjusts its `bias` to preserve the mean output."""
        directions = self._directions[:, :rank]
        if self._metric_cholesky is None:
            reconstruction = directions
        else:
            reconstruction = np.linalg.solve(self._metric_cholesky.T, directions)
        projection, model = orthonormalize_factors(
            self._weighted_matrix @ directions, reconstruction.T
        )
        mean_error = self._mean @ self._matrix - self._mean @ projection @ model
        bias = bias + mean_error.reshape(-1, len(bias)).sum(0)
        model = model.reshape(rank, -1, len(bias)).swapaxes(0, 1)
        residuals = self.compute_residual_variances()
        return SplitKernel(
            projection=projection.reshape(self._projection_shape).astype(self._dtype),
            model=model.reshape(self._model_shape).astype(self._dtype),
            bias=bias.astype(self._dtype),
            variance_kept=float(1 - residuals[rank] / (residuals[0] or 1)),
        )


def _compute_inlier_variance(outputs: np.ndarray, center: bool) -> float:
    """Computes the total variance of the rows of `outputs` (N, K), excluding the largest.

    It is around their own mean if `center` is true, and otherwise around zero.
    """
    squared_norms = np.square(outputs).sum(1)
    is_inlier = squared_norms <= np.quantile(squared_norms, _INLIER_FRACTION)
    return outputs[is_inlier].var(0).sum() if center else squared_norms[is_inlier].mean()


def _compute_moment_cholesky(samples: np.ndarray) -> np.ndarray:
    """Computes the Cholesky factor of the second-moment matrix of `samples` (N, K).

    A multiple of the identity is added first, so that the matrix is positive definite.
    """
    moments = (samples.T @ samples / len(samples)).astype(np.float64)
    damping = _DAMPING * moments.diagonal().mean() + np.finfo(np.float32).tiny
    return np.linalg.cholesky(moments + damping * np.eye(len(moments)))

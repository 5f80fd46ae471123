"""A penalty on a convolution as a linear operator on its entire input (Wang et al., 2020)."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hopejax.core.arrays import as_matrix, compute_column_products, matmul, use_auto_sharding
from hopejax.core.masks import unbox


@dataclasses.dataclass(frozen=True)
class OperatorPenalty:
    """Penalizes a convolution's deviation from an orthogonal linear operator (Wang et al., 2020).

    Orthonormal filters do not make a convolution orthogonal, because its windows overlap. With A
    the matrix of the convolution on a periodic input with N output positions:

        P = ‖AAᵀ - I‖_F² / N

    If A has more outputs than inputs, AᵀA replaces AAᵀ. Dilation is not supported. This penalty
    determines the filters' norms, so pass `normalize=False` to `hope`.

    Attributes:
        strides: Strides of the convolution: an integer, or one for each spatial axis.

    Raises:
        ValueError: If `strides` is not a positive integer or a sequence of them.

    Examples:
        >>> import hopejax
        >>> import jax.numpy as jnp
        >>> kernel = jnp.eye(4).reshape(2, 2, 1, 4)  # space-to-depth
        >>> print(f"{hopejax.OperatorPenalty(strides=2)(kernel):.2f}")
        0.00
        >>> print(f"{hopejax.OperatorPenalty(strides=1)(kernel):.2f}")
        9.00
    """

    strides: int | Sequence[int] = 1

    def __post_init__(self) -> None:
        strides = np.asarray(self.strides)
        has_invalid_entry = strides.size and (strides.dtype.kind != "i" or strides.min() < 1)
        if strides.ndim > 1 or has_invalid_entry:
            raise ValueError(
                f"strides must be a positive integer or a sequence of them, got {self.strides!r}. "
                "To evaluate the penalty, call OperatorPenalty(strides)(kernel)."
            )
        if strides.ndim:  # A sequence becomes a tuple, because `jit` hashes this object.
            object.__setattr__(self, "strides", tuple(strides.tolist()))

    def __call__(self, kernel: jax.Array) -> jax.Array:
        """Computes the penalty of a kernel.

        Args:
            kernel: A real array (*window, C, M), with any number of spatial axes.

        Returns:
            A scalar in float32, or in float64 for a float64 kernel.

        Raises:
            ValueError: If `kernel` is complex or empty, has fewer than two axes, or does not have
                one spatial axis for each entry of `strides`.
        """
        kernel = unbox(kernel)
        spatial_ndim = kernel.ndim - 2
        if np.ndim(self.strides) and np.size(self.strides) != spatial_ndim:
            raise ValueError(
                f"strides must have one entry per spatial axis, got {self.strides} for a kernel of "
                f"shape {kernel.shape}, which has {spatial_ndim} spatial axes."
            )
        strides = np.broadcast_to(self.strides, max(spatial_ndim, 0))
        return _compute_penalty(kernel, strides=tuple(strides.tolist()))


def _compute_polyphase_kernel(kernel: jax.Array, strides: tuple[int, ...]) -> jax.Array:
    """Computes the polyphase decomposition of `kernel`: an equivalent kernel with stride 1.

    Applying it after a space-to-depth transform with block size `strides` equals applying `kernel`
    with `strides`.
    """
    *window, num_channels, num_filters = kernel.shape
    tap_counts = []
    padding = []
    split_window = []
    for size, stride in zip(window, strides, strict=True):
        tap_count = math.ceil(size / stride)
        tap_counts.append(tap_count)
        padding.append((0, tap_count * stride - size))
        split_window += [tap_count, stride]
    kernel = jnp.pad(kernel, [*padding, (0, 0), (0, 0)])
    kernel = kernel.reshape(*split_window, num_channels, num_filters)
    kernel = jnp.moveaxis(kernel, range(0, 2 * len(window), 2), range(len(window)))
    return kernel.reshape(*tap_counts, -1, num_filters)


def _compute_fourier_angles(window: list[int]) -> np.ndarray:
    """Computes the phase angles of the discrete Fourier transform of a kernel of size `window`.

    The grid has 2n - 1 frequencies along an axis of size n, which avoids aliasing.

    Returns:
        An array with a row for each frequency and a column for each kernel position. The first
        frequency is 0, and each other one represents a conjugate pair ±f.
    """
    grid_shape = 2 * np.array(window, int) - 1
    frequencies = (np.array(list(np.ndindex(*grid_shape))) - grid_shape // 2) / grid_shape
    tap_positions = np.array(list(np.ndindex(*window)))
    return 2 * np.pi * frequencies[len(frequencies) // 2 :] @ tap_positions.T


@jax.jit(static_argnames="strides")
@use_auto_sharding(preserve_sharding=False)
def _compute_penalty(kernel: jax.Array, *, strides: tuple[int, ...]) -> jax.Array:
    """Computes the `OperatorPenalty` of `kernel` with `strides` in the Fourier domain.

    By Parseval's theorem, it is the mean of ‖AᴴA - I‖_F² over the frequencies, where A is the
    Fourier transform of the kernel at one frequency.
    """
    kernel = _compute_polyphase_kernel(as_matrix(kernel).reshape(kernel.shape), strides)
    if kernel.shape[-1] > kernel.shape[-2]:
        kernel = kernel.mT
    *window, input_size, num_filters = kernel.shape
    angles = _compute_fourier_angles(window)
    taps = kernel.reshape(math.prod(window), -1)

    def transform_taps(basis: np.ndarray) -> jax.Array:
        return matmul(jnp.asarray(basis, taps.dtype), taps).reshape(-1, input_size, num_filters)

    real = transform_taps(np.cos(angles))
    imaginary = transform_taps(np.sin(angles))
    gram = compute_column_products(real, real) + compute_column_products(imaginary, imaginary)
    # The sum below has the race of `fusion.py`, so this barrier applies under `allow_fusion` too.
    cross = compute_column_products(real, imaginary)
    gram, cross = lax.optimization_barrier((gram, cross))
    identity = jnp.eye(num_filters, dtype=taps.dtype)
    errors = jnp.square(gram - identity) + jnp.square(cross - cross.mT)
    return (2 * errors.sum() - errors[0].sum()) / (2 * len(angles) - 1)

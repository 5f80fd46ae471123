"""HOPE's orthogonality penalty, its gradient, and alternative penalties on a single kernel.

A kernel has shape (..., M), as in Flax. Its M filters lie along the last axis, and all other axes
are flattened to give the D x M matrix U. Arithmetic is in full float32, or in float64 for a
float64 kernel.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from hopejax.core.arrays import (
    as_matrix,
    compute_inverse_norms,
    downcast_to_dtype,
    matmul,
    rescale_by_power_of_two,
    upcast_to_float32,
    use_auto_sharding,
)
from hopejax.core.axes import KernelAxes
from hopejax.core.operator import OperatorPenalty

Penalty = Callable[[jax.Array], jax.Array]


def transpose_overcomplete_kernel(kernel: jax.Array) -> jax.Array:
    """Flattens and transposes `kernel` if it has more filters (M) than input dimensions (D).

    The M filters then cannot all be orthogonal, but the D rows can. The result is a matrix (M, D),
    or `kernel` unchanged if M <= D.
    """
    num_filters = kernel.shape[-1]
    is_overcomplete = num_filters**2 > kernel.size
    return as_matrix(kernel).T if is_overcomplete else kernel


def _compute_signed_cosines(scaled: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Computes the cosine similarities between the columns of the matrix `scaled` (D, M).

    `scaled` must be an output of `rescale_by_power_of_two`.

    Returns:
        The cosines (M, M), with a zero diagonal, and the inverse norms (1, M) of the columns.
    """
    inverse_norms = compute_inverse_norms(scaled, (0,))
    cosines = matmul(scaled.T, scaled) * inverse_norms.T * inverse_norms
    # The sign of a rounding error would give orthogonal filters a gradient of full magnitude.
    is_negligible = jnp.abs(cosines) <= jnp.finfo(cosines.dtype).eps
    is_diagonal = jnp.eye(len(cosines), dtype=bool)
    return jnp.where(is_negligible | is_diagonal, 0, cosines), inverse_norms


def _compute_absolute_value(x: jax.Array) -> jax.Array:
    """Computes `abs(x)` with a derivative of 0 at x = 0, where the derivative of `jnp.abs` is 1."""
    return x * jnp.sign(x)


def compute_pairwise_cosines(kernel: jax.Array) -> jax.Array:
    """Computes the absolute cosines (M, M) between the filters of `kernel`; 0 on the diagonal."""
    scaled, _ = rescale_by_power_of_two(as_matrix(kernel), (0,))
    cosines, _ = _compute_signed_cosines(scaled)
    return _compute_absolute_value(cosines)


def _compute_correlations(kernel: jax.Array) -> jax.Array:
    return jnp.minimum(compute_pairwise_cosines(kernel), 1) + jnp.eye(
        kernel.shape[-1], dtype="float32"
    )


@jax.jit(static_argnames="axes")
@use_auto_sharding(preserve_sharding=False)
def filter_correlations(kernel: jax.Array, *, axes: KernelAxes | None = None) -> jax.Array:
    """Computes the absolute cosines between the filters of a kernel: the paper's Figure 3.

        C[i, j] = |uᵢ · uⱼ| / (‖uᵢ‖ ‖uⱼ‖)

    Args:
        kernel: A real array, by default of shape (..., M) with its M filters on the last axis.
        axes: Layout of `kernel`, if it is not the default.

    Returns:
        A matrix (M, M), or (K, M, M) if `axes` has a stack or groups, with one matrix for each
        group of each layer. The diagonal is 1. An all-zero filter has cosine 0 with every other.

    Raises:
        TypeError: If `axes` is not a `KernelAxes`.
        ValueError: If `kernel` is complex or empty, has fewer than two axes, or does not match
            `axes`.

    Examples:
        >>> import hopejax
        >>> import jax.numpy as jnp
        >>> kernel = jnp.array([[1.0, 0.6], [0.0, 0.8]])
        >>> print(f"{hopejax.filter_correlations(kernel)[0, 1]:.2f}")
        0.60
        >>> stacked = jnp.ones((3, 16, 4))
        >>> hopejax.filter_correlations(stacked, axes=hopejax.KernelAxes(stack=0)).shape
        (3, 4, 4)
    """
    if axes is None:
        return _compute_correlations(kernel)
    if not isinstance(axes, KernelAxes):
        raise TypeError(f"axes must be a hopejax.KernelAxes, got {axes!r}.")
    correlations = axes.map_groups(_compute_correlations, kernel)
    return correlations[0] if axes.stack == () and axes.groups == 1 else correlations


@jax.jit
@use_auto_sharding(preserve_sharding=True)
def orthogonal_penalty_grad(kernel: jax.Array) -> jax.Array:
    """Computes the gradient of `orthogonal_penalty` in closed form: the paper's Eq. 6.

    With the filters' L2 norms n, the normalized filters N, and C = NᵀN with a zero diagonal:

        dP/dU = N (sign(C) - diag(column sums of |C|)) / n

    Cosines within rounding error of 0 and all-zero filters contribute no gradient.

    Args:
        kernel: A real array (..., M) with its M filters on the last axis.

    Returns:
        The gradient, with the shape and floating-point dtype of `kernel`.

    Raises:
        ValueError: If `kernel` is complex or empty, or has fewer than two axes.

    Examples:
        >>> import hopejax
        >>> import jax.numpy as jnp
        >>> gradient = hopejax.orthogonal_penalty_grad(jnp.array([[1.0, 0.6], [0.0, 0.8]]))
        >>> [round(x, 2) for x in gradient[:, 1].tolist()]
        [0.64, -0.48]
    """
    scaled, scale_factors = rescale_by_power_of_two(as_matrix(kernel), (0,))
    cosines, inverse_norms = _compute_signed_cosines(scaled)
    is_diagonal = jnp.eye(len(cosines), dtype=bool)
    coefficients = jnp.where(is_diagonal, -jnp.abs(cosines).sum(axis=0), jnp.sign(cosines))
    # Applying the norms to the small M x M factor saves two passes over the kernel.
    coefficients = coefficients * inverse_norms.T * (inverse_norms * scale_factors)
    return downcast_to_dtype(matmul(scaled, coefficients).reshape(kernel.shape), kernel.dtype)


@jax.custom_jvp
def _sum_cosines(matrix: jax.Array) -> jax.Array:
    return compute_pairwise_cosines(matrix).sum() / 2


_sum_cosines.defjvps(lambda tangent, _, matrix: (orthogonal_penalty_grad(matrix) * tangent).sum())


@jax.jit
@use_auto_sharding(preserve_sharding=False)
def orthogonal_penalty(kernel: jax.Array) -> jax.Array:
    """Computes HOPE's penalty, the sum of absolute cosines between filters: the paper's Eq. 4.

        P(U) = Σ_{i<j} |uᵢ · uⱼ| / (‖uᵢ‖ ‖uⱼ‖)

    It is 0 for orthogonal filters, and does not depend on their norms. Differentiating it gives
    the closed form of `orthogonal_penalty_grad`.

    Args:
        kernel: A real array (..., M) with its M filters uᵢ on the last axis.

    Returns:
        A scalar in float32, or in float64 for a float64 kernel.

    Raises:
        ValueError: If `kernel` is complex or empty, or has fewer than two axes.

    Examples:
        >>> import hopejax
        >>> import jax.numpy as jnp
        >>> print(f"{hopejax.orthogonal_penalty(jnp.ones((4, 3))):.2f}")  # three parallel pairs
        3.00
    """
    return _sum_cosines(as_matrix(kernel))


def _compute_gram_error(matrix: jax.Array) -> jax.Array:
    return matmul(matrix.T, matrix) - jnp.eye(matrix.shape[1], dtype=matrix.dtype)


@jax.jit
@use_auto_sharding(preserve_sharding=False)
def soft_orthogonality(kernel: jax.Array) -> jax.Array:
    """Computes the soft orthogonality penalty, a squared Frobenius norm.

        P(U) = ‖UᵀU - I‖_F²

    It is 0 for orthonormal filters, so it also penalizes norms other than 1.

    Args:
        kernel: A real array (..., M), which is flattened to the D x M matrix U.

    Returns:
        A scalar in float32, or in float64 for a float64 kernel.

    Raises:
        ValueError: If `kernel` is complex or empty, or has fewer than two axes.

    Examples:
        >>> import hopejax
        >>> import jax.numpy as jnp
        >>> print(f"{hopejax.soft_orthogonality(jnp.array([[1.0, 0.6], [0.0, 0.8]])):.2f}")
        0.72
    """
    return jnp.square(_compute_gram_error(as_matrix(kernel))).sum()


@jax.jit
@use_auto_sharding(preserve_sharding=False)
def mutual_coherence(kernel: jax.Array) -> jax.Array:
    """Computes the largest absolute cosine between two filters.

        P(U) = max_{i≠j} |uᵢ · uⱼ| / (‖uᵢ‖ ‖uⱼ‖)

    Args:
        kernel: A real array (..., M) with its M filters uᵢ on the last axis.

    Returns:
        A scalar in float32, or in float64 for a float64 kernel. It is 0 for a single filter.

    Raises:
        ValueError: If `kernel` is complex or empty, or has fewer than two axes.

    Examples:
        >>> import hopejax
        >>> import jax.numpy as jnp
        >>> print(f"{hopejax.mutual_coherence(jnp.array([[1.0, 0.6], [0.0, 0.8]])):.2f}")
        0.60
    """
    return compute_pairwise_cosines(kernel).max()


@jax.jit
@use_auto_sharding(preserve_sharding=False)
def srip(kernel: jax.Array) -> jax.Array:
    """Computes the spectral restricted isometry property (SRIP) penalty, a spectral norm.

        P(U) = ‖UᵀU - I‖₂

    It uses an exact eigendecomposition instead of power iteration, so it needs no random key.

    Args:
        kernel: A real array (..., M), which is flattened to the D x M matrix U.

    Returns:
        A scalar in float32, or in float64 for a float64 kernel.

    Raises:
        ValueError: If `kernel` is complex or empty, or has fewer than two axes.

    Examples:
        >>> import hopejax
        >>> import jax.numpy as jnp
        >>> print(f"{hopejax.srip(jnp.array([[2.0, 0.0], [0.0, 1.0]])):.2f}")
        3.00
    """
    matrix = as_matrix(kernel)
    eigenvalues, eigenvectors = jnp.linalg.eigh(_compute_gram_error(lax.stop_gradient(matrix)))
    # A constant eigenvector gives the exact gradient, and a finite one at repeated eigenvalues.
    vector = eigenvectors[:, jnp.argmax(jnp.abs(eigenvalues))]
    return _compute_absolute_value(
        jnp.square(matmul(matrix, vector)).sum() - jnp.square(vector).sum()
    )


BUILTIN_PENALTIES = (orthogonal_penalty, soft_orthogonality, mutual_coherence, srip)


@use_auto_sharding(preserve_sharding=True)
def compute_penalty_grad(kernel: jax.Array, *, penalty: Penalty, axes: KernelAxes) -> jax.Array:
    """Computes the gradient of `penalty` with respect to `kernel`, whose layout is `axes`.

    The penalty is summed over the layers and groups of the kernel.
    """
    # `jax.grad` would give the closed form too, but takes longer to trace.
    grad_fn = orthogonal_penalty_grad if penalty is orthogonal_penalty else jax.grad(penalty)
    _, input_axes, filter_axes = axes.partition_axes(kernel.shape)

    def compute_group_gradient(group: jax.Array) -> jax.Array:
        if isinstance(penalty, OperatorPenalty) and filter_axes[0] < input_axes[0]:
            # In Equinox's and PyTorch's layout, the channels come before the window.
            return jnp.moveaxis(grad_fn(jnp.moveaxis(group, 0, -2)), -2, 0)
        operand = transpose_overcomplete_kernel(group) if penalty in BUILTIN_PENALTIES else group
        if operand is group:
            return grad_fn(group)
        return grad_fn(operand).T.reshape(group.shape)

    gradients = axes.map_groups(compute_group_gradient, upcast_to_float32(kernel))
    return axes.merge_matrices(gradients, kernel.shape)

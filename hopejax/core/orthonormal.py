"""Tangent projection and polar retraction on the Stiefel manifold of orthonormal kernels.

A matrix with more filters than input dimensions has orthonormal rows instead. The private functions
take batches of matrices (K, D, M).
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from hopejax.core.arrays import (
    compute_column_products,
    downcast_to_dtype,
    matmul,
    rescale_by_power_of_two,
    upcast_to_float32,
    use_auto_sharding,
)
from hopejax.core.axes import KernelAxes

_MAX_ITERATIONS = 50  # Each iteration multiplies a small singular value by 15/8.
_MAX_GRAM_EIGENVALUE = 1.5  # The iteration diverges for eigenvalues of 7/3 or more.
_TOLERANCE_IN_EPSILONS = 16
_MAX_GRAM_ERROR = 1e15  # The iteration squares the error, which must not overflow.


def _is_wide_matrix(matrices: jax.Array) -> bool:
    return matrices.shape[1] <= matrices.shape[2]


def _compute_inner_products(left: jax.Array, right: jax.Array) -> jax.Array:
    """Computes the pairwise inner products of the columns of `left` and `right`.

    Both are batches of K matrices (K, D, M). If D <= M, the products are between the rows instead.
    """
    return matmul(left, right.mT) if _is_wide_matrix(left) else compute_column_products(left, right)


def _apply_symmetric_factor(matrices: jax.Array, symmetric: jax.Array) -> jax.Array:
    """Multiplies each of `matrices` (K, D, M) by the corresponding matrix in `symmetric`.

    The product is `matrices @ symmetric` if D > M, and `symmetric @ matrices` otherwise.
    """
    is_wide = _is_wide_matrix(matrices)
    return matmul(symmetric, matrices) if is_wide else matmul(matrices, symmetric)


def _compute_max_row_norm(matrices: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(matrices).sum(2).max())


def _get_tolerance(array: jax.Array) -> float:
    return _TOLERANCE_IN_EPSILONS * float(jnp.finfo(array.dtype).eps)


def _compute_gram_errors(matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Computes the Gram error E = G - I, where G is the Gram matrix of each of `matrices`.

    Returns:
        E and E². If the entries of E² are at most 16 machine epsilons by a norm bound, zeros
        replace it.
    """
    gram = _compute_inner_products(matrices, matrices)
    error = gram - jnp.eye(gram.shape[1], dtype=gram.dtype)
    needs_square = _compute_max_row_norm(error) ** 2 > _get_tolerance(error)
    return error, lax.cond(
        needs_square, lambda matrix: matmul(matrix, matrix), jnp.zeros_like, error
    )


def _apply_newton_schulz_step(
    iteration: jax.Array, matrices: jax.Array, error: jax.Array, error_squared: jax.Array
) -> jax.Array:
    """Applies one third-order Newton-Schulz step toward the polar factor of `matrices`.

    Args:
        iteration: Index of the step. Step 0 is scaled to guarantee convergence.
        matrices: The current estimate (K, D, M).
        error: Gram matrices of `matrices` minus the identity.
        error_squared: Matrix square of `error`.
    """
    identity = jnp.eye(error.shape[1], dtype=error.dtype)
    one_norm = jnp.abs(error_squared).sum(1, keepdims=True).max(2, keepdims=True)
    eigenvalue_bound = 1 + jnp.sqrt(one_norm)
    scale = jnp.where(iteration == 0, jnp.minimum(1, _MAX_GRAM_EIGENVALUE / eigenvalue_bound), 1)
    gram = scale * (error + identity)
    gram_squared = scale**2 * (error_squared + 2 * error + identity)
    factor = jnp.sqrt(scale) / 8 * (15 * identity - 10 * gram + 3 * gram_squared)
    return _apply_symmetric_factor(matrices, factor)


def _compute_polar_factor_by_svd(matrices: jax.Array) -> jax.Array:
    """Computes the polar factor (the nearest orthonormal matrix) of each of `matrices` by SVD.

    The matrices may have any norm and rank. A matrix with a non-finite entry gives NaN.
    """
    is_finite = jnp.isfinite(matrices).all((1, 2), keepdims=True)
    scaled, _ = rescale_by_power_of_two(jnp.where(is_finite, matrices, 0), (1, 2))
    left, _, right = jnp.linalg.svd(scaled, full_matrices=False)
    return jnp.where(is_finite, matmul(left, right), jnp.nan)


def _compute_polar_factor(matrices: jax.Array) -> jax.Array:
    """Computes the nearest orthonormal matrix to each of `matrices` by Newton-Schulz iteration.

    For a matrix Y with Gram error E = YᵀY - I, that is Y (I + E)^(-1/2). The loop runs until a
    second-order Taylor series of that expression is accurate, which takes no iterations after a
    typical optimizer step.
    """

    def should_iterate(carry: tuple) -> jax.Array:
        iteration, _, error, error_squared = carry
        truncation_error = _compute_max_row_norm(error) * _compute_max_row_norm(error_squared)
        is_within_tolerance = truncation_error <= _get_tolerance(error)
        # A vectorized maximum may drop the NaN that an overflow leaves, and a sum does not.
        has_converged = is_within_tolerance & jnp.isfinite(error_squared.sum() + error.sum())
        return ~has_converged & (iteration <= _MAX_ITERATIONS)

    def run_iteration(carry: tuple) -> tuple:
        iteration, estimate, error, error_squared = carry
        return iteration + 1, _apply_newton_schulz_step(iteration, estimate, error, error_squared)

    def run_svd_fallback(carry: tuple) -> tuple:
        _, estimate, _, _ = carry
        return _MAX_ITERATIONS + 1, _compute_polar_factor_by_svd(estimate)

    def refine_estimate(carry: tuple) -> tuple:
        iteration, _, error, _ = carry
        # The iteration overflows on a very large step, and cannot increase a zero singular value.
        can_iterate = (jnp.abs(error).sum() < _MAX_GRAM_ERROR) & (iteration < _MAX_ITERATIONS)
        iteration, estimate = lax.cond(can_iterate, run_iteration, run_svd_fallback, carry)
        error, error_squared = _compute_gram_errors(estimate)
        return iteration, estimate, error, error_squared

    error, error_squared = _compute_gram_errors(matrices)
    carry = (0, matrices, error, error_squared)
    _, estimate, error, error_squared = lax.while_loop(should_iterate, refine_estimate, carry)
    return estimate + _apply_symmetric_factor(estimate, 3 / 8 * error_squared - error / 2)


@functools.partial(jax.jit, static_argnames="axes")
@use_auto_sharding(preserve_sharding=True)
def project_gradient(gradient: jax.Array, kernel: jax.Array, *, axes: KernelAxes) -> jax.Array:
    """Projects `gradient` onto the tangent space of the Stiefel manifold at `kernel`.

    `axes` is the layout of both arrays.
    """
    gradients = axes.split_matrices(upcast_to_float32(gradient))
    matrices = axes.split_matrices(upcast_to_float32(kernel))
    products = _compute_inner_products(matrices, gradients)
    projected = gradients - _apply_symmetric_factor(matrices, (products + products.mT) / 2)
    return downcast_to_dtype(axes.merge_matrices(projected, kernel.shape), gradient.dtype)


@functools.partial(jax.jit, static_argnames="axes")
@use_auto_sharding(preserve_sharding=True)
def retract_update(update: jax.Array, kernel: jax.Array, *, axes: KernelAxes) -> jax.Array:
    """Modifies the optimizer's `update` so that `kernel` plus the result is orthonormal.

    That sum is the orthonormal kernel nearest to `kernel + update`. `axes` is the layout of both
    arrays. A matrix whose update is all zeros is treated as frozen, and stays unchanged.
    """
    steps = axes.split_matrices(upcast_to_float32(update))
    matrices = axes.split_matrices(upcast_to_float32(kernel))
    is_frozen = jnp.abs(steps).max((1, 2), keepdims=True) == 0
    # A frozen matrix need not be orthonormal, and must not keep the iteration running.
    identity = jnp.eye(steps.shape[1], steps.shape[2], dtype=steps.dtype)
    targets = jnp.where(is_frozen, identity, matrices + steps)
    steps = jnp.where(is_frozen, 0, _compute_polar_factor(targets) - matrices)
    # An update with less precision than the kernel would round it off the manifold.
    dtype = jnp.promote_types(update.dtype, kernel.dtype)
    return downcast_to_dtype(axes.merge_matrices(steps, kernel.shape), dtype)


@functools.partial(jax.jit, static_argnames="axes")
@use_auto_sharding(preserve_sharding=True)
def orthonormalize_kernel(kernel: jax.Array, *, axes: KernelAxes) -> jax.Array:
    """Computes the orthonormal kernel nearest to `kernel`, whose layout is `axes`.

    It uses an SVD, which is faster than Newton-Schulz iteration if `kernel` is far from
    orthonormal.
    """
    nearest = _compute_polar_factor_by_svd(axes.split_matrices(upcast_to_float32(kernel)))
    nearest = _compute_polar_factor(nearest)  # Reduces the SVD's rounding error.
    return downcast_to_dtype(axes.merge_matrices(nearest, kernel.shape), kernel.dtype)

"""Muon (Jordan et al., 2024): momentum whose singular values are mapped to approximately 1."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from hopejax.core.axes import KernelAxes
from hopejax.core.masks import flatten_with_paths, map_with_paths
from hopejax.ops import get_platform_config

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5


def _run_newton_schulz(kernel: jax.Array) -> jax.Array:
    """Approximately orthogonalizes `kernel` (..., M) by Newton-Schulz iteration.

    `kernel` must have a Frobenius norm of 1, and is flattened to a matrix X with M columns. Each
    iteration multiplies X by a polynomial of XᵀX, so all iterations can run on that small Gram
    matrix. For a tall X, that takes a third of the operations.
    """
    matrix = kernel.reshape(-1, kernel.shape[-1])
    if matrix.shape[0] < matrix.shape[1]:
        return _run_newton_schulz(matrix.T).T.reshape(kernel.shape)
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    gram = matrix.T @ matrix
    factors = []
    for _ in range(_NEWTON_SCHULZ_STEPS):
        factor = a * jnp.eye(len(gram)) + b * gram + c * (gram @ gram)
        factors.append(factor)
        gram = factor @ gram @ factor
    return (matrix @ jnp.linalg.multi_dot(factors)).reshape(kernel.shape)


def scale_by_muon(
    momentum: float, shape_factor: bool = True, axes: Mapping[str, KernelAxes] | None = None
) -> optax.GradientTransformation:
    """Replaces each kernel's gradient by its approximately orthogonalized momentum.

    This extends `optax.contrib.scale_by_muon` to kernels of any layout. The state is the same on
    every platform.

    Args:
        momentum: Decay rate of the gradient's moving average.
        shape_factor: Whether to scale each step by √max(1, outputs / inputs), as in the Muon paper.
        axes: Layout of the kernels, by path. Each layer of a stack and each group is orthogonalized
            separately. Kernels without an entry have their filters on the last axis.

    Returns:
        An `optax.GradientTransformation` for a tree that contains only kernels.

    Examples:
        >>> import jax.numpy as jnp
        >>> from hopejax.transforms import scale_by_muon
        >>> grads = {"kernel": jnp.diag(jnp.array([10.0, 1.0]))}
        >>> tx = scale_by_muon(momentum=0.95)
        >>> updates, state = tx.update(grads, tx.init(grads))
        >>> print(updates["kernel"].diagonal().round())
        [1. 1.]
    """
    # Iterating on the Gram matrix requires full float32 precision.
    iterate_on_gram = get_platform_config().has_fast_float32_matmul
    # Optax cannot express groups, so it receives these kernels as stacks of matrices (K, D, M).
    custom_axes = {path: layout for path, layout in (axes or {}).items() if layout != KernelAxes()}

    def get_dimension_numbers(path: str, kernel: jax.Array) -> optax.contrib.MuonDimensionNumbers:
        input_axes = range(1 if path in custom_axes else 0, kernel.ndim - 1)
        return optax.contrib.MuonDimensionNumbers(tuple(input_axes), -1)

    muon = optax.contrib.scale_by_muon(
        _NEWTON_SCHULZ_COEFFICIENTS,
        ns_steps=0 if iterate_on_gram else _NEWTON_SCHULZ_STEPS,
        beta=momentum,
        weight_dimension_numbers=lambda kernels: map_with_paths(get_dimension_numbers, kernels),
    )

    def split_matrices(path: str, kernel: jax.Array) -> jax.Array:
        return custom_axes[path].split_matrices(kernel) if path in custom_axes else kernel

    def orthogonalize_update(path: str, kernel: jax.Array) -> jax.Array:
        if path in custom_axes:
            return jax.vmap(_run_newton_schulz)(kernel)
        return _run_newton_schulz(kernel)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        shapes = {path: gradient.shape for path, gradient in flatten_with_paths(updates).items()}

        def merge_matrices(path: str, matrices: jax.Array) -> jax.Array:
            if path in custom_axes:
                return custom_axes[path].merge_matrices(matrices, shapes[path])
            return matrices

        def scale_by_shape(path: str, step: jax.Array) -> jax.Array:
            kernel_axes = custom_axes.get(path, KernelAxes())
            input_size, num_filters = kernel_axes.compute_matrix_shape(shapes[path])
            return step * math.sqrt(max(1, num_filters / input_size))

        state = state._replace(mu=map_with_paths(split_matrices, state.mu))
        updates, state = muon.update(map_with_paths(split_matrices, updates), state)
        if iterate_on_gram:
            updates = map_with_paths(orthogonalize_update, updates)
        if shape_factor:
            updates = map_with_paths(scale_by_shape, updates)
        state = state._replace(mu=map_with_paths(merge_matrices, state.mu))
        return map_with_paths(merge_matrices, updates), state

    return optax.GradientTransformation(muon.init, update)

"""Orthogonality statistics for the kernels of a parameter tree."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hopejax.core.arrays import as_matrix, use_auto_sharding
from hopejax.core.axes import Axes, KernelAxes, select_kernels
from hopejax.core.masks import Mask
from hopejax.core.penalties import compute_pairwise_cosines, transpose_overcomplete_kernel


class KernelStats(NamedTuple):
    """Holds the orthogonality statistics of a kernel, as returned by `orthogonality_report`.

    With more filters than input dimensions, the cosines are between the rows of U. Over the layers
    and groups of a kernel, `penalty` is summed, `mean_cosine` is averaged, and `max_cosine` and
    `condition_number` are the maximum. U is the kernel as a matrix with one column per filter.

    Attributes:
        penalty: P(U), the sum of the absolute cosines over all pairs of filters.
        mean_cosine: Mean absolute cosine over those pairs; 0 for a single filter.
        max_cosine: Largest absolute cosine.
        condition_number: Largest singular value of U divided by the smallest; inf if that is 0.

    Examples:
        >>> import hopejax
        >>> import jax.numpy as jnp
        >>> params = {"kernel": jnp.array([[1.0, 0.6], [0.0, 0.8]])}
        >>> stats = hopejax.orthogonality_report(params, "kernel")["kernel"]
        >>> print(f"{stats.max_cosine:.2f} {stats.condition_number:.2f}")
        0.60 2.00
    """

    penalty: jax.Array
    mean_cosine: jax.Array
    max_cosine: jax.Array
    condition_number: jax.Array


def compute_cosine_stats(kernel: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Computes the sum, mean and maximum of the absolute cosines between pairs of filters.

    `kernel` has shape (..., M), with M filters. If M exceeds the input size of a filter, the
    cosines are between the rows of the flattened kernel instead.
    """
    cosines = compute_pairwise_cosines(transpose_overcomplete_kernel(kernel))
    num_pairs = len(cosines) * (len(cosines) - 1) / 2
    total = cosines.sum() / 2
    return total, total / max(1, num_pairs), cosines.max()


def _compute_group_stats(kernel: jax.Array) -> KernelStats:
    singular_values = jnp.linalg.svd(as_matrix(kernel), compute_uv=False)
    max_value = singular_values[0]
    min_value = singular_values[-1]
    condition_number = jnp.where(min_value == 0, jnp.inf, max_value / min_value)
    penalty, mean_cosine, max_cosine = compute_cosine_stats(kernel)
    return KernelStats(penalty, mean_cosine, max_cosine, condition_number)


@functools.partial(jax.jit, static_argnames="axes")
@use_auto_sharding(preserve_sharding=False)
def _compute_kernel_stats(kernel: jax.Array, *, axes: KernelAxes) -> KernelStats:
    stats = axes.map_groups(_compute_group_stats, kernel)
    return KernelStats(
        penalty=stats.penalty.sum(),
        mean_cosine=stats.mean_cosine.mean(),
        max_cosine=stats.max_cosine.max(),
        condition_number=stats.condition_number.max(),
    )


def orthogonality_report(
    params: Any, mask: Mask = None, *, axes: Axes = None
) -> dict[str, KernelStats]:
    """Computes orthogonality statistics for each selected kernel. It also works inside `jit`.

    Args:
        params: A tree of parameters.
        mask: Selects the kernels, as in `add_orthogonal_penalty`.
        axes: Layout of the selected kernels, as in `add_orthogonal_penalty`.

    Returns:
        A dict from each selected kernel's path to its `KernelStats`.

    Raises:
        TypeError: If `axes` has the wrong type.
        ValueError: If `mask` or `axes` does not match `params`.

    Examples:
        >>> import hopejax
        >>> import jax.numpy as jnp
        >>> params = {"Dense_0": {"kernel": jnp.ones((4, 3)), "bias": jnp.zeros(3)}}
        >>> for path, stats in hopejax.orthogonality_report(params, "kernel").items():
        ...     print(f"{path}: {stats.mean_cosine:.2f}")
        Dense_0/kernel: 1.00
    """
    return {
        path: _compute_kernel_stats(kernel, axes=kernel_axes)
        for path, (kernel, kernel_axes) in select_kernels(params, mask, axes).items()
    }

"""Statistics of a kernel and its gradient at one training step."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hopejax.core.arrays import upcast_to_float32, use_auto_sharding
from hopejax.core.axes import KernelAxes
from hopejax.core.diagnostics import compute_cosine_stats
from hopejax.core.penalties import Penalty, compute_penalty_grad


class KernelDynamics(NamedTuple):
    """Holds the scalar statistics of a kernel, or of one layer of a stacked kernel.

    Attributes:
        mean_cosine, max_cosine: Absolute cosines over all pairs of filters.
        min_singular_value, median_singular_value, max_singular_value: Singular values of the kernel
            as a matrix with one column per filter.
        min_length, median_length, max_length: L2 norms of the filters.
        gradient_ratio: Norm of beta times the penalty gradient, divided by the loss gradient norm.
        gradient_angle: Angle between the two gradients, in degrees. Above 90, they conflict.
        penalty: The paper's Eq. 4 without beta, as in `KernelStats`, for any penalty function.
    """

    mean_cosine: Any
    max_cosine: Any
    min_singular_value: Any
    median_singular_value: Any
    max_singular_value: Any
    min_length: Any
    median_length: Any
    max_length: Any
    gradient_ratio: Any
    gradient_angle: Any
    penalty: Any


class _MatrixStats(NamedTuple):
    """Holds statistics with a leading axis over a kernel's matrices: its layers and groups."""

    penalties: jax.Array
    mean_cosines: jax.Array
    max_cosines: jax.Array
    singular_values: jax.Array
    filter_norms: jax.Array
    squared_loss_norms: jax.Array
    squared_penalty_norms: jax.Array
    gradient_products: jax.Array


def _compute_min_median_max(values: jax.Array) -> list[jax.Array]:
    sorted_values = jnp.sort(values.ravel())
    median = (sorted_values[(values.size - 1) // 2] + sorted_values[values.size // 2]) / 2
    return [sorted_values[0], median, sorted_values[-1]]


def _reduce_stats(stats: _MatrixStats, beta: Any) -> jax.Array:
    """Reduces `stats` over its matrices to a float32 vector of the fields of `KernelDynamics`."""
    penalty_norm = jnp.sqrt(stats.squared_penalty_norms.sum())
    loss_norm = jnp.sqrt(stats.squared_loss_norms.sum())
    tiny = jnp.finfo(loss_norm.dtype).tiny
    cosine = stats.gradient_products.sum() / jnp.maximum(penalty_norm * loss_norm, tiny)
    fields = (
        stats.mean_cosines.mean(),
        stats.max_cosines.max(),
        *_compute_min_median_max(stats.singular_values),
        *_compute_min_median_max(stats.filter_norms),
        jnp.where(beta * penalty_norm == 0, 0, beta * penalty_norm / loss_norm),
        jnp.degrees(jnp.arccos(jnp.clip(cosine, -1, 1))),
        stats.penalties.sum(),
    )
    return jnp.array(fields, jnp.float32)


@functools.partial(jax.jit, static_argnames=("penalty", "axes"))
@use_auto_sharding(preserve_sharding=False)
def compute_dynamics(
    kernel: jax.Array, gradient: jax.Array, beta: Any, *, penalty: Penalty, axes: KernelAxes
) -> jax.Array:
    """Computes the statistics of a kernel and its gradients.

    Args:
        kernel: The kernel before the update.
        gradient: Gradient of the loss without the penalty.
        beta: Penalty coefficient at this step.
        penalty: Penalty function.
        axes: Layout of `kernel`.

    Returns:
        A float32 matrix with a column for each field of `KernelDynamics`. The first row describes
        the whole kernel. A stacked kernel has a further row for each of its layers.
    """
    kernel = upcast_to_float32(kernel)
    penalties, mean_cosines, max_cosines = axes.map_groups(compute_cosine_stats, kernel)
    matrices = axes.split_matrices(kernel)
    loss_gradients = axes.split_matrices(upcast_to_float32(gradient))
    penalty_gradients = axes.split_matrices(
        compute_penalty_grad(kernel, penalty=penalty, axes=axes)
    )
    stats = _MatrixStats(
        penalties=penalties,
        mean_cosines=mean_cosines,
        max_cosines=max_cosines,
        singular_values=jnp.linalg.svd(matrices, compute_uv=False),
        filter_norms=jnp.linalg.norm(matrices, axis=1),
        squared_loss_norms=jnp.square(loss_gradients).sum((1, 2)),
        squared_penalty_norms=jnp.square(penalty_gradients).sum((1, 2)),
        gradient_products=(penalty_gradients * loss_gradients).sum((1, 2)),
    )
    kernel_row = _reduce_stats(stats, beta)[None]
    layer_count = len(matrices) // axes.groups
    if layer_count == 1:
        return kernel_row
    layer_stats = jax.tree.map(lambda array: array.reshape(layer_count, -1), stats)
    layer_rows = jax.vmap(_reduce_stats, in_axes=(0, None))(layer_stats, beta)
    return jnp.concatenate([kernel_row, layer_rows])


def create_dynamics_record(step: int, statistics: Mapping[str, Any]) -> dict[str, Any]:
    """Creates a JSON-serializable record of the kernels' statistics at one step.

    Args:
        step: Zero-based index of the optimizer step.
        statistics: By kernel name, the output of `compute_dynamics`, or the first entries of its
            first row.

    Returns:
        A dict with the key "step", and a key such as "max_cosine/NAME" for each `KernelDynamics`
        field and kernel name. The layers of a stacked kernel are named "NAME[0]", "NAME[1]" and so
        on. Undefined and non-finite values are omitted.
    """
    record: dict[str, Any] = {"step": step}
    for kernel_name, rows in statistics.items():
        for row_index, row in enumerate(np.atleast_2d(rows).tolist()):
            name = f"{kernel_name}[{row_index - 1}]" if row_index else kernel_name
            fields = dict(zip(KernelDynamics._fields, row, strict=False))
            if not 0 < fields["gradient_ratio"] < math.inf:
                del fields["gradient_angle"]
            for field, value in fields.items():
                if math.isfinite(value):
                    record[f"{field}/{name}"] = value
    return record

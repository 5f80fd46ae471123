"""A fixed-capacity buffer of kernel statistics, which is the state of `record_dynamics`.

Pickled optimizer states refer to this module by name, so `DynamicsState` must stay here.
"""

import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from hopejax.core.axes import KernelAxes
from hopejax.core.dynamics import KernelDynamics, compute_dynamics, create_dynamics_record
from hopejax.core.masks import flatten_with_paths


class DynamicsState(NamedTuple):
    """Holds the state of `record_dynamics`.

    Attributes:
        record_step: Number of updates so far.
        record_interval: Current number of updates between records.
        records: An array from `create_record_buffer` for each kernel path, whose entry i describes
            update `i * record_interval`.
    """

    record_step: jax.Array
    record_interval: jax.Array
    records: dict[str, jax.Array]


def create_record_buffer(
    capacity: int, shape: tuple[int, ...], axes: KernelAxes, is_detailed: bool
) -> jax.Array:
    """Creates the buffer for `capacity` records of a kernel with `shape` and `axes`.

    If `is_detailed`, a record is the output of `compute_dynamics`. Otherwise it is the first row
    without `penalty`, which is the shape that users' checkpoints have.
    """
    field_count = len(KernelDynamics._fields)
    if not is_detailed:
        return jnp.zeros((capacity, field_count - 1), jnp.float32)
    stack_axes, _, _ = axes.partition_axes(shape)
    layer_count = math.prod(shape[axis] for axis in stack_axes)
    row_count = 1 + layer_count if layer_count > 1 else 1
    return jnp.zeros((capacity, row_count, field_count), jnp.float32)


# Without `jit`, an eager training loop would recompile the `cond` at every step.
@jax.jit(static_argnames="kernel_specs")
def update_records(
    state: DynamicsState, arrays: dict[str, tuple], kernel_specs: tuple
) -> DynamicsState:
    """Increments the step count of `state`, and records kernel statistics at the record interval.

    If the buffer is full, every second record is dropped and the interval doubles.

    Args:
        state: The state of `record_dynamics`.
        arrays: A tuple (kernel, loss gradient, penalty coefficient) for each kernel path.
        kernel_specs: A tuple (path, `KernelAxes`, penalty function) for each kernel.

    Returns:
        The new state.
    """
    step, interval, records = state
    capacity = len(next(iter(records.values())))

    def add_record() -> tuple[jax.Array, dict[str, jax.Array]]:
        stride = jnp.where(step // interval >= capacity, 2, 1)
        new_interval = stride * interval
        rows = jnp.arange(capacity)
        is_new_row = (rows == step // new_interval) & (step % new_interval == 0)
        new_records = {}
        for path, axes, penalty in kernel_specs:
            kernel, gradient, beta = arrays[path]
            new_row = compute_dynamics(kernel, gradient, beta, penalty=penalty, axes=axes)
            retained_rows = jnp.take(records[path], stride * rows, axis=0, mode="clip")
            if retained_rows.ndim == 2:  # The buffer is not detailed.
                new_row = new_row[0, :-1]
            is_new = is_new_row.reshape(-1, *[1] * new_row.ndim)
            new_records[path] = jnp.where(is_new, new_row, retained_rows)
        return new_interval, new_records

    interval, records = lax.cond(step % interval == 0, add_record, lambda: (interval, records))
    return DynamicsState(jnp.asarray(optax.safe_increment(step)), interval, records)


def read_records(states: list[DynamicsState]) -> list[Any]:
    """Converts `states` to a list of dicts in the format of `create_dynamics_record`.

    Args:
        states: The states of one or more `record_dynamics` transformations, as NumPy arrays.
            Records of the same step are merged. Each batch axis that `jax.vmap` added gives one
            level of nested lists.
    """
    batch_shape = np.shape(states[0].record_step)
    if batch_shape:
        return [
            read_records(jax.tree.map(operator.itemgetter(index), states))
            for index in range(batch_shape[0])
        ]
    records_by_step: dict[int, dict[str, Any]] = {}
    for step_count, interval, records in states:
        rows_by_path = flatten_with_paths(records)
        for row, step in enumerate(range(0, int(step_count), int(interval))):
            statistics = {path: rows[row] for path, rows in rows_by_path.items()}
            record = create_dynamics_record(step, statistics)
            records_by_step.setdefault(step, {}).update(record)
    return [records_by_step[step] for step in sorted(records_by_step)]

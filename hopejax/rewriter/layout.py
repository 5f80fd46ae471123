"""Arrays whose axes are stored in another order than the traced program assumes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

# For each axis of the stored array, the axis of the program's array that it holds.
type AxisOrder = tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PermutedArray:
    """Represents the array `x` of a traced program by `array = x.transpose(order)`."""

    array: jax.Array
    order: AxisOrder = dataclasses.field(metadata={"static": True})


def is_permuted(value: Any) -> bool:
    """Returns whether `value` is a `PermutedArray`."""
    return isinstance(value, PermutedArray)


def wrap_array(array: jax.Array, order: Sequence[int]) -> Any:
    """Returns `PermutedArray(array, order)`, or `array` itself if `order` is the identity."""
    if list(order) == sorted(order):
        return array
    return PermutedArray(array, tuple(order))


def permute_axes(value: Any, order: Sequence[int]) -> jax.Array:
    """Returns the program's array for `value`, an array or a `PermutedArray`, in `order`."""
    if is_permuted(value):
        order = [value.order.index(axis) for axis in order]
        value = value.array
    return value if list(order) == sorted(order) else lax.transpose(value, order)


def restore_axes(value: Any) -> Any:
    """Returns the program's array for a `PermutedArray`, and any other `value` unchanged."""
    return permute_axes(value, sorted(value.order)) if is_permuted(value) else value


def match_layout(value: Any, reference: Any) -> Any:
    """Returns `value` with the axis order of `reference`, which need not be permuted."""
    if not is_permuted(reference):
        return restore_axes(value)
    return PermutedArray(permute_axes(value, reference.order), reference.order)

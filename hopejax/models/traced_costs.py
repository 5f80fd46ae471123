"""Counts the multiply-adds of any network by tracing its forward pass."""

import math

import jax
from jax.extend import core

from hopejax import ops
from hopejax.models.adapter import ModelAdapter

_BATCH_SIZE = 2  # A network may squeeze the batch axis of a single image.


def count_network_multiply_adds(adapter: ModelAdapter) -> int | None:
    """Counts the multiply-adds of the convolutions and matrix products of `adapter` on one image.

    Returns:
        The count, or None if there are products in a loop whose trip count depends on the data.
    """
    if adapter.multiply_adds is not None:
        return adapter.multiply_adds
    images = jax.ShapeDtypeStruct((_BATCH_SIZE, *adapter.image_shape), "float32")
    with ops.use_target_platform("portable"):  # Other targets rewrite the convolutions.
        traced = jax.make_jaxpr(adapter.apply_in_eval_mode)(adapter.shapes, images)
    count = _count_jaxpr_multiply_adds(traced.jaxpr)
    return round(count / _BATCH_SIZE) if math.isfinite(count) else None


def _count_jaxpr_multiply_adds(jaxpr: core.Jaxpr) -> float:
    return sum(map(_count_equation_multiply_adds, jaxpr.eqns))


def _count_equation_multiply_adds(equation: core.JaxprEqn) -> float:
    """Counts the multiply-adds of `equation`. The result is infinite if it has no static bound."""
    params = equation.params
    inner_counts = list(map(_count_jaxpr_multiply_adds, core.jaxprs_in_params(params)))
    match equation.primitive.name:
        case "dot_general":
            (contracted_axes, _), _ = params["dimension_numbers"]
            lhs_shape = _get_shape(equation.invars[0])
            fan_in = math.prod(lhs_shape[axis] for axis in contracted_axes)
            return math.prod(_get_shape(equation.outvars[0])) * fan_in
        case "conv_general_dilated":
            kernel_shape = _get_shape(equation.invars[1])
            fan_in = math.prod(
                kernel_shape[axis] for axis in params["dimension_numbers"].rhs_spec[1:]
            )
            # A transposed convolution skips the zeros that dilate its input.
            dilation = math.prod(params["lhs_dilation"])
            return math.prod(_get_shape(equation.outvars[0])) * fan_in / dilation
        case "scan":
            return params["length"] * sum(inner_counts)
        case "cond":
            return max(inner_counts)
        case "while":
            return math.inf if any(inner_counts) else 0
        case _:
            return sum(inner_counts)


def _get_shape(atom: core.Var | core.Literal) -> tuple[int, ...]:
    return atom.aval.shape  # type: ignore[attr-defined]

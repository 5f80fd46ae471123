"""The replacements for single primitives: convolution, pooling, and those that keep the layout.

A rule takes an equation and its operands, which may be `PermutedArray`s. It returns the result, or
None if it does not support the equation.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, primitives

from hopejax.ops.cpu_conv import convolve_on_cpu
from hopejax.ops.cpu_pool import compute_window_maxima, compute_window_sums
from hopejax.ops.windows import MAX_GATHERED_TAPS, AxisWindows
from hopejax.rewriter.layout import is_permuted, permute_axes, wrap_array

type Rule = Callable[[JaxprEqn, Sequence[Any]], Any]

_SUPPORTED_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
_ELEMENTWISE_NAMES = (
    "abs add add_jaxvals and clamp convert_element_type copy div eq erf erfc exp expm1 ge gt "
    "integer_pow le log log1p logistic lt max min mul name ne neg not one_minus_square or pow "
    "reduce_precision rsqrt select_n sign sqrt square stop_gradient sub tanh"
)
# Parameters with an entry for each axis.
_PER_AXIS_PARAMS = ("start_indices", "limit_indices", "strides", "padding_config")


def _has_supported_types(equation: JaxprEqn, spatial_axes: Sequence[int]) -> bool:
    """Returns whether the arrays of `equation` are nonempty, with at most 32-bit floats.

    The sizes of the first operand's `spatial_axes` must not be symbolic.
    """
    avals: list[Any] = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    if any(jax.export.is_symbolic_dim(avals[0].shape[axis]) for axis in spatial_axes):
        return False
    return all(aval.dtype in _SUPPORTED_DTYPES and 0 not in aval.shape for aval in avals)


def _rewrite_conv(equation: JaxprEqn, operands: Sequence[Any]) -> Any:
    params = equation.params
    # Each spec lists the batch or filter axis, the channel axis, and the spatial axes.
    input_spec, kernel_spec, output_spec = params["dimension_numbers"]
    if (
        params["lhs_dilation"] != (1, 1)
        or params["batch_group_count"] != 1
        or params["precision"] is not None
        or not _has_supported_types(equation, input_spec[1:])
    ):
        return None
    x = permute_axes(operands[0], (*input_spec[2:], *input_spec[:2]))
    kernel = permute_axes(operands[1], (*kernel_spec[2:], kernel_spec[1], kernel_spec[0]))
    geometry = (params[name] for name in ("window_strides", "padding", "rhs_dilation"))
    vertical, horizontal = map(AxisWindows, x.shape[:2], kernel.shape[:2], *geometry)
    y = convolve_on_cpu(x, kernel, (vertical, horizontal))
    output_type: Any = equation.outvars[0].aval
    return wrap_array(y.astype(output_type.dtype), (*output_spec[2:], *output_spec[:2]))


def _rewrite_pool(equation: JaxprEqn, operands: Sequence[Any]) -> Any:
    params = equation.params
    (x,) = operands
    input_type: Any = equation.invars[0].aval
    names = ("window_dimensions", "window_strides", "padding", "window_dilation")
    axes = list(map(AxisWindows, input_type.shape, *(params[name] for name in names)))
    spatial_axes = [index for index, axis in enumerate(axes) if not axis.is_pointwise()]
    if (
        len(spatial_axes) != 2
        or set(params["base_dilation"]) != {1}
        or not _has_supported_types(equation, spatial_axes)
        or math.prod(params["window_dimensions"]) > MAX_GATHERED_TAPS
        or not all(axes[index].reads_pixels() for index in spatial_axes)
    ):
        return None
    stored_axes = x.order if is_permuted(x) else range(len(axes))
    order = spatial_axes + [index for index in stored_axes if index not in spatial_axes]
    x = permute_axes(x, order)
    pixel_shape = x.shape[2:]
    x = x.reshape(*x.shape[:2], math.prod(pixel_shape[:-1]), math.prod(pixel_shape[-1:]))
    is_maximum = equation.primitive is primitives.reduce_window_max_p
    pool_fn = compute_window_maxima if is_maximum else compute_window_sums
    y = pool_fn(x, (axes[order[0]], axes[order[1]]))
    return wrap_array(y.reshape(*y.shape[:2], *pixel_shape), order)


def _rewrite_in_same_layout(equation: JaxprEqn, operands: Sequence[Any]) -> Any:
    """Applies a primitive whose result has the axes of its operands, in an operand's layout."""
    permuted = list(filter(is_permuted, operands))
    if not permuted:
        return None
    # An operand that is broadcast is the cheaper one to transpose.
    order = min(permuted, key=lambda operand: operand.array.shape.count(1)).order
    params = dict(equation.params)
    for name in _PER_AXIS_PARAMS:
        if params.get(name) is not None:
            params[name] = tuple(params[name][axis] for axis in order)
    if "dimension" in params:
        params["dimension"] = order.index(params["dimension"])
    arrays = [
        permute_axes(operand, order) if is_permuted(operand) or jnp.ndim(operand) else operand
        for operand in operands
    ]
    return wrap_array(equation.primitive.bind(*arrays, **params), order)


def _rewrite_reduction(equation: JaxprEqn, operands: Sequence[Any]) -> Any:
    (x,) = operands
    if not is_permuted(x):
        return None
    axes = equation.params["axes"]
    stored_axes = tuple(sorted(x.order.index(axis) for axis in axes))
    y = equation.primitive.bind(x.array, **equation.params | {"axes": stored_axes})
    kept_axes = [axis for axis in x.order if axis not in axes]
    return wrap_array(y, [sorted(kept_axes).index(axis) for axis in kept_axes])


def _rewrite_transpose(equation: JaxprEqn, operands: Sequence[Any]) -> Any:
    (x,) = operands
    permutation = equation.params["permutation"]
    if not is_permuted(x):
        return wrap_array(x, [permutation.index(axis) for axis in sorted(permutation)])
    return wrap_array(x.array, [permutation.index(axis) for axis in x.order])


def _rewrite_reshape(equation: JaxprEqn, operands: Sequence[Any]) -> Any:
    """Keeps the layout if `equation` only inserts or removes axes of size 1."""
    x = operands[0]
    old_type: Any = equation.invars[0].aval
    new_type: Any = equation.outvars[0].aval
    old_axes = [axis for axis, size in enumerate(old_type.shape) if size != 1]
    new_axes = [axis for axis, size in enumerate(new_type.shape) if size != 1]
    if (
        not is_permuted(x)
        or [old_type.shape[axis] for axis in old_axes]
        != [new_type.shape[axis] for axis in new_axes]
        or (equation.primitive is primitives.reshape_p and equation.params["dimensions"])
    ):
        return None
    order = [axis for axis, size in enumerate(new_type.shape) if size == 1]
    order += [new_axes[old_axes.index(axis)] for axis in x.order if axis in old_axes]
    return wrap_array(x.array.reshape([new_type.shape[axis] for axis in order]), order)


RULES: dict[Any, Rule] = {
    primitives.conv_general_dilated_p: _rewrite_conv,
    primitives.reduce_window_max_p: _rewrite_pool,
    primitives.reduce_window_sum_p: _rewrite_pool,
    primitives.reduce_sum_p: _rewrite_reduction,
    primitives.reduce_max_p: _rewrite_reduction,
    primitives.transpose_p: _rewrite_transpose,
    primitives.reshape_p: _rewrite_reshape,
    primitives.squeeze_p: _rewrite_reshape,
    primitives.broadcast_in_dim_p: _rewrite_reshape,
    primitives.concatenate_p: _rewrite_in_same_layout,
    primitives.pad_p: _rewrite_in_same_layout,
    primitives.slice_p: _rewrite_in_same_layout,
    **{
        getattr(primitives, f"{name}_p"): _rewrite_in_same_layout
        for name in _ELEMENTWISE_NAMES.split()
    },
}

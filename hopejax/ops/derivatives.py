"""Gives an operation a custom backward pass while keeping forward-mode differentiation.

`jax.custom_vjp` does not support forward mode, and `jax.custom_jvp` leaves the backward pass to
JAX. So the output's tangent is a primitive: forward mode evaluates it, and reverse mode transposes
it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from hopejax.ops.isolation import isolate_products

ConvFn = Callable[[jax.Array, jax.Array], jax.Array]

# Computes `linear_fn(*tangents, *constants)`, whose transpose is `transpose_fn(dy, *constants)`.
_tangent_p = Primitive("hopejax_tangent")


def apply_linear_map(
    linear_fn: Callable[..., jax.Array],
    transpose_fn: Callable[..., Sequence[jax.Array]],
    tangents: Sequence[jax.Array],
    constants: Sequence[jax.Array],
) -> jax.Array:
    """Computes `linear_fn(*tangents, *constants)`, in the JVP rule of a `jax.custom_jvp`.

    Reverse mode calls `transpose_fn(dy, *constants)` instead, which returns the cotangent of each
    of `tangents`.
    """
    return _tangent_p.bind(
        *tangents,
        *constants,
        linear_fn=linear_fn,
        transpose_fn=transpose_fn,
        tangent_count=len(tangents),
    )


def define_custom_conv(
    forward_fn: Callable[[jax.Array, jax.Array], tuple[jax.Array, tuple[jax.Array, ...]]],
    backward_fn: Callable[[Any, jax.Array], tuple[jax.Array, jax.Array]],
    reference_fn: ConvFn,
) -> ConvFn:
    """Returns a convolution that uses `backward_fn` in reverse mode.

    Args:
        forward_fn: Maps `(x, kernel)` to the output and a tuple of residuals, as for
            `jax.custom_vjp`.
        backward_fn: Maps the residuals and the output's cotangent to the cotangents of `x` and
            `kernel`.
        reference_fn: The same convolution in operations that JAX can differentiate. Forward mode
            uses it.

    Returns:
        A function of `(x, kernel)` that supports both modes of differentiation and `jax.vmap`.
    """

    def compute_tangent(dx: Any, dkernel: Any, x: Any, kernel: Any, *_residuals: Any) -> jax.Array:
        return reference_fn(dx, kernel) + reference_fn(x, dkernel)

    def compute_cotangents(
        dy: Any, _x: Any, _kernel: Any, *residuals: Any
    ) -> tuple[jax.Array, jax.Array]:
        return backward_fn(residuals, dy)

    @jax.custom_jvp
    def conv(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return forward_fn(x, kernel)[0]

    @conv.defjvp
    def compute_conv_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        y, residuals = forward_fn(*primals)
        constants = (*primals, *residuals)
        return y, apply_linear_map(compute_tangent, compute_cotangents, tangents, constants)

    return conv


def replace_backward_pass(
    conv_fn: ConvFn, backward_fn: Callable[[Any, jax.Array], tuple[jax.Array, jax.Array]]
) -> ConvFn:
    """Returns `conv_fn` with the backward pass `backward_fn`, whose residuals are `(x, kernel)`."""
    return define_custom_conv(lambda *inputs: (conv_fn(*inputs), inputs), backward_fn, conv_fn)


def _evaluate_tangent(*operands: Any, linear_fn: Callable, **_params: Any) -> Any:
    return linear_fn(*operands)


def _infer_tangent_type(*avals: Any, linear_fn: Callable, **_params: Any) -> Any:
    return jax.make_jaxpr(linear_fn)(*avals).out_avals[0]


def _differentiate_tangent(
    primals: Sequence[Any], tangents: Sequence[Any], *, linear_fn: Callable, **_params: Any
) -> Any:
    return jax.jvp(linear_fn, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _transpose_tangent(
    dy: Any, *operands: Any, transpose_fn: Callable, tangent_count: int, **_params: Any
) -> list[Any]:
    constants = operands[tangent_count:]
    cotangents = list(transpose_fn(ad.instantiate_zeros(dy), *constants))
    cotangents += [None] * len(constants)
    return [
        cotangent if ad.is_undefined_primal(operand) else None
        for operand, cotangent in zip(operands, cotangents, strict=True)
    ]


def _batch_tangent(
    axis_data: Any,
    operands: Sequence[Any],
    batch_axes: Sequence[int | None],
    *,
    linear_fn: Callable,
    transpose_fn: Callable,
    tangent_count: int,
) -> tuple[Any, int | None]:
    """Implements the `jax.vmap` rule of `apply_linear_map`.

    Args:
        axis_data: The mapped axis, including its size.
        operands: The tangents, followed by the constants.
        batch_axes: Batch axis of each operand, or None for an unbatched one.
        linear_fn: Computes the output tangent from `operands`.
        transpose_fn: The transpose of `linear_fn`.
        tangent_count: Number of tangents in `operands`.

    Returns:
        The result and its batch axis, which is None if no operand is batched.
    """
    tangents = operands[:tangent_count]
    constants = operands[tangent_count:]
    if all(axis is None for axis in batch_axes):
        return apply_linear_map(linear_fn, transpose_fn, tangents, constants), None
    # All tangents get a leading batch axis, because the transpose gives one to all cotangents.
    tangents = [
        jnp.broadcast_to(x, (axis_data.size, *x.shape))
        if axis is None
        else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(tangents, batch_axes[:tangent_count], strict=True)
    ]
    constant_axes = tuple(batch_axes[tangent_count:])
    result = apply_linear_map(
        jax.vmap(linear_fn, in_axes=(0,) * tangent_count + constant_axes),
        # The transpose of the broadcast above is a reduction over the results of matrix products.
        jax.vmap(isolate_products(transpose_fn), in_axes=(0, *constant_axes)),
        tangents,
        constants,
    )
    return result, 0


_tangent_p.def_impl(_evaluate_tangent)
_tangent_p.def_abstract_eval(_infer_tangent_type)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_evaluate_tangent, multiple_results=False))
ad.primitive_jvps[_tangent_p] = _differentiate_tangent
ad.primitive_transposes[_tangent_p] = _transpose_tangent
batching.fancy_primitive_batchers[_tangent_p] = _batch_tangent

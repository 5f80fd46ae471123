"""Recognizes the `(x - mean) * scale` of batch normalization, to give it a cheaper derivative.

Automatic differentiation stores `x - mean` and the scaled cotangent, and sums over each of them.
The derivative here sums only the cotangent and its product with `x`, and stores nothing.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var, primitives

from hopejax.rewriter.layout import PermutedArray, is_permuted, permute_axes


def rewrite_normalization(
    equation: JaxprEqn, producers: Mapping[Var, JaxprEqn], read_value: Callable[[Any], Any]
) -> PermutedArray | None:
    """Evaluates `equation` if it multiplies or divides centered images by a broadcast array.

    Args:
        equation: Any equation.
        producers: The equation that computes each earlier variable.
        read_value: Returns the value of an earlier variable or a literal.

    Returns:
        The result, or None if `equation` does not have that form.
    """
    if equation.primitive not in (primitives.mul_p, primitives.div_p):
        return None
    centered, factor = equation.invars
    subtraction = None if isinstance(centered, Literal) else producers.get(centered)
    if subtraction is None or subtraction.primitive is not primitives.sub_p:
        return None
    atoms: list[Any] = [*subtraction.invars, factor, *equation.outvars]
    x_shape, mean_shape, factor_shape, result_shape = (atom.aval.shape for atom in atoms)
    x = read_value(atoms[0])
    if (
        not is_permuted(x)
        or any(atom.aval.dtype != jnp.float32 for atom in atoms)
        or x_shape != result_shape
        or mean_shape != factor_shape
        or mean_shape in ((), x_shape)
    ):
        return None
    mean, scale = (permute_axes(read_value(atom), x.order) for atom in atoms[1:3])
    if equation.primitive is primitives.div_p:
        scale = 1 / scale
    return PermutedArray(_center_and_scale(x.array, mean, scale), x.order)


@jax.custom_jvp
def _center_and_scale(x: jax.Array, mean: jax.Array, scale: jax.Array) -> jax.Array:
    return (x - mean) * scale


@_center_and_scale.defjvp
def _compute_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    x, mean, scale = primals
    dx, dmean, dscale = tangents
    dy = dx * scale + x * dscale - (dmean * scale + mean * dscale)
    return _center_and_scale(x, mean, scale), dy

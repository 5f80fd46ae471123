"""Array utilities that make the penalties independent of dtype, scale and sharding."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from hopejax.core.fusion import call_function_with_barriers, insert_cpu_barrier
from hopejax.core.masks import unbox


def upcast_to_float32(x: jax.Array) -> jax.Array:
    """Casts `x` to float32 unless it is float64, and raises ValueError if it is complex."""
    if jnp.iscomplexobj(x):
        raise ValueError(f"kernel must be real, got dtype {x.dtype}.")
    return x.astype(jnp.float64 if x.dtype == jnp.float64 else jnp.float32)


def downcast_to_dtype(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Casts `x` to the floating-point `dtype`, clipping finite values to the range of `dtype`.

    If `dtype` is not a floating-point type, `x` is returned unchanged.
    """
    if x.dtype == dtype or not jnp.issubdtype(dtype, jnp.floating):
        return x
    max_value = float(jnp.finfo(dtype).max)
    return jnp.where(jnp.isfinite(x), jnp.clip(x, -max_value, max_value), x).astype(dtype)


def as_matrix(kernel: jax.Array) -> jax.Array:
    """Flattens all but the last axis of `kernel` (..., M), giving a matrix with M columns.

    The result is float32, or float64 for a float64 kernel.
    """
    if kernel.ndim < 2 or kernel.size == 0:
        raise ValueError(
            f"kernel must have shape (..., inputs, filters) with no empty axis, got {kernel.shape}."
        )
    return upcast_to_float32(kernel).reshape(-1, kernel.shape[-1])


def matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    """Computes `left @ right` at the highest matmul precision.

    On a CPU, an optimization barrier follows the product, to avoid a data race in XLA's fused
    operations (see `fusion.py`).
    """
    # A GPU's default, TF32, has three significant digits: too few for the sign of a small cosine.
    multiply = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    return call_function_with_barriers(multiply, insert_cpu_barrier, left, right)


def compute_column_products(left: jax.Array, right: jax.Array) -> jax.Array:
    """Computes `left.mT @ right` for the matrix batches `left` (K, D, M) and `right` (K, D, N)."""
    # Fusing the transpose into a batched product makes it four times as slow on a CPU.
    return matmul(lax.optimization_barrier(left.mT) if len(left) > 1 else left.mT, right)


def compute_inverse_norms(scaled: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Computes the inverse L2 norms of `scaled` along `axes`, keeping those axes with size 1.

    `scaled` must be an output of `rescale_by_power_of_two`. A zero vector gives a finite value.
    """
    # A nonzero rescaled vector has a norm of at least 1, so the lower bound affects only zeros.
    return lax.rsqrt(jnp.maximum(jnp.square(scaled).sum(axes, keepdims=True), 0.5))


def rescale_by_power_of_two(x: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Scales each vector of `x` along `axes` so that its largest absolute value is in [1, 4).

    The squares of the result can then be summed without overflow, and without underflow to zero.

    Returns:
        `x * factors` and `factors`, which has size 1 along `axes`. The factors are powers of two,
        so the product is exact. They are 0 for vectors whose inverse norm could overflow.
    """
    finfo = jnp.finfo(x.dtype)
    max_abs = jnp.abs(lax.stop_gradient(x)).max(axes, keepdims=True)
    exponent = jnp.minimum(max_abs, 1 / finfo.tiny).view(f"int{finfo.bits}") >> finfo.nmant
    exponent_bias = finfo.maxexp - 1
    negated_exponent = 2 * exponent_bias - exponent
    inverse = (negated_exponent << finfo.nmant).view(x.dtype)
    factors = jnp.where(max_abs < finfo.tiny / finfo.eps, 0, inverse)
    return x * factors, factors


def use_auto_sharding[Function: Callable[..., Any]](
    *, preserve_sharding: bool
) -> Callable[[Function], Function]:
    """Returns a decorator that lets a function of arrays run on a mesh with explicit axes.

    Such a mesh rejects reshapes and products along sharded axes, so the function runs with
    automatic axes. Its first argument may be boxed, for example in an `nnx.Param`, and its keyword
    arguments are not traced.

    Args:
        preserve_sharding: Whether the output has the first argument's sharding. If not, it is
            replicated.
    """

    def decorate_function(function: Function) -> Function:
        @functools.wraps(function)
        def call_function_with_auto_axes(kernel: jax.Array, *args: Any, **kwargs: Any) -> Any:
            kernel = unbox(kernel)
            bound_fn = functools.partial(function, **kwargs)
            sharding = jax.typeof(kernel).sharding
            mesh = sharding.mesh
            if not mesh.explicit_axes:
                return bound_fn(kernel, *args)
            out_sharding = sharding if preserve_sharding else NamedSharding(mesh, PartitionSpec())
            with jax.sharding.use_abstract_mesh(mesh):
                auto_sharded_fn = jax.sharding.auto_axes(
                    bound_fn, axes=mesh.explicit_axes, out_sharding=out_sharding
                )
                return auto_sharded_fn(kernel, *args)

        return cast(Function, call_function_with_auto_axes)

    return decorate_function

"""A workaround for a data race in XLA's CPU backend.

XLA fuses a reduction with the matrix products that feed it. In jax 0.12.2, a fusion of two chained
products and a reduction over their rows sometimes loses one thread's partial sum. The reduction or
one of the products may be the caller's, so each product here ends in an optimization barrier.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

type Barrier = Callable[[Any], Any]

_is_fusion_allowed = jax.make_user_context(False)  # part of jit's cache key


def allow_fusion() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which `call_function_with_barriers` inserts no barriers.

    The optimization barriers prevent a data race in XLA's fused CPU operations. Disable them only
    where a test checks that the compiled HLO contains no affected fusion.
    """
    return _is_fusion_allowed(True)


def insert_cpu_barrier(arrays: Any) -> Any:
    """Applies an optimization barrier to `arrays` on the CPU, and is a no-op elsewhere."""
    return lax.platform_dependent(arrays, cpu=lax.optimization_barrier, default=lambda x: x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _insert_derivative_barrier(barrier: Barrier, x: jax.Array) -> jax.Array:
    """Returns `x` unchanged, and applies the optimization `barrier` to its derivative."""
    return x


@_insert_derivative_barrier.defjvp
def _compute_barrier_jvp(barrier: Barrier, primals: tuple, tangents: tuple) -> tuple:
    return _insert_derivative_barrier(barrier, *primals), barrier(*tangents)


def call_function_with_barriers[Result](
    function: Callable[..., Result], barrier: Barrier, *arguments: Any
) -> Result:
    """Calls `function(*arguments)`, preventing XLA from fusing it with subsequent operations.

    `barrier` inserts an optimization barrier. It is applied to the result and to the gradients of
    `arguments`, except inside the `allow_fusion` context.
    """
    if _is_fusion_allowed.value:
        return function(*arguments)
    # Constants have no gradient, and `function` may rely on their being concrete.
    wrapped_arguments = [
        _insert_derivative_barrier(barrier, x) if isinstance(x, jax.core.Tracer) else x
        for x in arguments
    ]
    return barrier(function(*wrapped_arguments))

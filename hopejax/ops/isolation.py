"""Applies the workaround of `core/fusion.py` to the operations that are traced for a CPU."""

import functools
from collections.abc import Callable
from typing import Any, cast

from jax import lax

from hopejax.core.fusion import call_function_with_barriers
from hopejax.ops.platform import is_cpu_target


def isolate_products[Function: Callable[..., Any]](function: Function) -> Function:
    """Wraps `function` so that XLA cannot fuse its matrix products with the caller's operations.

    This avoids a data race in XLA's CPU backend, in the forward and backward passes. It has no
    effect on other platforms. The returned function takes positional arguments only.
    """

    @functools.wraps(function)
    def call_isolated_function(*arguments: Any) -> Any:
        if not is_cpu_target():
            return function(*arguments)
        return call_function_with_barriers(function, lax.optimization_barrier, *arguments)

    return cast(Function, call_isolated_function)

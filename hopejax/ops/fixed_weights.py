"""Compiles a function with constant weights, so that the CPU transforms each kernel only once."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax

from hopejax.ops.platform import get_compiler_options

# The transformed copies of one kernel, keyed by the bytes of the transform's matrix.
TransformCache = dict[bytes, jax.Array]
# Keyed by `id(kernel)`. The entry references the kernel, so that its id cannot be reused.
_CachesByKernel = dict[int, tuple[jax.Array, TransformCache]]

_active_caches: ContextVar[_CachesByKernel | None] = ContextVar("active_caches", default=None)


def jit_with_fixed_weights(
    function: Callable[[Any, Any], jax.Array], weights: Any
) -> Callable[[Any], jax.Array]:
    """Compiles `function(weights, x)` as a function of `x`, with `weights` as constants.

    Args:
        function: A function of the weights and an input.
        weights: A pytree of arrays. On a CPU, `conv` caches the Winograd transforms of its kernels.

    Returns:
        A jitted function of `x`. The programs for all shapes of `x` share the cached transforms.

    Examples:
        >>> import numpy as np
        >>> from hopejax import ops
        >>> scale_fn = ops.jit_with_fixed_weights(lambda scale, x: scale * x, 2.0)
        >>> scale_fn(np.ones(2)).tolist()
        [2.0, 2.0]
    """
    caches: _CachesByKernel = {}

    def apply_function(x: Any) -> jax.Array:
        token = _active_caches.set(caches)
        try:
            return function(weights, x)
        finally:
            _active_caches.reset(token)

    return jax.jit(apply_function, compiler_options=get_compiler_options())


def get_transform_cache(kernel: jax.Array) -> TransformCache | None:
    """Returns the cache of Winograd transforms for `kernel`, creating it on first use.

    Returns None outside `jit_with_fixed_weights`, or if `kernel` is a tracer.
    """
    caches = _active_caches.get()
    if caches is None or isinstance(kernel, jax.core.Tracer):
        return None
    _, cache = caches.setdefault(id(kernel), (kernel, {}))
    return cache

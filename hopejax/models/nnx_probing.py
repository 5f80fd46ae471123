"""Captures the inputs of an NNX network's layers, inside any transformation.

A stored tracer would escape from `nnx.remat`, and a Variable cannot be set inside every `nnx.scan`
or `nnx.vmap`. So each input is returned as the gradient of a placeholder, which JAX propagates
through all of them. XLA then removes the rest of the backward pass.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from hopejax.models.adapter import ModelAdapter, Variables
from hopejax.models.nnx_adapter import NnxModelAdapter
from hopejax.nnx.graph import list_modules
from hopejax.nnx.layers import ModelLayer, Projection

# Maps a layer's path and its input to the value that the layer receives.
_InputHook = Callable[[str, jax.Array], jax.Array]


def find_layers(module: Any, layer_paths: Collection[str]) -> dict[str, Any]:
    """Returns the dense layers and convolutions of `module` that are at `layer_paths`, by path."""
    layers = {}
    for path, layer in list_modules(module).items():
        is_supported = isinstance(layer, nnx.Linear | nnx.Conv | Projection | ModelLayer)
        if is_supported and path in layer_paths:
            layers[path] = layer
    return layers


def capture_inputs(
    adapter: ModelAdapter, variables: Variables, images: jax.Array, layer_paths: Collection[str]
) -> dict[str, jax.Array]:
    """Computes the float32 input of each layer's first call in evaluation mode, by layer path.

    Layers that are not called, or whose kernels are stacked for `nnx.scan` or `nnx.vmap`, are
    omitted. The input is zero for a layer that a loop calls repeatedly, or that has no gradient.

    Args:
        adapter: The `NnxModelAdapter` of the network.
        variables: The network's variable collections.
        images: The network's input.
        layer_paths: Paths of the layers, with components separated by "/".
    """
    assert isinstance(adapter, NnxModelAdapter)
    layers = find_layers(adapter.module, layer_paths)
    unstacked_paths = [path for path, layer in layers.items() if not _is_stacked(layer)]
    shapes: dict[str, tuple[int, ...]] = {}

    def apply_with_hook(hook_fn: _InputHook) -> jax.Array:
        module = adapter.create_eval_module(variables)
        for path, layer in find_layers(module, unstacked_paths).items():
            layer.__class__ = _create_hooked_type(layer.__class__)
            layer.input_hook_fn = functools.partial(hook_fn, path)
        return adapter.call_in_eval_mode(module, images).sum()

    def record_shape(path: str, x: jax.Array) -> jax.Array:
        shapes.setdefault(path, x.shape)
        return x

    def apply_with_placeholders(placeholders: dict[str, Any]) -> jax.Array:
        unused = dict(placeholders)
        return apply_with_hook(
            lambda path, x: _expose_input(x, unused.pop(path)) if path in unused else x
        )

    jax.eval_shape(lambda: apply_with_hook(record_shape))
    placeholders = {
        path: (jnp.zeros(shape, jnp.float32), jnp.float32(0)) for path, shape in shapes.items()
    }
    gradients = jax.grad(apply_with_placeholders)(placeholders)
    return {path: jnp.where(count == 1, x, 0) for path, (x, count) in gradients.items()}


def _is_stacked(layer: Any) -> bool:
    """Returns whether the kernel of `layer` has extra leading axes, as for `nnx.scan`."""
    kernel = layer.projection_kernel if isinstance(layer, Projection) else layer.kernel
    return len(kernel.shape) > len(getattr(layer, "kernel_size", ())) + 2


@functools.cache
def _create_hooked_type(layer_type: type) -> type:
    """Creates a subclass of `layer_type` that passes its input through `self.input_hook_fn`."""

    def call_with_hook(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = (self.input_hook_fn(args[0]), *args[1:])
        return layer_type.__call__(self, *args, **kwargs)

    return type(layer_type.__name__, (layer_type,), {"__call__": call_with_hook})


@jax.custom_vjp
def _expose_input(x: jax.Array, placeholder: tuple[jax.Array, jax.Array]) -> jax.Array:
    """Returns `x` unchanged, with a custom gradient that outputs the value of `x`.

    `placeholder` is a tuple of an array shaped like `x` and a scalar. Its gradient is `(x, 1)` for
    each execution, so the total is the sum of the inputs and the number of executions.
    """
    return x


_expose_input.defvjp(
    lambda x, placeholder: (x, x.astype(jnp.float32)),
    lambda x, cotangent: (cotangent, (x, jnp.float32(1))),
)

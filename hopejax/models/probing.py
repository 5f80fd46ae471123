"""Captures the inputs, strides and padding of the convolutions and dense layers of any network."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import PaddingLike

from hopejax import ops
from hopejax.core.geometry import get_layer_geometry
from hopejax.core.masks import flatten_with_paths, get_nnx_type
from hopejax.layers import ModelLayer, Projection
from hopejax.models.adapter import ModelAdapter, Variables

_INPUTS_COLLECTION = "hopejax_inputs"


class PatchGeometry(NamedTuple):
    """Holds the strides and padding of a convolution. The defaults describe a dense layer."""

    strides: int | Sequence[int] = 1
    padding: PaddingLike = "VALID"


def _get_supported_geometry(module: Any, group_count: int) -> PatchGeometry | None:
    """Returns the strides and padding of the dense layer or convolution `module`.

    Returns None if `module` is dilated, or if its `feature_group_count` differs from `group_count`.
    """
    if isinstance(module, (nn.Dense, get_nnx_type("Linear"))):
        return PatchGeometry()
    geometry = get_layer_geometry(module)
    is_dilated = max(geometry.input_dilation + geometry.kernel_dilation, default=1) > 1
    if is_dilated or geometry.feature_group_count != group_count:
        return None
    return PatchGeometry(geometry.strides, geometry.padding)


class LayerInputProbe:
    """Captures the inputs of the layers whose kernels are at `paths`.

    It supports dense layers and undilated convolutions outside `scan` and `vmap`, and omits all
    other kernels from its results.

    Args:
        adapter: The network.
        paths: Paths of kernels in the network's parameters, or their `KernelAxes` by path. A
            grouped convolution is omitted unless `KernelAxes.groups` equals its
            `feature_group_count`.
    """

    def __init__(self, adapter: ModelAdapter, paths: Collection[str]) -> None:
        self._adapter = adapter
        self._kernel_paths_by_layer = {
            path.rpartition("/")[0]: path for path in paths if path.endswith("kernel")
        }
        axes_by_path = paths if isinstance(paths, Mapping) else {}
        self._group_counts = {path: axes.groups for path, axes in axes_by_path.items()}
        self._geometries: dict[str, PatchGeometry] = {}

    def get_geometries(self) -> dict[str, PatchGeometry]:
        """Returns each layer's geometry by kernel path, tracing the network if necessary."""
        if not self._geometries:
            images = jax.ShapeDtypeStruct((1, *self._adapter.image_shape), jnp.float32)
            jax.eval_shape(self.compute_inputs, self._adapter.shapes, images)
        return self._geometries

    def compute_inputs(self, variables: Variables, images: jax.Array) -> dict[str, jax.Array]:
        """Applies the network with `variables` to `images`, and returns the probed layers' inputs.

        The network runs in evaluation mode. The inputs are float32 arrays, keyed by kernel path.
        """
        if isinstance(self._adapter.module, get_nnx_type("Module")):
            return self._compute_nnx_inputs(variables, images)
        # Uses `Module.sow`, because a tracer stored in any other way would escape from `nn.remat`.
        with ops.use_target_platform("portable"), nn.intercept_methods(self._sow_input):
            _, updates = self._adapter.apply_in_eval_mode(
                variables, images, mutable=[_INPUTS_COLLECTION]
            )
        sown_values = flatten_with_paths(updates.get(_INPUTS_COLLECTION, {}))
        inputs = {}
        for layer_path, kernel_path in self._kernel_paths_by_layer.items():
            sown_path = f"{layer_path}/input/0".lstrip("/")
            if sown_path in sown_values:
                inputs[kernel_path] = sown_values[sown_path].astype(jnp.float32)
        return inputs

    def _compute_nnx_inputs(self, variables: Variables, images: jax.Array) -> dict[str, jax.Array]:
        from hopejax.models.nnx_probing import capture_inputs, find_layers  # Imports NNX.

        kernel_paths = {}
        layers = find_layers(self._adapter.module, self._kernel_paths_by_layer)
        for layer_path, layer in layers.items():
            kernel_path = self._kernel_paths_by_layer[layer_path]
            geometry = _get_supported_geometry(layer, self._group_counts.get(kernel_path, 1))
            if geometry:
                self._geometries[kernel_path] = geometry
                kernel_paths[layer_path] = kernel_path
        with ops.use_target_platform("portable"):
            inputs = capture_inputs(self._adapter, variables, images, kernel_paths)
        return {kernel_paths[layer_path]: x for layer_path, x in inputs.items()}

    def _sow_input(self, next_fn: Any, args: tuple, kwargs: dict, context: Any) -> Any:
        module = context.module
        if context.method_name != "__call__" or not args or module.scope is None:
            return next_fn(*args, **kwargs)
        kernel_path = self._kernel_paths_by_layer.get("/".join(module.path))
        if kernel_path and isinstance(module, nn.Dense | nn.Conv | Projection | ModelLayer):
            geometry = _get_supported_geometry(module, self._group_counts.get(kernel_path, 1))
            if geometry is not None:
                self._geometries[kernel_path] = geometry
                module.sow(_INPUTS_COLLECTION, "input", args[0])
        return next_fn(*args, **kwargs)

"""Chooses the sharding and the memory layout of each array in the train state."""

from typing import Any

import jax
from jax.experimental.layout import Format, Layout

from hopejax import ops
from hopejax.training.distributed import DeviceMesh

# A dense layer this large has far more weights than a batch has activations, so it is sharded and
# the devices exchange activations instead. This applies to the three dense layers of VGG-16.
MIN_SHARDED_KERNEL_SIZE = 2**21


def get_state_shardings(tree: Any, mesh: DeviceMesh) -> Any:
    """Returns a pytree with the sharding on `mesh` of each array in `tree`.

    Large matrices are sharded by column, and all other arrays are replicated. A convolution kernel
    also gets the platform's preferred memory layout, if there is one. The choice depends only on
    the shape, so a kernel and its optimizer state have the same sharding.
    """
    kernel_order = ops.get_platform_config().kernel_order

    def get_sharding(array: Any) -> Any:
        if array.ndim == 4 and kernel_order:
            return Format(Layout(kernel_order), mesh.replicated_sharding)
        is_large_matrix = array.ndim == 2 and array.size >= MIN_SHARDED_KERNEL_SIZE
        if is_large_matrix and array.shape[1] % mesh.size == 0:
            return mesh.get_batch_sharding(axis=1)
        return mesh.replicated_sharding

    return jax.tree.map(get_sharding, tree)

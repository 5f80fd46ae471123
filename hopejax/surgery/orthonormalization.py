"""Makes the projections in a parameter tree orthonormal, without changing the model's function."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hopejax.core.axes import Axes, select_kernels
from hopejax.core.masks import PROJECTION_KERNEL, flatten_with_paths, map_with_paths
from hopejax.surgery.arrays import cast_and_shard

_PROJECTION_SUFFIX = re.compile(rf"(?<![^/])projection(_stack\d+)?/{PROJECTION_KERNEL}$")


class Pair(NamedTuple):
    """Locates the kernels of a projection and its model layer in a parameter tree.

    Attributes:
        projection_path: Path of the projection's kernel.
        model_path: Path of the model layer's kernel.
        stack_axes: Axes of the projection's kernel that index separate layers or groups.
    """

    projection_path: str
    model_path: str
    stack_axes: tuple[int, ...]


def find_pairs(params: Any, axes: Axes = None) -> list[Pair]:
    """Finds each projection in `params` that has a model layer, as in a `HopeConv`.

    Raises:
        ValueError: If the stack axes of a projection are ambiguous and `axes` omits them.
    """
    leaves = flatten_with_paths(params)
    model_paths = {}
    for path in filter(_PROJECTION_SUFFIX.search, leaves):
        model_path = _PROJECTION_SUFFIX.sub("model/kernel", path)
        if model_path in leaves:
            model_paths[path] = model_path
    if not model_paths:
        return []
    mask = "|".join(f"^{re.escape(path)}$" for path in model_paths)
    pairs = []
    for path, (kernel, kernel_axes) in select_kernels(params, mask, axes, infer=True).items():
        stack_axes, _, _ = kernel_axes.partition_axes(kernel.shape)
        pairs.append(Pair(path, model_paths[path], stack_axes))
    return pairs


def orthonormalize_pairs(params: Any, pairs: Sequence[Pair]) -> Any:
    """Replaces the projection P of each of `pairs` by the nearest orthonormal one, Q.

    The model layer absorbs the change of basis QᵀP. Pairs that are not finite are unchanged.
    """
    leaves = flatten_with_paths(params)
    kernels = {}
    for pair in pairs:
        projection = np.asarray(leaves[pair.projection_path], np.float64)
        model = np.asarray(leaves[pair.model_path], np.float64)
        if np.isfinite(projection).all():
            projection, model = _orthonormalize_kernels(projection, model, pair.stack_axes)
            kernels[pair.projection_path] = projection
            kernels[pair.model_path] = model

    def replace_kernel(path: str, leaf: Any) -> Any:
        return cast_and_shard(kernels[path], leaf) if path in kernels else leaf

    return map_with_paths(replace_kernel, params)


def _orthonormalize_kernels(
    projection: np.ndarray, model: np.ndarray, stack_axes: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormalizes the filters of `projection`, per group and per index of `stack_axes`.

    Returns:
        The new projection kernel, and the kernel `model` with the change of basis applied.
    """
    # `factorize_model` gives the groups the projection's last stack axis. `HopeConv` concatenates
    # their filters, as Flax does.
    has_group_axis = projection.ndim > model.ndim
    layer_axes = stack_axes[:-1] if has_group_axis else stack_axes
    leading_axes = tuple(range(len(layer_axes)))
    projection = np.moveaxis(projection, layer_axes, leading_axes)
    model = np.moveaxis(model, layer_axes, leading_axes)
    rank_axis = min(projection.ndim, model.ndim) - 2
    rank = model.shape[rank_axis]
    num_layers = math.prod(model.shape[: len(layer_axes)])

    if has_group_axis:
        num_groups = projection.shape[len(layer_axes)]
        matrices = projection.reshape(num_layers, num_groups, -1, rank)
    else:
        num_groups = projection.shape[-1] // rank
        matrices = projection.reshape(num_layers, -1, num_groups, rank).swapaxes(1, 2)
    left, _, right = np.linalg.svd(matrices, full_matrices=False)
    bases = left @ right

    num_taps = math.prod(model.shape[len(layer_axes) : rank_axis])
    blocks = model.reshape(num_layers, num_taps, rank, num_groups, -1)
    blocks = np.einsum("lgnm,ltmgk->ltngk", bases.mT @ matrices, blocks, optimize=True)
    bases = bases if has_group_axis else bases.swapaxes(1, 2)
    return (
        np.moveaxis(bases.reshape(projection.shape), leading_axes, layer_axes),
        np.moveaxis(blocks.reshape(model.shape), leading_axes, layer_axes),
    )

"""Adapts position-dependent weights to another image size."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from hopejax.core.masks import map_with_paths
from hopejax.models.costs import Shape, compute_layer_costs
from hopejax.models.specs import LayerSpec


def compute_bicubic_matrix(size: int, new_size: int, antialias: bool) -> np.ndarray:
    """Computes the matrix (`new_size`, `size`) of PyTorch's bicubic `interpolate` along one axis.

    PyTorch uses Pillow's cubic kernel if `antialias` is true, and otherwise OpenCV's.
    """
    identity = np.eye(size, dtype=np.float32)
    if antialias:
        image = Image.fromarray(identity).resize((size, new_size), Image.Resampling.BICUBIC)
        return np.asarray(image)
    import cv2  # Slow to import.

    return cv2.resize(identity, (size, new_size), interpolation=cv2.INTER_CUBIC)


def resize_dense_layers(
    layers: Sequence[LayerSpec], params: Any, image_shape: Shape, new_image_shape: Shape
) -> Any:
    """Adapts the dense layer that reads a flattened feature map to another image size.

    The new kernel computes adaptive average pooling to the original size of the feature map,
    followed by the original kernel, as torchvision's VGG does.

    Args:
        layers: Layer specifications of the network.
        params: Its parameters for images of `image_shape`. Those of another shape are unchanged.
        image_shape: (H, W, C) of the original input.
        new_image_shape: (H, W, C) of the new input.

    Returns:
        A copy of `params` for images of `new_image_shape`.
    """
    costs = compute_layer_costs(layers, image_shape)
    new_costs = compute_layer_costs(layers, new_image_shape)

    def resize_param(path: str, param: np.ndarray) -> np.ndarray:
        layer_name = path.partition("/")[0]
        if layer_name not in costs or param.ndim != 2:
            return param
        shape = costs[layer_name].input_shape
        new_shape = new_costs[layer_name].input_shape
        if shape == new_shape or len(param) != math.prod(shape):
            return param
        row_matrix, column_matrix = map(_compute_pooling_matrix, new_shape[:2], shape[:2])
        grid = param.reshape(*shape[:2], -1)
        grid = np.einsum("ir,jc,ijk->rck", row_matrix, column_matrix, grid, optimize=True)
        return grid.reshape(-1, param.shape[-1])

    return map_with_paths(resize_param, params)


def _compute_pooling_matrix(size: int, new_size: int) -> np.ndarray:
    """Computes the matrix (`new_size`, `size`) of adaptive average pooling along one axis."""
    matrix = np.zeros((new_size, size), np.float32)
    for index, row in enumerate(matrix):
        start = index * size // new_size
        stop = math.ceil((index + 1) * size / new_size)
        row[start:stop] = 1 / (stop - start)
    return matrix

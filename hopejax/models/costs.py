"""Counts the multiply-adds of a built-in network from its layer specifications."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hopejax.errors import HopejaxError
from hopejax.models.features import get_projection_shape
from hopejax.models.specs import (
    LayerSpec,
    LinearSpec,
    MaxPoolSpec,
    MeanPoolSpec,
    PatchFeaturesSpec,
    ResidualSpec,
    TransformerSpec,
    get_named_layers,
)

Shape = tuple[int, int, int]


class LayerCost(NamedTuple):
    """Holds the input shape and the multiply-add count of one layer on one image.

    Attributes:
        input_shape: Shape (H, W, C) of the layer's input.
        multiply_adds: Multiply-adds of a direct convolution, without Winograd's savings.
    """

    input_shape: Shape
    multiply_adds: int


class ModelLayerCost(NamedTuple):
    """Holds the size and the cost of a layer together with the projection before it.

    Attributes:
        features: Number of output channels.
        rank: Number of filters of the projection, or None if there is none.
        multiply_adds: Multiply-adds of both on one image.
    """

    features: int
    rank: int | None
    multiply_adds: int


def count_multiply_adds(layers: Sequence[LayerSpec], image_shape: Shape) -> int:
    """Counts the multiply-adds in the forward pass of `layers` on one image of `image_shape`."""
    total = sum(cost.multiply_adds for cost in compute_layer_costs(layers, image_shape).values())
    first_layer = layers[0]
    if isinstance(first_layer, PatchFeaturesSpec):
        projection_shape = get_projection_shape(first_layer, image_shape[-1])
        num_patches = math.prod(length - first_layer.size + 1 for length in image_shape[:2])
        patch_cost = math.prod(projection_shape) + projection_shape[-1] * first_layer.components
        total += num_patches * patch_cost
    if isinstance(first_layer, TransformerSpec):
        costs = compute_transformer_costs(first_layer, image_shape)
        total += sum(cost.multiply_adds for cost in costs.values())
    return total


def compute_transformer_costs(
    spec: TransformerSpec, image_shape: Shape
) -> dict[str, ModelLayerCost]:
    """Computes the cost of each layer of the transformer `spec` on one image of `image_shape`.

    The result is keyed by layer path. "attention" has the attention products of all blocks.

    Raises:
        HopejaxError: If the image is smaller than a patch.
    """
    config = spec.config
    height, width, num_channels = image_shape
    num_patches = (height // config.patch_size) * (width // config.patch_size)
    if not num_patches:
        raise HopejaxError(
            f"config.image_size must be >= the transformer's patch_size={config.patch_size}, got "
            f"images of {height} x {width}."
        )
    num_tokens = num_patches + config.tokens
    embedding_cost = num_patches * config.patch_size**2 * num_channels * config.features
    costs = {"patch_embedding": ModelLayerCost(config.features, None, embedding_cost)}
    ranks = dict(spec.ranks)
    # After its queries, keys and values, the last block computes only the tokens that are pooled.
    num_final_tokens = config.num_pooled_tokens or num_tokens
    final_paths = list(config.kernel_shapes)[-3:]
    for path, (in_features, features) in config.kernel_shapes.items():
        rank = ranks.get(path)
        token_cost = rank * (in_features + features) if rank else in_features * features
        token_count = num_final_tokens if path in final_paths else num_tokens
        costs[path] = ModelLayerCost(features, rank, token_count * token_cost)
    num_queries = (config.depth - 1) * num_tokens + num_final_tokens
    attention_cost = 2 * num_queries * num_tokens * config.features
    return costs | {"attention": ModelLayerCost(config.features, None, attention_cost)}


def compute_layer_costs(layers: Sequence[LayerSpec], image_shape: Shape) -> dict[str, LayerCost]:
    """Computes the cost of each linear layer in `layers` on one image of `image_shape`.

    The result is keyed by the layer names from `get_named_layers`.
    """
    costs: list[LayerCost] = []

    def propagate_shape(layers: Sequence[LayerSpec], shape: Shape) -> Shape:
        """Appends the costs of `layers` on an input of `shape`, and returns the output shape."""
        for layer in layers:
            input_shape = shape
            height, width, num_channels = input_shape
            match layer:
                case LinearSpec(features, size=0):
                    shape = (1, 1, features)
                    costs.append(LayerCost(input_shape, math.prod(input_shape) * features))
                case LinearSpec(features, strides=(row_stride, column_stride)):
                    rows = math.ceil(height / row_stride)
                    columns = math.ceil(width / column_stride)
                    shape = (rows, columns, features)
                    fan_in = math.prod(layer.window) * num_channels
                    costs.append(LayerCost(input_shape, math.prod(shape) * fan_in))
                case PatchFeaturesSpec():
                    shape = (1, 1, layer.num_features)
                case TransformerSpec(config):
                    shape = (1, 1, config.output_features)
                case MaxPoolSpec():
                    shape = (math.ceil(height / 2), math.ceil(width / 2), num_channels)
                case MeanPoolSpec():
                    shape = (1, 1, num_channels)
                case ResidualSpec(main, shortcut):
                    shape = propagate_shape(main, input_shape)
                    propagate_shape(shortcut, input_shape)
        return shape

    propagate_shape(layers, image_shape)
    names = [name for name, _ in get_named_layers(layers)]
    return dict(zip(names, costs, strict=True))

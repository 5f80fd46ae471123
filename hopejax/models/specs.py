"""Layer specifications, and the built-in networks as sequences of them."""

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hopejax.choices import RESNET_BLOCKS, TRANSFORMER, VGG_DEPTHS
from hopejax.config.transformer import TransformerConfig, parse_transformer
from hopejax.errors import HopejaxError
from hopejax.variants import INPUT_BLOCK, Layout, parse_layout, parse_ranks


@dataclass(frozen=True)
class LinearSpec:
    """Specifies a convolution, or a dense layer on the flattened input.

    Attributes:
        features: Number of output channels.
        size: Height and width of the kernel, or 0 for a dense layer.
        stride: Stride along both spatial axes.
        stddev: Standard deviation of the initial weights. None selects He initialization.
        centered: Whether to pad both sides equally, as PyTorch does. This differs from "SAME"
            padding only if `stride` exceeds 1.
        spatial_axis: Makes the kernel one-dimensional, so that `size` and `stride` apply only to
            the height (0) or the width (1).
    """

    features: int
    size: int = 3
    stride: int = 1
    stddev: float | None = None
    centered: bool = field(default=False, kw_only=True)
    spatial_axis: int | None = field(default=None, kw_only=True)

    @property
    def window(self) -> tuple[int, ...]:
        """The kernel's (height, width), or () for a dense layer."""
        return self._get_per_axis_values(self.size)

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides along the height and the width, or () for a dense layer."""
        return self._get_per_axis_values(self.stride)

    @property
    def init_stddev(self) -> float:
        """The initial standard deviation: `stddev`, or else the He value in fan-out mode."""
        return self.stddev or math.sqrt(2 / (math.prod(self.window) * self.features))

    def _get_per_axis_values(self, value: int) -> tuple[int, ...]:
        if not self.size:
            return ()
        return tuple(value if self.spatial_axis in (None, axis) else 1 for axis in (0, 1))


@dataclass(frozen=True)
class ProjectionSpec(LinearSpec):
    """Specifies a HOPE projection: a linear layer without bias, normalization or activation."""


@dataclass(frozen=True)
class ModelLayerSpec(LinearSpec):
    """Specifies a model layer: a convolution or dense layer with batch norm, ReLU and dropout.

    Attributes:
        norm: Whether to apply batch normalization. Otherwise only a bias is added.
        relu: Whether to apply ReLU.
        dropout: Dropout probability.
    """

    norm: bool = True
    relu: bool = True
    dropout: float = 0.0


@dataclass(frozen=True)
class DropoutSpec:
    """Specifies dropout with probability `rate`."""

    rate: float


@dataclass(frozen=True)
class MaxPoolSpec:
    """Specifies max pooling with stride 2.

    Attributes:
        size: 2 for disjoint 2 x 2 windows, or 3 for centered 3 x 3 windows.
    """

    size: int = 2


@dataclass(frozen=True)
class MeanPoolSpec:
    """Specifies global average pooling over both spatial axes."""


@dataclass(frozen=True)
class ResidualSpec:
    """Specifies a residual block, which computes `relu(main(x) + shortcut(x))`."""

    main: tuple["LayerSpec", ...]
    shortcut: tuple["LayerSpec", ...]


@dataclass(frozen=True)
class PatchFeaturesSpec:
    """Specifies features of square patches, learned without labels and pooled in each quadrant.

    Attributes:
        components: Number of features of each patch.
        size: Height and width of a patch.
        dimensions: Output dimension of the projection. None keeps the dimension of a patch.
    """

    components: int
    size: int
    dimensions: int | None

    @property
    def num_features(self) -> int:
        """The number of features of an image."""
        return 4 * self.components


@dataclass(frozen=True)
class TransformerSpec:
    """Specifies a `VisionTransformer`, which maps an image to pooled features.

    Attributes:
        config: Its architecture.
        ranks: Pairs of the path and the rank of each of its factorized dense layers.
    """

    config: TransformerConfig
    ranks: tuple[tuple[str, int], ...] = ()


LayerSpec = (
    PatchFeaturesSpec
    | TransformerSpec
    | ProjectionSpec
    | ModelLayerSpec
    | DropoutSpec
    | MaxPoolSpec
    | MeanPoolSpec
    | ResidualSpec
)


def get_named_layers(layers: Sequence[LayerSpec]) -> Iterator[tuple[str, LinearSpec]]:
    """Yields the name and specification of each linear layer in `layers`, in execution order.

    Args:
        layers: Layer specifications from `layer_table`.

    Yields:
        Pairs of a layer's name in the network's variables and its specification.

    Examples:
        >>> layers = layer_table("mlp1", "hope_input", classes=10)
        >>> [name for name, _ in get_named_layers(layers)]
        ['projection_1', 'model_1', 'model_2']
    """
    counts: Counter[str] = Counter()
    for layer in _iterate_linear_layers(layers):
        prefix = "projection" if isinstance(layer, ProjectionSpec) else "model"
        counts[prefix] += 1
        yield f"{prefix}_{counts[prefix]}", layer


def _iterate_linear_layers(layers: Sequence[LayerSpec]) -> Iterator[LinearSpec]:
    for layer in layers:
        if isinstance(layer, ResidualSpec):
            yield from _iterate_linear_layers(layer.main + layer.shortcut)
        elif isinstance(layer, LinearSpec):
            yield layer


def _replace_model_layers(
    layers: Sequence[LayerSpec], replace_fn: Callable[[int, ModelLayerSpec], Sequence[LayerSpec]]
) -> tuple[LayerSpec, ...]:
    """Replaces each `ModelLayerSpec` in `layers` by the sequence `replace_fn(number, layer)`.

    `number` is the one-based index of `layer` among the `ModelLayerSpec`s, including nested ones.
    """
    layer_numbers = itertools.count(1)

    def rewrite_layers(layers: Sequence[LayerSpec]) -> tuple[LayerSpec, ...]:
        result: list[LayerSpec] = []
        for layer in layers:
            if isinstance(layer, ResidualSpec):
                main = rewrite_layers(layer.main)
                result.append(ResidualSpec(main, rewrite_layers(layer.shortcut)))
            elif isinstance(layer, ModelLayerSpec):
                result.extend(replace_fn(next(layer_numbers), layer))
            else:
                result.append(layer)
        return tuple(result)

    return rewrite_layers(layers)


def split_layer(layer: ModelLayerSpec, rank: int) -> tuple[ProjectionSpec, ModelLayerSpec]:
    """Factorizes the S x S convolution `layer` into an S x 1 projection and a 1 x S layer.

    The projection has `rank` output channels.
    """
    projection = ProjectionSpec(
        rank, size=layer.size, stride=layer.stride, centered=layer.centered, spatial_axis=0
    )
    return projection, dataclasses.replace(layer, spatial_axis=1)


def apply_ranks(layers: Sequence[LayerSpec], ranks: Mapping[int, int]) -> tuple[LayerSpec, ...]:
    """Replaces the layers that `ranks` selects by their low-rank factorization, `split_layer`.

    Args:
        layers: Layer specifications, ending with the classifier.
        ranks: Maps the one-based index of a `ModelLayerSpec` in `layers` to its rank. In a
            transformer, it indexes the dense layers of the blocks instead.

    Returns:
        The layer specifications, with one more projection for each entry of `ranks`.

    Raises:
        HopejaxError: If `ranks` selects the classifier or a layer that does not exist.
    """
    first_layer = layers[0]
    if isinstance(first_layer, TransformerSpec):
        paths = list(first_layer.config.kernel_shapes)
        _validate_layer_numbers(ranks, len(paths))
        ranks_by_path = tuple((paths[number - 1], rank) for number, rank in ranks.items())
        return (TransformerSpec(first_layer.config, ranks_by_path), *layers[1:])
    num_hidden = sum(isinstance(layer, ModelLayerSpec) for _, layer in get_named_layers(layers)) - 1
    _validate_layer_numbers(ranks, num_hidden)

    def split_selected_layer(number: int, layer: ModelLayerSpec) -> Sequence[LayerSpec]:
        return split_layer(layer, ranks[number]) if number in ranks else [layer]

    return _replace_model_layers(layers, split_selected_layer)


def _validate_layer_numbers(ranks: Mapping[int, int], num_hidden: int) -> None:
    if ranks and max(ranks) > num_hidden:
        raise HopejaxError(
            f"Layer numbers in ranks must be <= {num_hidden}, the number of model layers before "
            f"the classifier, got {max(ranks)}."
        )


@dataclass(frozen=True)
class _NetworkOptions:
    """Holds the arguments of `layer_table` that are passed to each network's builder."""

    layout: Layout
    width: float
    dropout: float
    input_projection: int
    block_projection: int
    transformer: TransformerConfig

    def scale_features(self, features: int) -> int:
        """Returns the channel count `features` multiplied by `width`, rounded and at least 1."""
        return max(1, round(features * self.width))

    def get_projection_features(self, block: int, defaults: Sequence[int]) -> list[int]:
        """Returns the output channel counts of the projections in the block with index `block`.

        The counts come from `self.layout`, or from `defaults` where it has none, and are multiplied
        by `self.width`. The result is empty if the block has no projections.
        """
        if block not in self.layout:
            return []
        specified = self.layout[block]
        return [self.scale_features(count) for count in (*specified, *defaults[len(specified) :])]


class _VggBlock(NamedTuple):
    """Holds the channel counts of a VGG block at `width=1`."""

    features: int
    pooling_features: int  # Output channels of the projection that replaces max pooling.


_VGG_BLOCKS = (
    _VggBlock(features=64, pooling_features=128),
    _VggBlock(features=128, pooling_features=256),
    _VggBlock(features=256, pooling_features=512),
    _VggBlock(features=512, pooling_features=512),
    _VggBlock(features=512, pooling_features=512),
)


def _build_input_projection(
    options: _NetworkOptions, size: int = 3, stddev: float | None = None
) -> Iterator[ProjectionSpec]:
    """Yields the projection of the input images, if `options.layout` includes one.

    `size` is the kernel size, or 0 for a dense layer. `stddev` is the standard deviation of the
    initial weights, or None for He initialization.
    """
    if INPUT_BLOCK in options.layout:
        (features,) = options.layout[INPUT_BLOCK] or (options.input_projection,)
        yield ProjectionSpec(features, size, stddev=stddev)


def _build_vgg_blocks(
    options: _NetworkOptions,
    depths: Sequence[int],
    dropout_rates: Sequence[float],
    last_stddev: float | None,
) -> Iterator[LayerSpec]:
    yield from _build_input_projection(options)
    blocks = zip(_VGG_BLOCKS, depths, dropout_rates, strict=True)
    for number, (block, depth, rate) in enumerate(blocks, 1):
        features = options.scale_features(block.features)
        inner_features = options.block_projection if number == 1 else block.features
        projection_features = options.get_projection_features(
            number, defaults=(inner_features, block.pooling_features)
        )
        for _ in range(depth - 1):
            yield ModelLayerSpec(features, dropout=rate * options.dropout)
            if projection_features:
                yield ProjectionSpec(projection_features[0])
        yield ModelLayerSpec(features, stddev=last_stddev if number == len(_VGG_BLOCKS) else None)
        if projection_features:
            yield ProjectionSpec(projection_features[1], size=2, stride=2)
        else:
            yield MaxPoolSpec()


def _build_cifar_network(options: _NetworkOptions) -> Iterator[LayerSpec]:
    dropout_rates = (0.3, 0.4, 0.4, 0.4, 0.4)
    yield from _build_vgg_blocks(options, VGG_DEPTHS["vgg16"], dropout_rates, last_stddev=0.01)
    yield DropoutSpec(0.5 * options.dropout)
    yield ModelLayerSpec(512, size=0, stddev=0.01, dropout=0.5 * options.dropout)


def _build_vgg(depths: Sequence[int], options: _NetworkOptions) -> Iterator[LayerSpec]:
    yield from _build_vgg_blocks(options, depths, dropout_rates=(0.0,) * 5, last_stddev=None)
    for _ in range(2):
        yield ModelLayerSpec(4096, size=0, stddev=0.005, norm=False, dropout=0.5 * options.dropout)


def _build_residual_branch(
    block_type: str, features: int, stride: int, centered: bool
) -> tuple[ModelLayerSpec, ...]:
    """Returns the main branch of a "basic" or "bottleneck" block with `features` inner channels."""
    strided_layer = ModelLayerSpec(features, stride=stride, centered=centered and stride > 1)
    if block_type == "basic":
        return (strided_layer, ModelLayerSpec(features, relu=False))
    expansion = ModelLayerSpec(4 * features, size=1, relu=False)
    return (ModelLayerSpec(features, size=1), strided_layer, expansion)


def _build_residual_stages(
    options: _NetworkOptions, block_type: str, depths: Sequence[int], centered: bool
) -> Iterator[LayerSpec]:
    """Yields the layer specifications of a ResNet's four stages and global average pooling.

    Stage i has `depths[i]` blocks of `block_type`. A stage in `options.layout` has a projection as
    its downsampling shortcut. `centered` selects PyTorch's symmetric padding for the strided
    convolutions.
    """
    for stage, depth in enumerate(depths):
        features = options.scale_features(64 * 2**stage)
        stride = 2 if stage else 1
        branch = _build_residual_branch(block_type, features, stride, centered)
        output_features = branch[-1].features
        shortcut: tuple[LayerSpec, ...] = ()
        if stage and stage in options.layout:
            shortcut = (ProjectionSpec(output_features, size=2, stride=2),)
        elif stage or output_features != features:
            shortcut = (ModelLayerSpec(output_features, size=1, stride=stride, relu=False),)
        yield ResidualSpec(branch, shortcut)
        for _ in range(depth - 1):
            yield ResidualSpec(_build_residual_branch(block_type, features, 1, centered), ())
    yield MeanPoolSpec()


def _build_cifar_resnet(options: _NetworkOptions) -> Iterator[LayerSpec]:
    """Yields the layer specifications of ResNet-18 for small images, built with `options`.

    It has a 3 x 3 stem and no max pooling.
    """
    yield from _build_input_projection(options)
    yield ModelLayerSpec(options.scale_features(64))
    yield from _build_residual_stages(options, *RESNET_BLOCKS["resnet18"], centered=False)


def _build_resnet(
    block_type: str, depths: Sequence[int], options: _NetworkOptions
) -> Iterator[LayerSpec]:
    """Yields the layer specifications of a ResNet for ImageNet, built with `options`.

    `block_type` and `depths` are an entry of `RESNET_BLOCKS`. The stem and the padding match those
    of PyTorch's pretrained weights.
    """
    yield from _build_input_projection(options)
    yield ModelLayerSpec(options.scale_features(64), size=7, stride=2, centered=True)
    yield MaxPoolSpec(3)
    yield from _build_residual_stages(options, block_type, depths, centered=True)


def _build_transformer(options: _NetworkOptions) -> Iterator[LayerSpec]:
    yield TransformerSpec(options.transformer)
    yield from _build_input_projection(options, size=0)


def _build_mlp(
    options: _NetworkOptions,
    hidden_sizes: Sequence[int],
    dropout_rate: float,
    stddev: float | None = None,
) -> Iterator[LayerSpec]:
    yield from _build_input_projection(options, size=0, stddev=stddev)
    for block, hidden_size in enumerate(hidden_sizes):
        if block != INPUT_BLOCK:
            for features in options.get_projection_features(block, [options.block_projection]):
                yield ProjectionSpec(features, size=0, stddev=stddev)
        yield ModelLayerSpec(
            options.scale_features(hidden_size),
            size=0,
            stddev=stddev,
            dropout=dropout_rate * options.dropout,
        )


def _build_mnist_mlp(options: _NetworkOptions, hidden_sizes: Sequence[int]) -> Iterator[LayerSpec]:
    """Yields the layer specifications of the MNIST network of Zhang et al., built with `options`.

    `hidden_sizes` has the number of units of each hidden layer.
    """
    yield DropoutSpec(0.2 * options.dropout)
    # Zhang et al. initialize uniformly in half of Glorot's range, which has about this stddev.
    yield from _build_mlp(options, hidden_sizes, dropout_rate=0.3, stddev=0.02)


# For each built-in network, the function that yields its layers before the classifier.
NETWORKS: dict[str, Callable[[_NetworkOptions], Iterator[LayerSpec]]] = {
    "cifar": _build_cifar_network,
    **{name: functools.partial(_build_vgg, depths) for name, depths in VGG_DEPTHS.items()},
    "resnet": _build_cifar_resnet,
    **{name: functools.partial(_build_resnet, *blocks) for name, blocks in RESNET_BLOCKS.items()},
    TRANSFORMER: _build_transformer,
    "mlp": functools.partial(_build_mlp, hidden_sizes=(1024, 1024, 1024), dropout_rate=0.2),
    "mlp1": functools.partial(_build_mnist_mlp, hidden_sizes=(1000,)),
    "mlp2": functools.partial(_build_mnist_mlp, hidden_sizes=(1200, 1200)),
    "linear": functools.partial(_build_mlp, hidden_sizes=(), dropout_rate=0.0),
}


def layer_table(
    network: str,
    variant: str,
    classes: int,
    *,
    width: float = 1.0,
    dropout: float = 1.0,
    input_projection: int = 20,
    block_projection: int = 48,
    projections: str = "",
    ranks: str = "",
    batch_norm: bool = True,
    transformer: str = "",
) -> tuple[LayerSpec, ...]:
    """Returns the layer specifications of a built-in network, for `Network`.

    Args:
        network: A key of `NETWORKS`, such as "cifar", "vgg16", "resnet50", "vit" or "mlp".
        variant: A key of `VARIANTS`, such as "baseline" or "single_hope_block". It determines the
            positions of the projections.
        classes: Number of classes.
        width: Channel multiplier. It does not apply to the input projection, to `ranks`, to the
            dense layers of "cifar" and the VGGs, or to "vit".
        dropout: Multiplier of the network's dropout rates.
        input_projection: Number of output channels of the input projection.
        block_projection: Number of output channels of the first block's projection, before `width`
            is applied. In "mlp", it applies to both blocks.
        projections: Positions and channel counts of the projections, such as "input:20+2:96". It
            overrides those of any variant except "baseline". See docs/configs.md.
        ranks: Model layers to factorize, as LAYER:RANK pairs such as "2:32+3:40".
        batch_norm: Whether the model layers use batch normalization.
        transformer: Architecture of "vit", as KEY:VALUE pairs such as "features:384+heads:6".

    Returns:
        A tuple of frozen dataclasses in execution order, ending with the classifier.

    Raises:
        HopejaxError: If `projections`, `ranks` or `transformer` is invalid for `network`.
        KeyError: If `network` or `variant` is unknown.

    Examples:
        >>> layers = layer_table("mlp", "hope_input", classes=10, width=0.25)
        >>> [(name, layer.features) for name, layer in get_named_layers(layers)][:2]
        [('projection_1', 20), ('model_1', 256)]
    """
    options = _NetworkOptions(
        layout=parse_layout(network, variant, projections),
        width=width,
        dropout=dropout,
        input_projection=input_projection,
        block_projection=block_projection,
        transformer=parse_transformer(transformer),
    )
    classifier = ModelLayerSpec(classes, size=0, stddev=0.001, norm=False, relu=False)
    layers = (*NETWORKS[network](options), classifier)
    if not batch_norm:
        layers = _replace_model_layers(
            layers, lambda _, layer: [dataclasses.replace(layer, norm=False)]
        )
    return apply_ranks(layers, parse_ranks(ranks))

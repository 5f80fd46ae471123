"""Reads the VGGs and the ResNets from the state dicts of timm, torchvision and transformers."""

import re
from collections import Counter
from typing import Any

import numpy as np

from hopejax.choices import RESNET_BLOCKS, VGG_DEPTHS
from hopejax.conversion.checkpoint_config import CheckpointConfig
from hopejax.conversion.source_model import Params, SourceModel
from hopejax.conversion.state_dicts import Architecture, Family, Tensors, pop_bias, pop_tensor
from hopejax.data.sources import format_examples
from hopejax.models.costs import compute_layer_costs
from hopejax.models.kernels import get_natural_sort_key
from hopejax.models.specs import get_named_layers

_TORCH_BATCH_NORM_EPSILON = 1e-5
# The prefixes of module names, in execution order.
_MODULE_PREFIXES = ("conv", "features", "layer", "pre_logits", "classifier", "head", "fc")
_AVERAGE_POOLS = (None, "avg", "fast", "fastavg")
_VGG_STRIDE = 32
_VGG_HIDDEN_LAYER_COUNT = 2
# From transformers' names to torchvision's, which number the stages and the layers from 1.
_RESNET_RENAMES = {
    r"^embedder\.embedder\.": "layer.0.",
    r"^encoder\.stages\.(\d)\.layers\.": lambda match: f"layer{int(match[1]) + 1}.",
    r"\blayer\.(\d)\.convolution": lambda match: f"conv{int(match[1]) + 1}",
    r"\blayer\.(\d)\.normalization": lambda match: f"bn{int(match[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}


def _read_vgg_architecture(tensors: Tensors, config: CheckpointConfig) -> Architecture:
    modules = _list_kernel_modules(tensors)
    if config.image_size % _VGG_STRIDE:
        # At an odd feature size, PyTorch's max pooling drops the last row and hopejax's keeps it.
        raise ValueError(
            f"input_size must be a multiple of {_VGG_STRIDE} for a VGG, got {config.image_size}"
        )
    conv_count = sum(module.startswith("features") for module in modules)
    networks = {sum(depths): name for name, depths in VGG_DEPTHS.items()}
    if conv_count not in networks:
        raise ValueError(
            f"a VGG must have {' or '.join(map(str, networks))} convolutions, got {conv_count}"
        )
    has_classifier = len(modules) != conv_count + _VGG_HIDDEN_LAYER_COUNT
    return _create_architecture(networks[conv_count], has_classifier, tensors, config)


def _read_resnet_architecture(tensors: Tensors, config: CheckpointConfig) -> Architecture:
    modules = _list_kernel_modules(tensors)
    block_type = "bottleneck" if "layer1.0.conv3" in modules else "basic"
    stages = [name.partition(".")[0] for name in modules if name.endswith(".conv1")]
    depths = tuple(Counter(stages).values())
    networks = {blocks: name for name, blocks in RESNET_BLOCKS.items()}
    if (block_type, depths) not in networks:
        raise ValueError(
            f"a ResNet must be one of {', '.join(RESNET_BLOCKS)}, got one with {depths} "
            f"{block_type} blocks in its stages"
        )
    has_classifier = not modules[-1].startswith("layer")
    return _create_architecture(networks[block_type, depths], has_classifier, tensors, config)


def _create_architecture(
    network: str, has_classifier: bool, tensors: Tensors, config: CheckpointConfig
) -> Architecture:
    is_unpooled_backbone = config.global_pool == "" and not has_classifier
    if config.global_pool not in _AVERAGE_POOLS and not is_unpooled_backbone:
        raise ValueError(f"global_pool must be 'avg', got {config.global_pool!r}")
    first_module, *_, last_module = _list_kernel_modules(tensors)
    stem_width, channels = tensors[f"{first_module}.weight"].shape[:2]
    fields = {"network": network, "width": stem_width / 64}
    return Architecture(fields, channels, [last_module] if has_classifier else [])


def _list_kernel_modules(tensors: Tensors) -> list[str]:
    """Returns the names of the modules in `tensors` that have a kernel, in execution order."""
    names = [key.removesuffix(".weight") for key, tensor in tensors.items() if tensor.ndim > 1]
    unknown_names = [name for name in names if not name.startswith(_MODULE_PREFIXES)]
    if unknown_names:
        raise ValueError(
            f"module names must start with one of {', '.join(_MODULE_PREFIXES)}, got "
            f"{format_examples(unknown_names)}"
        )
    return sorted(names, key=_get_module_sort_key)


def _get_module_sort_key(module: str) -> tuple[int, Any]:
    prefix_matches = [module.startswith(prefix) for prefix in _MODULE_PREFIXES]
    return prefix_matches.index(True), get_natural_sort_key(module)


def _convert_params(source_model: SourceModel, tensors: Tensors) -> Params:
    """Pops the weights of `source_model` from the state dict `tensors`, and folds batch norm."""
    layers = dict(get_named_layers(source_model.layers))
    modules = _list_kernel_modules(tensors)
    if len(modules) != len(layers):
        raise ValueError(f"the state dict must have {len(layers)} kernels, got {len(modules)}")
    costs = compute_layer_costs(source_model.layers, source_model.image_shape)
    params = {}
    for (name, layer), module in zip(layers.items(), modules, strict=True):
        weight = pop_tensor(tensors, f"{module}.weight")
        height, width, channels = costs[name].input_shape
        # A dense layer is read as a convolution over its whole input, to reorder its features.
        shape = (layer.features, channels, *(layer.window or (height, width)))
        if weight.shape not in (shape, (layer.features, np.prod(shape[1:]))):
            raise ValueError(
                f"{module}.weight must have shape {shape} for input_size "
                f"{source_model.config.image_size}, got {weight.shape}"
            )
        kernel = np.ascontiguousarray(weight.reshape(shape).transpose(2, 3, 1, 0))
        bias = pop_bias(tensors, f"{module}.bias", layer.features)
        norm_module = _get_norm_module_name(module)
        if f"{norm_module}.running_mean" in tensors:
            kernel, bias = _fold_batch_norm(kernel, bias, tensors, norm_module)
        if not layer.size:
            kernel = kernel.reshape(-1, layer.features)
        params[name] = {"kernel": kernel, "bias": bias}
    return params


def _get_norm_module_name(module: str) -> str:
    """Returns the name of the batch norm that would follow the convolution `module`."""
    sequential_match = re.fullmatch(r"(.*\.)(\d+)", module)
    if sequential_match:
        prefix, index = sequential_match.groups()
        return f"{prefix}{int(index) + 1}"
    return module.replace("conv", "bn")


def _fold_batch_norm(
    kernel: np.ndarray, bias: np.ndarray, tensors: Tensors, norm_module: str
) -> tuple[np.ndarray, np.ndarray]:
    """Folds the batch norm named `norm_module` into `kernel` and `bias`, and returns both.

    The batch norm's entries are removed from the state dict `tensors`.
    """
    running_variance = pop_tensor(tensors, f"{norm_module}.running_var")
    variance = running_variance + _TORCH_BATCH_NORM_EPSILON
    if variance.min() <= 0:
        raise ValueError(f"{norm_module}.running_var must be >= 0, got {running_variance.min():g}")
    scale = pop_tensor(tensors, f"{norm_module}.weight") / np.sqrt(variance)
    offset = pop_tensor(tensors, f"{norm_module}.bias")
    mean = pop_tensor(tensors, f"{norm_module}.running_mean")
    return kernel * scale, offset + (bias - mean) * scale


VGG_FAMILY = Family(r"features\.0\.weight", {}, _read_vgg_architecture, _convert_params)
RESNET_FAMILY = Family(
    r"conv1\.weight|embedder\.embedder\.convolution\.weight",
    _RESNET_RENAMES,
    _read_resnet_architecture,
    _convert_params,
)

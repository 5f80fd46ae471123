"""Tiny state dicts with PyTorch's keys and layouts, and NumPy references of their logits."""

import json

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import save_file

CLASS_NAMES = ["ant", "bee", "cow", "doe", "elk"]
MEAN = [0.4, 0.5, 0.6]
STDDEV = [0.3, 0.2, 0.25]
PREPROCESSING = {"input_size": [3, 32, 32], "crop_pct": 0.8, "mean": MEAN, "std": STDDEV}

# Indices into VGG's `features`: of all convolutions, and of those that max pooling follows.
_VGG_CONV_INDICES = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)
_VGG_POOLED_INDICES = (2, 7, 14, 21, 28)
_BATCH_NORM_RANGES = {
    "weight": (0.3, 0.8),
    "bias": (0, 0.3),
    "running_mean": (-0.2, 0.2),
    "running_var": (0.3, 1.5),
}


def sample_low_rank_kernel(rng, *shape):
    """Samples a kernel (filters, ...) with a rapidly decaying spectrum, like a trained one."""
    left = rng.standard_normal((shape[0], 8), np.float32) * np.float32(0.6 ** np.arange(8))
    kernel = left @ rng.standard_normal((8, np.prod(shape[1:])), np.float32)
    return (kernel * np.float32(1.2 / np.sqrt(kernel.shape[1]))).reshape(shape)


def create_resnet_state_dict(num_classes=5, depths=(2, 2, 2, 2), is_bottleneck=False):
    """Creates the state dict of a ResNet with an eighth of the channels, by default ResNet-18."""
    rng = np.random.default_rng(0)
    tensors = {}

    def add_layer(conv_name, norm_name, *shape):
        tensors[f"{conv_name}.weight"] = sample_low_rank_kernel(rng, *shape)
        tensors[f"{norm_name}.num_batches_tracked"] = np.array(7)
        for name, (low, high) in _BATCH_NORM_RANGES.items():
            tensors[f"{norm_name}.{name}"] = np.float32(rng.uniform(low, high, shape[0]))

    features = 8
    add_layer("conv1", "bn1", features, 3, 7, 7)
    for stage, depth in enumerate(depths):
        width = 8 << stage
        layers = [(width, 1), (width, 3), (4 * width, 1)] if is_bottleneck else [(width, 3)] * 2
        for name in (f"layer{stage + 1}.{block}" for block in range(depth)):
            if features != layers[-1][0]:
                shape = (layers[-1][0], features, 1, 1)
                add_layer(f"{name}.downsample.0", f"{name}.downsample.1", *shape)
            for number, (filters, size) in enumerate(layers, 1):
                shape = (filters, features, size, size)
                add_layer(f"{name}.conv{number}", f"{name}.bn{number}", *shape)
                features = filters
    tensors["fc.bias"] = np.float32(rng.normal(size=num_classes))
    tensors["fc.weight"] = sample_low_rank_kernel(rng, num_classes, features)
    return tensors


def create_vgg_state_dict(dense_names):
    """Creates the state dict of a narrow VGG-16 for 64 x 64 pixels, ending in `dense_names`."""
    shapes = {}
    in_features = 3
    for index in _VGG_CONV_INDICES:
        pool_count = sum(index > pooled_index for pooled_index in _VGG_POOLED_INDICES)
        features = min(4 << pool_count, 32)
        shapes[f"features.{index}"] = (features, in_features, 3, 3)
        in_features = features
    if dense_names[0].startswith("pre_logits"):  # timm stores these layers as convolutions.
        hidden_shapes = [(4096, 32, 2, 2), (4096, 4096, 1, 1)]
    else:
        hidden_shapes = [(4096, 128), (4096, 4096)]
    shapes |= dict(zip(dense_names, [*hidden_shapes, (5, 4096)], strict=True))
    rng = np.random.default_rng(0)
    tensors = {}
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = sample_low_rank_kernel(rng, *shape)
    for name, shape in shapes.items():
        tensors[f"{name}.bias"] = np.float32(rng.uniform(0, 0.1, shape[0]))
    return tensors


def create_timm_config(pretrained_cfg=None, **top_level_fields):
    """Creates a ResNet-18's config.json, in which the arguments override the defaults."""
    fields = PREPROCESSING | (pretrained_cfg or {})
    return {"architecture": "resnet18", "pretrained_cfg": fields} | top_level_fields


def write_checkpoint(directory, tensors=None, config=None):
    """Writes a checkpoint as on the Hub. The default is a ResNet-18 with `CLASS_NAMES`."""
    directory.mkdir(parents=True, exist_ok=True)
    save_file(tensors or create_resnet_state_dict(), directory / "model.safetensors")
    config = config or create_timm_config(label_names=CLASS_NAMES)
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def _extract_windows(x, size, stride, padding, fill_value=0.0):
    widths = [(0, 0), (0, 0), (padding, padding), (padding, padding)]
    x = np.pad(x, widths, constant_values=fill_value)
    return sliding_window_view(x, (size, size), (2, 3))[:, :, ::stride, ::stride]


def _apply_conv(x, weight, stride=1):
    size = weight.shape[-1]
    windows = _extract_windows(x, size, stride, padding=size // 2)
    return np.einsum("ncyxij,kcij->nkyx", windows, weight, optimize=True)


def _apply_max_pool(x, size, padding):
    return _extract_windows(x, size, stride=2, padding=padding, fill_value=-np.inf).max((4, 5))


def _normalize_pixels(pixels):
    return ((pixels / 255 - MEAN) / STDDEV).transpose(0, 3, 1, 2)


def compute_resnet_logits(tensors, pixels):
    def apply_layer(x, conv_name, norm_name, stride=1):
        norm = {key: tensors[f"{norm_name}.{key}"][:, None, None] for key in _BATCH_NORM_RANGES}
        x = _apply_conv(x, tensors[f"{conv_name}.weight"], stride)
        x = (x - norm["running_mean"]) / np.sqrt(norm["running_var"] + 1e-5)
        return x * norm["weight"] + norm["bias"]

    x = apply_layer(_normalize_pixels(pixels), "conv1", "bn1", stride=2).clip(0)
    x = _apply_max_pool(x, size=3, padding=1)
    for name in sorted(key[:8] for key in tensors if key.endswith(".conv1.weight")):
        stride = 2 if name in ("layer2.0", "layer3.0", "layer4.0") else 1
        strides = [1, stride, 1] if f"{name}.conv3.weight" in tensors else [stride, 1]
        y = x
        for number, layer_stride in enumerate(strides, 1):
            y = apply_layer(y.clip(0), f"{name}.conv{number}", f"{name}.bn{number}", layer_stride)
        if f"{name}.downsample.0.weight" in tensors:
            x = apply_layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = (x + y).clip(0)
    return x.mean((2, 3)) @ tensors["fc.weight"].T + tensors["fc.bias"]


def compute_vgg_logits(tensors, pixels, dense_names):
    x = _normalize_pixels(pixels)
    for index in _VGG_CONV_INDICES:
        x = _apply_conv(x, tensors[f"features.{index}.weight"])
        x = (x + tensors[f"features.{index}.bias"][:, None, None]).clip(0)
        if index in _VGG_POOLED_INDICES:
            x = _apply_max_pool(x, size=2, padding=0)
    for name in dense_names:
        weight = tensors[f"{name}.weight"]
        x = np.float32(x).clip(0).reshape(len(x), -1) @ weight.reshape(len(weight), -1).T
        x += tensors[f"{name}.bias"]
    return x

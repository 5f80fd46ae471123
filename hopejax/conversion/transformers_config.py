"""Parses the config.json and the preprocessor_config.json of the transformers library."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from PIL import Image

from hopejax.choices import RESNET_BLOCKS, TRANSFORMER
from hopejax.conversion.checkpoint_config import (
    CheckpointConfig,
    drop_nulls,
    is_finite_number,
    is_nonnegative_int,
    parse_channel_values,
    parse_crop_fraction,
    parse_label_names,
    validate_choice,
    validate_field,
)
from hopejax.data.formats.imagenet import are_official_english_names, load_wordnet_ids

PROCESSOR_FILE = "preprocessor_config.json"


class _ModelType(NamedTuple):
    """Holds the defaults and the behavior that a `model_type` implies."""

    processor: str
    layer_norm_eps: float = 1e-12
    global_pool: str | None = None
    antialias: bool = False


_MODEL_TYPES = {
    "resnet": _ModelType("ConvNext"),
    "vit": _ModelType("ViT"),
    "deit": _ModelType("DeiT"),
    "dinov2": _ModelType("Bit", 1e-6, "token_and_mean"),
    "dinov2_with_registers": _ModelType("Bit", 1e-6, "token_and_mean", antialias=True),
}
# The fields that change the function without changing a shape, with their only supported values.
_REQUIRED_VALUES = {
    "auto_map": {},
    "quantization_config": {},
    "pruned_heads": {},
    "problem_type": "single_label_classification",
    "is_causal": False,
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}
_ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
_COMMON_DEFAULTS: dict[str, Any] = {
    "do_resize": True,
    "resample": Image.Resampling.BICUBIC.value,
    "default_to_square": True,
    "do_center_crop": False,
    "crop_size": 224,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
    "do_pad": False,
    "auto_map": {},
}
# The defaults of each image processor, by the prefix of its class name.
_PROCESSOR_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "resample": Image.Resampling.BILINEAR.value},
    "DeiT": {"size": 256, "do_center_crop": True},
    "ConvNext": {"size": 384, "default_to_square": False, "crop_pct": 0.875},
    "Bit": {
        "size": 224,
        "default_to_square": False,
        "do_center_crop": True,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    },
}
_CONVNEXT_SQUASH_SIZE = 384  # From this size, ConvNextImageProcessor resizes without a crop.


def parse_transformers_config(
    document: Mapping[str, Any], read_processor_fn: Callable[[], Mapping[str, Any]]
) -> CheckpointConfig:
    """Parses and validates the JSON files of a transformers checkpoint.

    Args:
        document: The parsed config.json.
        read_processor_fn: Returns the parsed preprocessor_config.json. It is called only if
            `document` is supported.

    Returns:
        The validated fields. Missing fields have transformers' defaults.

    Raises:
        ValueError: If a field is invalid, or has a value that hopejax does not implement.
    """
    fields = drop_nulls("the document", document)
    validate_choice("model_type", fields.get("model_type"), _MODEL_TYPES)
    model_type = _MODEL_TYPES[fields["model_type"]]
    for key, value in _REQUIRED_VALUES.items():
        validate_choice(key, fields.get(key, value), [value])
    is_resnet = fields["model_type"] == "resnet"
    network = _parse_resnet(fields) if is_resnet else TRANSFORMER
    transformer = {} if is_resnet else _parse_transformer(fields, model_type)

    label_names = parse_label_names("id2label", fields.get("id2label"))
    if isinstance(label_names, dict):
        ordered_names = [label_names.get(index, "") for index in range(len(label_names))]
        if are_official_english_names(ordered_names):  # ImageNet's directories have these names.
            label_names = list(load_wordnet_ids())
    return CheckpointConfig(
        network=network,
        transformer=transformer,
        label_names=label_names,
        global_pool=model_type.global_pool,
        **_parse_processor(read_processor_fn(), model_type.processor),
    )


def _parse_resnet(fields: Mapping[str, Any]) -> str:
    """Returns the name of the built-in ResNet that the `fields` of a config.json describe."""
    validate_choice("hidden_act", fields.get("hidden_act", "relu"), ["relu"])
    actual = (fields.get("layer_type", "bottleneck"), fields.get("depths", [3, 4, 6, 3]))
    for network, (block_type, depths) in RESNET_BLOCKS.items():
        if actual == (block_type, list(depths)):
            return network
    raise ValueError(
        f"layer_type and depths must be those of one of {', '.join(RESNET_BLOCKS)}, got "
        f"{actual!r:.100}"
    )


def _parse_transformer(fields: Mapping[str, Any], model_type: _ModelType) -> dict[str, Any]:
    """Returns the `TransformerConfig` fields that the `fields` of a config.json specify."""
    activation = fields.get("hidden_act", "gelu")
    validate_choice("hidden_act", activation, _ACTIVATIONS)
    heads = fields.get("num_attention_heads", 12)
    validate_field(is_nonnegative_int(heads), "num_attention_heads", "an integer", heads)
    epsilon = fields.get("layer_norm_eps", model_type.layer_norm_eps)
    validate_field(is_finite_number(epsilon), "layer_norm_eps", "a number", epsilon)
    return {
        "depth": fields.get("num_hidden_layers", 12),
        "heads": heads,
        "epsilon": epsilon,
        "activation": "swiglu" if fields.get("use_swiglu_ffn") else _ACTIVATIONS[activation],
        "antialias": model_type.antialias,
    }


def _parse_processor(document: Mapping[str, Any], default_processor: str) -> dict[str, Any]:
    """Returns the preprocessing fields of `CheckpointConfig` from a preprocessor_config.json.

    `document` is the parsed file. `default_processor` applies if it names no processor.
    """
    fields = drop_nulls(PROCESSOR_FILE, document)
    class_name = fields.get("image_processor_type") or fields.get("feature_extractor_type")
    class_name = str(class_name or default_processor)
    processor = re.sub("(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", class_name)
    expected = f"the image processor of {' or '.join(_PROCESSOR_DEFAULTS)}"
    validate_field(processor in _PROCESSOR_DEFAULTS, "image_processor_type", expected, class_name)
    fields = _COMMON_DEFAULTS | _PROCESSOR_DEFAULTS[processor] | fields
    for key in ("do_resize", "do_pad", "auto_map"):
        validate_choice(key, fields[key], [_COMMON_DEFAULTS[key]])
    validate_choice("resample", fields["resample"], sorted(map(int, Image.Resampling)))

    factor = fields["rescale_factor"] if fields["do_rescale"] else 1
    validate_field(is_finite_number(factor) and factor > 0, "rescale_factor", "positive", factor)
    if not fields["do_normalize"]:
        fields |= {"image_mean": 0, "image_std": 1}
    mean = parse_channel_values("image_mean", fields["image_mean"])
    std = parse_channel_values("image_std", fields["image_std"], is_positive=True)
    return {
        **_parse_geometry(fields, processor),
        "interpolation": Image.Resampling(fields["resample"]).name.lower(),
        "mean": [value / (255 * factor) for value in mean],
        "std": [value / (255 * factor) for value in std],
    }


def _parse_geometry(fields: Mapping[str, Any], processor: str) -> dict[str, Any]:
    """Returns `image_size`, `resize_size` and `crop_mode` from the `fields` of a `processor`."""
    resize_size, is_square = _parse_size("size", fields["size"], fields["default_to_square"])
    image_size = resize_size
    if processor == "ConvNext":
        validate_choice("do_center_crop", fields["do_center_crop"], [False])
        is_square = image_size >= _CONVNEXT_SQUASH_SIZE
        if not is_square:
            resize_size = int(image_size / parse_crop_fraction(fields["crop_pct"]))
    elif fields["do_center_crop"]:
        image_size, _ = _parse_size("crop_size", fields["crop_size"], default_to_square=True)
        margin = resize_size - image_size
        validate_field(margin >= 0, "crop_size", f"at most size={resize_size}", image_size)
        # crop_mode="squash" rounds the crop's offset to the nearest pixel, instead of down.
        is_same_offset = not is_square or round(margin / 2) == margin // 2
        expected = f"an even number of pixels below size={resize_size}"
        validate_field(is_same_offset, "crop_size", expected, image_size)
    else:
        validate_field(is_square, "size", "a square if do_center_crop is false", fields["size"])
    crop_mode = "squash" if is_square else "center_floor"
    return {"image_size": image_size, "resize_size": resize_size, "crop_mode": crop_mode}


def _parse_size(field: str, value: Any, default_to_square: bool) -> tuple[int, bool]:
    """Returns the length that the `value` of `field` gives, and whether it applies to both sides.

    A plain integer applies to both sides if `default_to_square`, and otherwise to the shorter one.
    """
    match drop_nulls(field, value) if isinstance(value, dict) else value:
        case int(length) if length > 0:
            return length, default_to_square
        case {"shortest_edge": int(length), **others} if length > 0 and not others:
            return length, False
        case {"height": int(height), "width": width} | [int(height), width] if width == height > 0:
            return height, True
    raise ValueError(
        f"{field} must be a positive integer, a shortest_edge, or an equal height and width, got "
        f"{value!r:.100}"
    )

"""Parses timm's config.json, and rejects the fields that request an unsupported network."""

import math
import re
from collections.abc import Mapping
from typing import Any

from hopejax.choices import INTERPOLATIONS, RESNET_BLOCKS, TRANSFORMER, VGG_DEPTHS
from hopejax.conversion.checkpoint_config import (
    CheckpointConfig,
    drop_nulls,
    is_nonnegative_int,
    parse_channel_values,
    parse_crop_fraction,
    parse_label_names,
    validate_choice,
    validate_field,
)

_TRANSFORMER_PATTERN = re.compile(
    r"(vit|deit3?)_(?P<size>tiny|small|medium|base|large|huge|giant|gigantic)(_distilled)?"
    r"_patch\d+_(\d+(_miil)?|(reg4_)?dinov2)"
)
# The shapes of the weights do not reveal the number of attention heads.
_HEAD_COUNTS = {
    "tiny": 3,
    "small": 6,
    "medium": 8,
    "base": 12,
    "large": 16,
    "huge": 16,
    "giant": 16,
    "gigantic": 16,
}
_GIANT_DINOV2_HEAD_COUNT = 24

# timm's defaults for the fields of `pretrained_cfg` that are applied here.
_DEFAULTS: dict[str, Any] = {
    "input_size": [3, 224, 224],
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
    "global_pool": None,
    "num_classes": None,
    "label_offset": 0,
    "label_names": None,
    "label_descriptions": None,
    "license": "",
    "custom_load": False,
    "hf_hub_filename": "model.safetensors",
}
# These change neither the network nor the output of timm's `resolve_model_data_config`.
_INFORMATIONAL_FIELDS = (
    "url",
    "file",
    "state_dict",
    "hf_hub",
    "hf_hub_id",
    "source",
    "architecture",
    "tag",
    "test_input_size",
    "test_crop_pct",
    "min_input_size",
    "fixed_input_size",
    "num_features",
    "pool_size",
    "test_pool_size",
    "first_conv",
    "classifier",
    "description",
    "origin_url",
    "paper_name",
    "paper_ids",
    "notes",
)
_TOP_LEVEL_OVERRIDES = ("num_classes", "label_names", "label_descriptions", "global_pool")
# Constructor arguments that act only in training, or that the state dict's shapes determine.
_IGNORED_ARGS = re.compile(
    r"\w*drop\w*_rate|zero_init_last|weight_init|fix_init|attn_backend|in_chans|layers|img_size"
    r"|dynamic_img_size|patch_size|embed_dim|depth|mlp_ratio|qkv_bias|proj_bias|init_values"
    r"|reg_tokens|no_embed_class|fc_norm"
)
# The values of the other constructor arguments with which timm builds a built-in network.
_CONVOLUTIONAL_ARGS: dict[str, tuple[Any, ...]] = {
    "act_layer": ("relu",),
    "norm_layer": ("batchnorm", "batchnorm2d"),
    "output_stride": (32,),
    "channels": ([64, 128, 256, 512],),
    "cardinality": (1,),
    "base_width": (64,),
    "stem_width": (64,),
    "stem_type": ("",),
    "replace_stem_pool": (False,),
    "block_reduce_first": (1,),
    "down_kernel_size": (1,),
    "avg_down": (False,),
    "block_args": ({},),
    "features_only": (False,),
}
_TRANSFORMER_ARGS: dict[str, tuple[Any, ...]] = {
    "act_layer": ("gelu", "gelu_tanh"),
    "norm_layer": ("layernorm",),
    "class_token": (True,),
    "pos_embed": ("learn",),
    "final_norm": (True,),
    "pre_norm": (False,),
    "qk_norm": (False,),
    "scale_attn_norm": (False,),
    "scale_mlp_norm": (False,),
    "pool_include_prefix": (False,),
    "dynamic_img_pad": (False,),
    "features_only": (False,),
}
# The `TransformerConfig` field that each constructor argument sets.
_TRANSFORMER_FIELDS = {"num_heads": "heads", "act_layer": "activation"}


def parse_timm_config(document: Mapping[str, Any] | None) -> CheckpointConfig:
    """Parses and validates the config.json `document`, in timm's current or legacy flat layout.

    Args:
        document: The parsed JSON, or None for a checkpoint without a config.json.

    Returns:
        The validated fields. Missing fields have timm's defaults. If `document` is None, the
        preprocessing is torchvision's default.

    Raises:
        ValueError: If a field is invalid, or has a value that hopejax does not implement.
    """
    if document is None:
        document = {"interpolation": "bilinear"}
    top_level = drop_nulls("the document", document)
    network, transformer = _parse_architecture(top_level.get("architecture"))
    model_args = drop_nulls("model_args", top_level.pop("model_args", None))
    fields = _merge_fields(top_level)
    supported_args = _TRANSFORMER_ARGS if transformer else _CONVOLUTIONAL_ARGS
    for key, value in model_args.items():
        if key in supported_args:
            validate_choice(f"model_args.{key}", value, supported_args[key])
        if key in ("global_pool", "num_classes"):
            fields[key] = value
        elif transformer and key in _TRANSFORMER_FIELDS:
            transformer[_TRANSFORMER_FIELDS[key]] = value
        elif key not in supported_args and not _IGNORED_ARGS.fullmatch(key):
            raise ValueError(
                f"model_args.{key} is not implemented and must be null, got {value!r:.100}"
            )
    return _parse_fields(network, transformer, fields)


def _parse_architecture(architecture: Any) -> tuple[str | None, dict[str, Any]]:
    """Returns the built-in network for timm's `architecture`, and a transformer's head count."""
    if architecture is None:
        return None, {}
    name = str(architecture).partition(".")[0]
    if name in RESNET_BLOCKS or name.removesuffix("_bn") in VGG_DEPTHS:
        return name.removesuffix("_bn"), {}
    match = _TRANSFORMER_PATTERN.fullmatch(name)
    if not match:
        raise ValueError(
            f"architecture must be one of {', '.join([*VGG_DEPTHS, *RESNET_BLOCKS])}, a VGG with "
            "the suffix _bn, or a plain ViT, DeiT or DINOv2 such as vit_base_patch16_224, got "
            f"{architecture!r:.100}"
        )
    is_giant_dinov2 = match["size"] == "giant" and name.endswith("dinov2")
    heads = _GIANT_DINOV2_HEAD_COUNT if is_giant_dinov2 else _HEAD_COUNTS[match["size"]]
    return TRANSFORMER, {"heads": heads}


def _merge_fields(top_level: dict[str, Any]) -> dict[str, Any]:
    """Flattens the fields `top_level` of a config.json, with `_DEFAULTS` for missing fields.

    As in timm, the top-level fields override those of `pretrained_cfg`.
    """
    if "labels" in top_level:
        top_level.setdefault("label_names", top_level.pop("labels"))
    fields = drop_nulls("pretrained_cfg", top_level.get("pretrained_cfg", top_level))
    fields |= {key: top_level[key] for key in _TOP_LEVEL_OVERRIDES if key in top_level}
    for key in fields:
        if key not in _DEFAULTS and key not in _INFORMATIONAL_FIELDS:
            raise ValueError(
                f"{key} is not a field of a timm config: expected one of "
                f"{', '.join(sorted([*_DEFAULTS, *_INFORMATIONAL_FIELDS]))}, got "
                f"{key}={fields[key]!r:.100}"
            )
    return _DEFAULTS | fields


def _parse_fields(
    network: str | None, transformer: dict[str, Any], fields: dict[str, Any]
) -> CheckpointConfig:
    size = fields["input_size"]
    is_shape = isinstance(size, list) and len(size) == 3 and all(map(is_nonnegative_int, size))
    is_square = is_shape and size[1] == size[2] > 0
    validate_field(is_square, "input_size", "[channels, side, side]", size)
    pillow_filters = tuple(choice for choice in INTERPOLATIONS if choice != "fast")
    validate_choice("interpolation", fields["interpolation"], pillow_filters)
    validate_choice("crop_mode", fields["crop_mode"], ("center", "squash"))
    validate_choice("custom_load", fields["custom_load"], (False, True))  # True affects only URLs.
    weights_files = ("model.safetensors", "pytorch_model.bin")  # timm treats them alike.
    validate_choice("hf_hub_filename", fields["hf_hub_filename"], weights_files)
    for key in ("num_classes", "label_offset"):
        value = fields[key]
        validate_field(value is None or is_nonnegative_int(value), key, "an integer >= 0", value)
    descriptions = drop_nulls("label_descriptions", fields["label_descriptions"])
    return CheckpointConfig(
        network=network,
        transformer=transformer,
        image_size=size[1],
        resize_size=math.floor(size[1] / parse_crop_fraction(fields["crop_pct"])),
        interpolation=fields["interpolation"],
        crop_mode=fields["crop_mode"],
        mean=parse_channel_values("mean", fields["mean"]),
        std=parse_channel_values("std", fields["std"], is_positive=True),
        global_pool=fields["global_pool"],
        num_classes=fields["num_classes"],
        label_offset=fields["label_offset"],
        label_names=parse_label_names("label_names", fields["label_names"]),
        label_descriptions={key: str(text) for key, text in descriptions.items()} or None,
        license=str(fields["license"]),
    )

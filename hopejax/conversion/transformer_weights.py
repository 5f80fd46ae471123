"""Reads ViT, DeiT and DINOv2 from the state dicts of timm, torchvision and transformers."""

import math
import re
from typing import Any

import jax
import numpy as np

from hopejax.choices import TRANSFORMER
from hopejax.config.transformer import TransformerConfig, format_transformer, parse_transformer
from hopejax.conversion.checkpoint_config import CheckpointConfig, validate_choice, validate_field
from hopejax.conversion.source_model import Params, SourceModel
from hopejax.conversion.state_dicts import Architecture, Family, Tensors, pop_bias, pop_tensor
from hopejax.core.masks import map_with_paths
from hopejax.models.transformer import MODULE_NAME, VisionTransformer

# Each module's name in `VisionTransformer`, with its names in the three libraries.
_BLOCK_MODULES = {
    "attention_norm": r"norm1|ln_1|layernorm_before",
    "qkv": r"attn\.qkv|self_attention\.in_proj",
    "query": r"attention\.(attention\.query|q_proj)",
    "key": r"attention\.(attention\.key|k_proj)",
    "value": r"attention\.(attention\.value|v_proj)",
    "attention_output": r"attn\.proj|self_attention\.out_proj|attention\.(output\.dense|o_proj)",
    "attention_scale": r"ls1|layer_scale1",
    "mlp_norm": r"norm2|ln_2|layernorm_after",
    "mlp_hidden": r"mlp\.(fc1|0|linear_1|weights_in)|intermediate\.dense",
    "mlp_output": r"mlp\.(fc2|3|linear_2|weights_out)|output\.dense",
    "mlp_scale": r"ls2|layer_scale2",
}
_PATCH_EMBEDDING = r"patch_embed\.proj|conv_proj|embeddings\.patch_embeddings\.projection"
_TOP_LEVEL_NAMES = {
    "patch_embedding": _PATCH_EMBEDDING,
    "position_embedding": r"pos_embed|encoder\.pos_embedding|embeddings\.position_embeddings",
    "cls_token": r"embeddings\.cls_token",
    "distillation_token": r"dist_token|embeddings\.distillation_token",
    "register_tokens": r"reg_token|embeddings\.register_tokens",
    "norm": r"encoder\.ln|layernorm",
    "fc": r"head|heads\.head|(cls_)?classifier",
    "distillation_fc": r"head_dist|distillation_classifier",
}
_RENAMES = {
    r"^(blocks\.|layers\.|encoder\.layer\.|encoder\.layers\.encoder_layer_)": "block_",
    r"\.(gamma|lambda1)$": ".weight",
    **{rf"^(block_\d+)\.({names})[._]": rf"\1.{name}." for name, names in _BLOCK_MODULES.items()},
    **{rf"^({names})(?![^.])": name for name, names in _TOP_LEVEL_NAMES.items()},
}
_TORCHVISION_TOKEN_KEY = "class_token"
_TOKEN_KEYS = ("cls_token", _TORCHVISION_TOKEN_KEY, "distillation_token", "register_tokens")
_CLASSIFIERS = ("fc", "distillation_fc")
# torchvision has no config files. These are the head counts of its networks, by width.
_TORCHVISION_HEAD_COUNTS = {768: 12, 1024: 16, 1280: 16}
# The paper's SGD recipe would overwrite a pretrained transformer within a few steps.
_OPTIMIZER_FIELDS = {"optimizer": "adamw", "learning_rate": 5e-5, "weight_decay": 0.05}


def _read_architecture(tensors: Tensors, config: CheckpointConfig) -> Architecture:
    features, channels, patch_size, _ = tensors["patch_embedding.weight"].shape
    _, mlp_features = tensors["block_0.mlp_output.weight"].shape
    is_gated = len(tensors["block_0.mlp_hidden.weight"]) == 2 * mlp_features
    depth = sum(key.endswith(".mlp_output.weight") for key in tensors)
    stated_depth = config.transformer.get("depth", depth)
    validate_field(stated_depth == depth, "num_hidden_layers", str(depth), stated_depth)
    classifiers = [name for name in _CLASSIFIERS if f"{name}.weight" in tensors]
    transformer = TransformerConfig(
        patch_size=patch_size,
        features=features,
        depth=depth,
        heads=_TORCHVISION_HEAD_COUNTS.get(features, 0),
        mlp_features=mlp_features,
        activation="swiglu" if is_gated else "gelu",
        layer_scale="block_0.mlp_scale.weight" in tensors,
        tokens=sum(tensors[key].shape[1] for key in _TOKEN_KEYS if key in tensors),
        grid_size=math.isqrt(tensors["position_embedding"].shape[1]),
        pooling=_select_pooling(tensors, len(classifiers), config.global_pool),
    )._replace(**config.transformer)
    has_native_size = transformer.grid_size * patch_size == config.image_size
    is_torchvision = _TORCHVISION_TOKEN_KEY in tensors and transformer.heads and has_native_size
    if not (config.network or is_torchvision):
        raise ValueError(
            "a transformer other than torchvision's at 224 pixels requires a config.json with its "
            'architecture and preprocessing, as in {"architecture": "vit_base_patch16_224", '
            '"input_size": [3, 224, 224], "mean": 0.5, "std": 0.5}, got no architecture'
        )
    fields = {"network": TRANSFORMER, "transformer": format_transformer(transformer)}
    return Architecture(fields | _OPTIMIZER_FIELDS, channels, classifiers)


def _select_pooling(tensors: Tensors, classifier_count: int, global_pool: str | None) -> str:
    """Returns `TransformerConfig.pooling` for the state dict `tensors` and its `global_pool`."""
    is_unpooled_backbone = global_pool == "" and not classifier_count
    if global_pool is not None and not is_unpooled_backbone:
        validate_choice("global_pool", global_pool, ("token", "avg", "token_and_mean"))
    if classifier_count == 2:
        return "two_tokens"
    if global_pool == "avg":
        has_fc_norm = "fc_norm.weight" in tensors
        validate_field(has_fc_norm, "model_args.fc_norm", "True for global_pool='avg'", False)
        return "mean"
    return "token_and_mean" if global_pool == "token_and_mean" and classifier_count else "token"


def _convert_params(source_model: SourceModel, tensors: Tensors) -> Params:
    """Pops the weights of `source_model` from the state dict `tensors`."""
    config = parse_transformer(source_model.config.transformer)
    _merge_embeddings(tensors, config)
    for key in [key for key in tensors if ".query." in key]:
        parts = [tensors.pop(key.replace("query", name)) for name in ("query", "key", "value")]
        tensors[key.replace("query", "qkv")] = np.concatenate(parts)
    norm_module = "fc_norm" if "fc_norm.weight" in tensors else "norm"

    def pop_param(path: str, abstract_value: Any) -> np.ndarray:
        key = re.sub(r"\.(kernel|scale)$", ".weight", path.replace("/", "."))
        key = re.sub("^norm", norm_module, key)
        shape = abstract_value.shape
        if path.endswith("bias"):
            return pop_bias(tensors, key, *shape)
        if path.endswith("kernel"):
            return _pop_kernel(tensors, key, shape)
        return pop_tensor(tensors, key, shape)

    images = jax.ShapeDtypeStruct((1, *source_model.image_shape), np.float32)
    shapes = jax.eval_shape(VisionTransformer(config).init, jax.random.key(0), images)
    return {
        MODULE_NAME: map_with_paths(pop_param, shapes["params"]),
        "model_1": _pop_classifier(tensors, config.output_features, len(source_model.class_names)),
    }


def _merge_embeddings(tensors: Tensors, config: TransformerConfig) -> None:
    """Replaces the tokens and the position embedding in `tensors` by `VisionTransformer`'s.

    The position embedding of a learned token is added to that token.
    """
    tokens = np.concatenate([pop_tensor(tensors, key)[0] for key in _TOKEN_KEYS if key in tensors])
    (positions,) = pop_tensor(tensors, "position_embedding")
    prefix_length = len(positions) - config.grid_size**2
    if prefix_length not in (0, 1, config.tokens):
        raise ValueError(
            f"the position embedding must cover a square grid, got {len(positions)} positions"
        )
    tokens[:prefix_length] += positions[:prefix_length]
    tensors["tokens"] = tokens
    grid_shape = (config.grid_size, config.grid_size, -1)
    tensors["position_embedding"] = positions[prefix_length:].reshape(grid_shape)


def _pop_kernel(tensors: Tensors, key: str, shape: tuple[int, ...]) -> np.ndarray:
    """Pops the weight `key` from `tensors`, and transposes it to the Flax kernel `shape`."""
    *window, in_features, features = shape
    weight = pop_tensor(tensors, key, (features, in_features, *window))
    return np.ascontiguousarray(np.moveaxis(weight, (0, 1), (-1, -2)))


def _pop_classifier(tensors: Tensors, in_features: int, class_count: int) -> dict[str, np.ndarray]:
    """Pops the classifiers from `tensors`, and returns one layer that averages their logits.

    That layer has `in_features` inputs and `class_count` outputs.
    """
    modules = [name for name in _CLASSIFIERS if f"{name}.weight" in tensors]
    shape = (in_features // len(modules), class_count)
    kernels = [_pop_kernel(tensors, f"{name}.weight", shape) for name in modules]
    biases = [pop_bias(tensors, f"{name}.bias", class_count) for name in modules]
    return {"kernel": np.concatenate(kernels) / len(modules), "bias": np.mean(biases, 0)}


TRANSFORMER_FAMILY = Family(
    rf"({_PATCH_EMBEDDING})\.weight", _RENAMES, _read_architecture, _convert_params
)

"""Builds the built-in network that computes the same function as a PyTorch state dict."""

import hashlib
import json
import math

import numpy as np

from hopejax import recipes
from hopejax.config import validate_config
from hopejax.conversion.checkpoint_config import CheckpointConfig, build_class_names
from hopejax.conversion.convolutional_weights import RESNET_FAMILY, VGG_FAMILY
from hopejax.conversion.source_model import PREPROCESSING_FIELDS, SourceModel
from hopejax.conversion.state_dicts import Architecture, Tensors, normalize_keys
from hopejax.conversion.transformer_weights import TRANSFORMER_FAMILY
from hopejax.data.sources import format_examples
from hopejax.errors import HopejaxError
from hopejax.inference.model import NO_CLASSIFIER
from hopejax.models.costs import compute_layer_costs
from hopejax.runs.checkpoints import get_array_bytes

_FAMILIES = (VGG_FAMILY, RESNET_FAMILY, TRANSFORMER_FAMILY)
# Batch norm's step counter, and the parts of transformers' backbones that its classifiers drop.
_UNUSED_KEY_SUFFIXES = (
    "num_batches_tracked",
    "mask_token",
    "pooler.dense.weight",
    "pooler.dense.bias",
)


def load_pytorch_model(name: str, tensors: Tensors, config: CheckpointConfig) -> SourceModel:
    """Converts a state dict of timm, torchvision or transformers to a built-in network.

    Args:
        name: The checkpoint's name, for error messages.
        tensors: The state dict. Its keys may have any common prefix.
        config: The checkpoint's config.

    Returns:
        The network, with batch norm folded into its kernels.

    Raises:
        HopejaxError: If `tensors` are not those of a supported network, or contradict `config`.
    """
    try:
        family, tensors = normalize_keys(tensors, _FAMILIES)
        architecture = family.read_architecture_fn(tensors, config)
        class_names: tuple[str, ...] = NO_CLASSIFIER
        if architecture.classifiers:
            class_names = _normalize_classifiers(tensors, architecture.classifiers, config)
        source_model = _create_model_without_params(name, architecture, class_names, config)
        if not architecture.classifiers:
            *_, cost = compute_layer_costs(source_model.layers, source_model.image_shape).values()
            tensors["fc.weight"] = np.zeros((1, math.prod(cost.input_shape)), np.float32)
        digest = _compute_digest(source_model, tensors)
        params = family.convert_params_fn(source_model, tensors)
        unexpected_keys = [key for key in tensors if not key.endswith(_UNUSED_KEY_SUFFIXES)]
        if unexpected_keys:
            raise ValueError(
                f"the state dict must have only the keys of {source_model.config.network}, got "
                f"the unexpected keys {format_examples(unexpected_keys)}"
            )
    except (LookupError, ValueError, TypeError, ArithmeticError, HopejaxError) as error:
        cause = f"the state dict lacks the key {error}" if isinstance(error, KeyError) else error
        raise HopejaxError(f"Cannot load {name}: {str(cause).rstrip('.')}.") from error
    return source_model._replace(params=params, digest=digest)


def _normalize_classifiers(
    tensors: Tensors, modules: list[str], config: CheckpointConfig
) -> tuple[str, ...]:
    """Gives the classifiers `modules` in the state dict `tensors` one row per class, in place.

    It drops `config.label_offset` leading rows, and expands a single logit to two classes.

    Returns:
        The class names.

    Raises:
        ValueError: If the number of rows contradicts `config`.
    """
    row_count = len(tensors[f"{modules[0]}.weight"])
    logit_count = row_count - config.label_offset
    if logit_count < 1 or config.num_classes not in (None, logit_count):
        raise ValueError(
            f"{modules[0]}.weight must have label_offset + num_classes rows, with at least one "
            f"class, got {row_count} rows for label_offset={config.label_offset} and "
            f"num_classes={config.num_classes}"
        )
    for key in [key for key in tensors if key.rpartition(".")[0] in modules]:
        rows = tensors[key][config.label_offset :]
        # softmax([0, z]) is [1 - sigmoid(z), sigmoid(z)].
        tensors[key] = np.concatenate([np.zeros_like(rows), rows]) if logit_count == 1 else rows
    return build_class_names(config, logit_count)


def _create_model_without_params(
    name: str, architecture: Architecture, class_names: tuple[str, ...], config: CheckpointConfig
) -> SourceModel:
    fields, channels, _ = architecture
    if config.network not in (None, fields["network"]):
        raise ValueError(
            f"the config's architecture must be {fields['network']} to match the state dict, got "
            f"{config.network}"
        )
    if channels not in (1, 3):
        raise ValueError(f"the number of input channels must be 1 or 3, got {channels}")
    preprocessing = {field: getattr(config, field) for field in PREPROCESSING_FIELDS}
    run_config = validate_config(
        recipes.imagenet(variant="baseline", normalization="standard", **fields, **preprocessing)
    )
    side = config.image_size
    normalization = {
        "mean": np.tile(_scale_channel_values(config.mean, channels), (side, side, 1)),
        "deviation": _scale_channel_values(config.std, channels),
    }
    return SourceModel(
        name=name,
        config=run_config,
        class_names=class_names,
        image_shape=(side, side, channels),
        params={},
        normalization=normalization,
    )


def _scale_channel_values(values: list[float], channels: int) -> np.ndarray:
    """Scales the per-channel `values` from [0, 1] to [0, 255], as an array of length `channels`.

    If `len(values)` differs from `channels`, every entry is the mean of the scaled values, as in
    timm.
    """
    scaled = 255 * np.array(values, np.float32)
    return scaled if len(scaled) == channels else np.full(channels, scaled.mean())


def _compute_digest(source_model: SourceModel, tensors: Tensors) -> str:
    """Hashes the preprocessing and the architecture of `source_model` and the state dict `tensors`.

    The tensors are hashed before batch norm is folded, because folding may round differently on
    another machine.
    """
    preprocessing = [source_model.config[field] for field in PREPROCESSING_FIELDS]
    digest = hashlib.sha256(json.dumps(preprocessing).encode())
    digest.update(source_model.config.transformer.encode())
    for array in source_model.normalization.values():
        digest.update(get_array_bytes(array))
    for key in sorted(tensors):
        digest.update(get_array_bytes(tensors[key]))
    return digest.hexdigest()[:16]

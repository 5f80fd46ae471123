"""Identifies the family of a PyTorch state dict, normalizes its keys, and validates its tensors."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hopejax.conversion.checkpoint_config import CheckpointConfig
from hopejax.conversion.source_model import Params, SourceModel
from hopejax.data.sources import format_examples

Tensors = dict[str, np.ndarray]
# The arguments of `re.sub` that are applied to each key, in order.
Renames = Mapping[str, Any]

# DistributedDataParallel and torch.compile insert the first two around any submodule.
# transformers inserts the others around the backbone of a classifier.
_WRAPPER_RENAMES = {
    r"(?<![^.])(module|_orig_mod|resnet|vit|deit|dinov2|dinov2_with_registers)\.": ""
}


class Architecture(NamedTuple):
    """Holds the architecture of a state dict.

    Attributes:
        fields: The values of the config fields that select it, such as `network`.
        channels: Number of input channels.
        classifiers: Names of the modules that compute logits. A backbone has none.
    """

    fields: dict[str, Any]
    channels: int
    classifiers: list[str]


class Family(NamedTuple):
    """Describes how to read the state dicts of a family of networks.

    Attributes:
        stem_pattern: Regular expression for the key of the first kernel, in any library's names.
        renames: Replacements by regular expression, which convert those names to one convention.
        read_architecture_fn: Infers the architecture from the renamed state dict and the config.
        convert_params_fn: Pops the parameters of a source model from the renamed state dict.
    """

    stem_pattern: str
    renames: Renames
    read_architecture_fn: Callable[[Tensors, CheckpointConfig], Architecture]
    convert_params_fn: Callable[[SourceModel, Tensors], Params]


def normalize_keys(tensors: Tensors, families: Sequence[Family]) -> tuple[Family, Tensors]:
    """Finds the family of the state dict `tensors` among `families`, and normalizes its keys.

    It removes the names of wrapper modules and the common prefix of the keys, and then applies the
    family's renames.

    Returns:
        The family, and `tensors` with the normalized keys.

    Raises:
        ValueError: If the keys do not describe exactly one network of `families`.
    """
    tensors = _rename_keys(tensors, _WRAPPER_RENAMES)
    stems = []
    for family in families:
        matches = [re.fullmatch(rf"(.*\.|)({family.stem_pattern})", key) for key in tensors]
        stems += [(match[1], family) for match in matches if match]
    if not stems:
        raise ValueError(
            "the state dict must have the keys of a VGG, a ResNet or a vision transformer, got "
            f"{format_examples(list(tensors)) or 'no keys'}"
        )
    # Each residual block has a conv1 too, so the stem is the match with the shortest prefix.
    prefix, family = min(stems, key=lambda stem: len(stem[0]))
    outside_keys = [key for key in tensors if not key.startswith(prefix)]
    if outside_keys:
        raise ValueError(
            f"all keys of the state dict must have the prefix {prefix!r}, got "
            f"{format_examples(outside_keys)}"
        )
    return family, _rename_keys(tensors, {f"^{re.escape(prefix)}": "", **family.renames})


def _rename_keys(tensors: Tensors, renames: Renames) -> Tensors:
    original_keys: dict[str, str] = {}
    for original_key in tensors:
        key = original_key
        for pattern, replacement in renames.items():
            key = re.sub(pattern, replacement, key)
        if key in original_keys:
            raise ValueError(
                "the state dict must contain one network, got the keys "
                f"{format_examples([original_keys[key], original_key])} for the same parameter"
            )
        original_keys[key] = original_key
    return {key: tensors[original_key] for key, original_key in original_keys.items()}


def pop_tensor(tensors: Tensors, key: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Pops `key` from `tensors`, and returns the tensor as float32.

    Raises:
        ValueError: If the tensor has an integer or boolean dtype or non-finite values, or if
            `shape` is given and is not its shape.
    """
    tensor = tensors.pop(key)
    if shape not in (None, tensor.shape):
        raise ValueError(f"{key} must have shape {shape}, got {tensor.shape}")
    if tensor.dtype.kind in "iub":
        raise ValueError(f"{key} must have a floating-point dtype, got {tensor.dtype}")
    if not np.isfinite(tensor).all():
        raise ValueError(
            f"{key} must be finite, got {np.count_nonzero(~np.isfinite(tensor)):,} NaN or infinite "
            "values"
        )
    return tensor.astype(np.float32, copy=False)


def pop_bias(tensors: Tensors, key: str, features: int) -> np.ndarray:
    """Pops the bias `key` with `features` entries from `tensors`. A missing bias is zero."""
    if key not in tensors:
        return np.zeros(features, np.float32)
    return pop_tensor(tensors, key, (features,))

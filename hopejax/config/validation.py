"""Parses and validates config fields."""

import difflib
import math
import re
import reprlib
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from hopejax.choices import DENSE_NETWORKS
from hopejax.config.config_dict import TrainingConfig
from hopejax.config.fields import (
    DEFAULTS,
    FIELDS,
    PART_FIELDS,
    Field,
    has_features,
    is_builtin_network,
    list_custom_parts,
    uses_mixing,
    uses_random_crops,
)
from hopejax.config.synonyms import FIELD_BY_SYNONYM
from hopejax.config.transformer import format_transformer, parse_transformer
from hopejax.errors import HopejaxError
from hopejax.variants import format_layout, format_ranks, is_hope, parse_layout, parse_ranks

TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}
_PART_DESCRIPTIONS = {
    "optimizer": "an optax transformation, or a function from the total number of steps to one",
    "loss_fn": "a function loss_fn(logits, labels)",
    "augment_fn": "a function augment_fn(key, images)",
}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
# Whitespace, a comma, or a plus sign that is not the sign of an exponent.
_BETA_SEPARATOR = re.compile(r"[\s,]|(?<![0-9.][eE])\+")
# A plus sign after a number. A class name may contain whitespace, and may end in a plus sign.
_CLASS_WEIGHT_SEPARATOR = re.compile(r"(?<=[0-9.])\s*\+(?!:)")


def parse_value(name: str, text: str) -> Any:
    """Parses a command-line string as the value of a config field.

    Args:
        name: Name of the field.
        text: The string to parse. A boolean is "true", "false", "1" or "0", in any letter case.

    Returns:
        A value of the field's type. Its range is not validated.

    Raises:
        HopejaxError: If `name` is not a field, or if `text` is not a value of its type.

    Examples:
        >>> parse_value("epochs", "10"), parse_value("augment", "true")
        (10, True)
    """
    field = get_field(name)
    try:
        if field.value_type is bool:
            return _BOOLEANS[text.lower()]
        return field.value_type(text)
    except (KeyError, ValueError):
        raise HopejaxError(
            f"config.{name} must be {TYPE_DESCRIPTIONS[field.value_type]}, got {text!r}."
        ) from None


def validate_config(fields: Mapping[str, Any] | ConfigDict) -> ConfigDict:
    """Validates `fields` and completes them with the defaults.

    Args:
        fields: Values by field name.

    Returns:
        A locked config, with string fields such as `projections` and `ranks` in canonical form.

    Raises:
        HopejaxError: If a field is unknown, has an invalid value, or conflicts with another.

    Examples:
        >>> config = validate_config({"projections": "2 + input:12"})
        >>> config.projections, config.variant, config.epochs
        ('input:12+2', 'hope', 350)
    """
    values = {name: _validate_value(name, value) for name, value in fields.items()}
    config = TrainingConfig(DEFAULTS | values)
    _validate_field_combinations(config)
    _canonicalize_fields(config)
    return config.lock()


def parse_layer_betas(text: str) -> dict[str, float]:
    """Parses `text`, such as "projection_1:1.5", into penalty coefficients by layer name.

    The LAYER:BETA pairs are separated by "+", commas or whitespace.
    """
    requirement = (
        "config.beta_by_layer must be LAYER:BETA pairs with distinct layers and finite betas >= 0, "
        "such as projection_1:1.5+projection_3:0"
    )
    return _parse_pairs(text, _BETA_SEPARATOR, requirement)


def parse_class_weights(text: str) -> dict[str, float]:
    """Parses `text`, such as "cat:2+dog:0.5", into loss weights by class name."""
    requirement = (
        "config.class_weights must be none, balanced, or CLASS:WEIGHT pairs with distinct classes "
        "and finite weights >= 0, such as cat:2+dog:0.5"
    )
    return _parse_pairs(text, _CLASS_WEIGHT_SEPARATOR, requirement)


def _parse_pairs(text: str, separator: re.Pattern[str], requirement: str) -> dict[str, float]:
    """Parses the NAME:NUMBER pairs in `text`, which are joined by matches of `separator`.

    Raises:
        HopejaxError: If a name is missing or repeated, or if a number is not finite and >= 0. The
            message starts with `requirement`.
    """
    values: dict[str, float] = {}
    for entry in filter(None, separator.split(text)):
        name, _, number = entry.strip().rpartition(":")
        try:
            value = float(number)
        except ValueError:
            value = math.nan
        if not name or name in values or not 0 <= value < math.inf:
            raise HopejaxError(f"{requirement}, got {entry!r} in {text!r}.")
        values[name] = value
    return values


def _format_pairs(values: Mapping[str, float]) -> str:
    return "+".join(f"{name}:{values[name]}" for name in sorted(values))


def format_suggestion(word: str, known: Iterable[str]) -> str:
    """Formats an error hint that suggests the closest match to `word` among the names `known`.

    If there is no close match, the hint lists all names in `known`.
    """
    matches = difflib.get_close_matches(word, list(known), n=1)
    if matches:
        return f" Did you mean {matches[0]}?"
    return f" Expected one of: {', '.join(known)}."


def get_field(name: str) -> Field:
    """Returns the config field `name`, or raises `HopejaxError` with a hint if it is unknown."""
    if name in FIELDS:
        return FIELDS[name]
    suggested_name = FIELD_BY_SYNONYM.get(name.lower().replace("-", "_"))
    if suggested_name is None:
        raise HopejaxError(f"Unknown config field {name!r}.{format_suggestion(name, FIELDS)}")
    # The help text gives the unit, which may differ from the synonym's, as for warmup_steps.
    raise HopejaxError(
        f"Unknown config field {name!r}. Did you mean {suggested_name}? "
        f"({suggested_name}: {FIELDS[suggested_name].help})"
    )


def is_gradient_transformation(value: Any) -> bool:
    """Returns whether `value` is an object with the `init` and `update` of an optax optimizer."""
    return not isinstance(value, type) and hasattr(value, "init") and hasattr(value, "update")


def validate_part_type(name: str, value: Any) -> None:
    """Raises `HopejaxError` unless `value` has a valid type for the config field `name`.

    `name` is a key of `PART_FIELDS`. Each accepts a callable, and "optimizer" also accepts an optax
    transformation.
    """
    if callable(value) or (name == "optimizer" and is_gradient_transformation(value)):
        return
    raise HopejaxError(f"{name} must be {_PART_DESCRIPTIONS[name]}, got {reprlib.repr(value)}.")


def _validate_value(name: str, value: Any) -> Any:
    """Validates `value` for the field `name`, and returns it converted to the field's type."""
    field = get_field(name)
    if isinstance(value, Path):
        value = str(value)
    if hasattr(value, "item"):  # A NumPy scalar.
        value = value.item()
    if name in PART_FIELDS and not isinstance(value, str):
        validate_part_type(name, value)
        return value
    is_integer_for_float = field.value_type is float and type(value) is int
    if type(value) is not field.value_type and not is_integer_for_float:
        raise HopejaxError(
            f"config.{name} must be {TYPE_DESCRIPTIONS[field.value_type]}, got {value!r}."
        )
    if field.validator:
        # Unlike math.isfinite, this comparison does not overflow on a huge integer.
        is_finite = isinstance(value, str) or abs(value) <= sys.float_info.max
        if not (is_finite and field.validator.is_valid(value)):
            requirement = field.validator.requirement if is_finite else "finite"
            raise HopejaxError(f"config.{name} must be {requirement}, got {value!r}.")
    return field.value_type(value)


def _validate_field_combinations(config: ConfigDict) -> None:
    """Raises `HopejaxError` if fields of `config` conflict, or if `config.mask` is invalid."""
    if config.batch_size % config.accumulation:
        raise HopejaxError(
            f"config.accumulation must divide config.batch_size={config.batch_size}, got "
            f"{config.accumulation}."
        )
    if uses_random_crops(config) and not config.resize_size:
        raise HopejaxError(
            f"config.resize_size must be > 0 for config.augmentation={config.augmentation}, got "
            f"{config.resize_size}."
        )
    if has_features(config) and config.network not in DENSE_NETWORKS:
        raise HopejaxError(
            f"config.network must be a dense network ({', '.join(DENSE_NETWORKS)}) for "
            f"config.features={config.features}, got {config.network!r}."
        )
    if has_features(config) and uses_mixing(config):
        raise HopejaxError(
            "config.mixup_alpha and config.cutmix_alpha must be 0 for "
            f"config.features={config.features}, got {config.mixup_alpha} and "
            f"{config.cutmix_alpha}."
        )
    if config.freeze_backbone:
        _validate_frozen_backbone(config)
    try:
        re.compile(config.mask)
    except re.error as error:
        raise HopejaxError(
            f"config.mask must be a regular expression, got {config.mask!r}: {error}."
        ) from None
    if not is_builtin_network(config) and config.dtype != "auto":
        raise HopejaxError(
            f"config.dtype must be 'auto' for a custom network, got {config.dtype!r}. "
            "Set the dtype in the network's layers."
        )


def _validate_frozen_backbone(config: ConfigDict) -> None:
    """Raises `HopejaxError` if a field of `config` is incompatible with `freeze_backbone`."""
    is_incompatible = {
        "network": not is_builtin_network(config) or config.network == "linear",
        "features": has_features(config),
        "mixup_alpha": config.mixup_alpha,
        "cutmix_alpha": config.cutmix_alpha,
        "augment_fn": "augment_fn" in list_custom_parts(config),
        "optimizer": "optimizer" in list_custom_parts(config),
    }
    for name, is_rejected in is_incompatible.items():
        if is_rejected:
            raise HopejaxError(
                f"config.freeze_backbone must be false for config.{name}={config[name]}, got true."
            )


def _canonicalize_fields(config: ConfigDict) -> None:
    """Normalizes the structured string fields and the `variant` of `config` in place.

    Equivalent configs compare equal afterwards.
    """
    if is_builtin_network(config) and config.projections:
        config.projections = format_layout(parse_layout(config.network, "lin", config.projections))
    config.beta_by_layer = _format_pairs(parse_layer_betas(config.beta_by_layer))
    if config.class_weights not in ("none", "balanced"):
        config.class_weights = _format_pairs(parse_class_weights(config.class_weights)) or "none"
    config.ranks = format_ranks(parse_ranks(config.ranks))
    config.transformer = format_transformer(parse_transformer(config.transformer))
    if not is_builtin_network(config) or (config.projections and config.variant != "baseline"):
        # Here the variant only selects whether the kernels are constrained.
        config.variant = "hope" if is_hope(config.variant) else "lin"

"""Describes a third-party checkpoint's configuration, and validates the fields of its JSON."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from hopejax.data.formats.imagenet import load_wordnet_ids

_IMAGENET_CLASS_COUNT = 1000


class CheckpointConfig(NamedTuple):
    """Holds what a checkpoint's JSON files state about its network, preprocessing and classes.

    Attributes:
        network: Name of the built-in network, or None if the config names no architecture.
        transformer: The fields of `TransformerConfig` that the config specifies.
        image_size: Height and width of the input.
        resize_size: Length of the shorter side before the crop.
        interpolation: The Pillow filter for resizing.
        crop_mode: One of `CROP_MODES`.
        mean: Mean of each input channel, for pixels in [0, 1].
        std: Standard deviation of each input channel, on the same scale.
        label_names: A list of all class names, or a dict from logit index to class name. A class
            that the dict omits is named after its index.
        global_pool: timm's name for the pooling before the classifier, "token_and_mean" for
            transformers' DINOv2, or None for the network's default.
        num_classes: Number of logits, or None if the config omits it.
        label_offset: Number of leading classifier rows to drop.
        label_descriptions: Display names by class name.
        license: License of the weights, or "".
    """

    network: str | None
    transformer: dict[str, Any]
    image_size: int
    resize_size: int
    interpolation: str
    crop_mode: str
    mean: list[float]
    std: list[float]
    label_names: list[str] | dict[int, str]
    global_pool: str | None = None
    num_classes: int | None = None
    label_offset: int = 0
    label_descriptions: dict[str, str] | None = None
    license: str = ""


def build_class_names(config: CheckpointConfig, logit_count: int) -> tuple[str, ...]:
    """Returns distinct class names from `config`, for a classifier with `logit_count` outputs.

    If `logit_count` is 1, the classifier is binary, and the result is the names of the negative and
    the positive class.

    Raises:
        ValueError: If `config.label_names` has the wrong number of entries.
    """
    names = config.label_names
    class_count = max(logit_count, 2)
    if not names and logit_count == _IMAGENET_CLASS_COUNT:
        return tuple(load_wordnet_ids())
    if isinstance(names, dict):
        label_count = max([logit_count, *(index + 1 for index in names)])
        labels = [names.get(index, str(index)) for index in range(min(label_count, class_count))]
    else:
        label_count = len(names)
        labels = names
    if label_count not in (logit_count, class_count):
        raise ValueError(
            f"label_names or id2label must have {logit_count} entries, got {label_count} (one name "
            "is required per output of the classifier)"
        )
    if label_count == 1:
        return (f"not {labels[0]}", labels[0]) if names else ("0", "1")
    while len(set(labels)) < class_count:  # ImageNet's English names have "crane" twice.
        counts = Counter(labels)
        labels = [
            f"{label} ({index})" if counts[label] > 1 else label
            for index, label in enumerate(labels)
        ]
    return tuple(labels)


def validate_field(is_valid: bool, field: str, expected: str, value: Any) -> None:
    """Raises a `ValueError` that names `field`, `expected` and `value` unless `is_valid`."""
    if not is_valid:
        raise ValueError(f"{field} must be {expected}, got {value!r:.100}")


def validate_choice(field: str, value: Any, choices: Collection[Any]) -> None:
    """Raises a `ValueError` that names `field` unless its `value` is in `choices`."""
    validate_field(value in tuple(choices), field, " or ".join(map(repr, choices)), value)


def is_nonnegative_int(value: Any) -> bool:
    """Returns whether the JSON `value` is an integer >= 0."""
    return type(value) is int and value >= 0


def is_finite_number(value: Any) -> bool:
    """Returns whether the JSON `value` is a number that is finite in float32."""
    return type(value) in (int, float) and abs(value) < 1e30


def drop_nulls(field: str, value: Any) -> dict[str, Any]:
    """Returns the entries that are not null of `value`, the JSON object or null in `field`."""
    validate_field(value is None or isinstance(value, Mapping), field, "a JSON object", value)
    return {key: item for key, item in (value or {}).items() if item is not None}


def parse_channel_values(field: str, value: Any, *, is_positive: bool = False) -> list[float]:
    """Parses the `value` of `field`: a number or a list of them, which are > 0 if `is_positive`."""
    values = value if isinstance(value, list) else [value]
    is_valid = bool(values) and all(map(is_finite_number, values))
    validate_field(is_valid, field, "a list of numbers", value)
    validate_field(not is_positive or min(values) > 0, field, "positive", value)
    return values


def parse_crop_fraction(value: Any) -> float:
    """Validates and returns `value`, the field `crop_pct`."""
    validate_field(
        is_finite_number(value) and 0.01 <= value <= 1, "crop_pct", "in [0.01, 1]", value
    )
    return value


def parse_label_names(field: str, value: Any) -> list[str] | dict[int, str]:
    """Parses the `value` of `field`: a list of class names, or a JSON object of them by index."""
    if value and isinstance(value, list):
        return [str(label) for label in value]
    names = value or {}
    is_mapping = isinstance(names, dict) and all(key.isdecimal() for key in names)
    validate_field(is_mapping, field, "a list, or a mapping from class index to name", value)
    return {int(key): str(label) for key, label in names.items()}

"""Validates arrays of images and labels, and creates a dataset from them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hopejax.data.dataset import ARRAY_DATASET_NAME, Dataset, assemble_dataset
from hopejax.data.decoding.preprocess import Preprocessor
from hopejax.data.legacy_split import get_split_policy
from hopejax.data.sources import ArraySource, RawDataset, format_examples
from hopejax.errors import HopejaxError

_MAX_IMAGE_CHANNELS = 4  # Only used to detect channels-first arrays.
_RANGE_TOLERANCE = 1e-3  # Fraction of the range by which resizing and rounding may exceed it.
_MIN_LEVEL_COUNT = 64  # With fewer of the 256 levels, rounding to 8 bits loses too much precision.
_MAX_VALUES_PER_CHUNK = 2**22


def from_arrays(
    train: tuple[Any, Any],
    test: tuple[Any, Any] | None = None,
    *,
    class_names: Sequence[str] | None = None,
    validation: float = 0.0,
) -> Dataset:
    """Creates a dataset from arrays of images and labels.

    Pixels are converted to uint8. Do not normalize them: the trainer does that. Training images
    that also occur in `test` are removed from the training split.

    Args:
        train: A pair (images, labels). Images have shape (N, H, W, C) or (N, H, W), and are
            integers in [0, 255], or floats in [0, 1] or [0, 255]. Labels are class indices (N,),
            class names (N,), or one-hot rows (N, classes).
        test: A pair like `train`. If None, a tenth of `train` is held out.
        class_names: Class names in the order of the logits. The default is the class indices as
            strings, or the sorted names.
        validation: Fraction of `train` to hold out and use instead of `test`.

    Returns:
        A `Dataset` whose splits are `ArraySplit`s.

    Raises:
        HopejaxError: If the arrays have invalid or inconsistent shapes, dtypes or values, or if
            `train` has fewer than two classes.

    Examples:
        >>> images = np.random.default_rng(0).random((50, 8, 8))
        >>> labels = ["cat", "dog"] * 25
        >>> dataset = from_arrays((images[:40], labels[:40]), (images[40:], labels[40:]))
        >>> dataset.class_names, dataset.image_shape, len(dataset.test)
        (('cat', 'dog'), (8, 8, 1), 10)
    """
    pairs = {"train": train}
    if test is not None:
        pairs["test"] = test
    images = {}
    labels = {}
    for split, pair in pairs.items():
        _validate_pair(split, pair)
        images[split] = _parse_images(split, pair[0])
        labels[split] = _parse_labels(split, pair[1], len(images[split]))
    shape = images["train"].shape[1:]
    if test is not None and images["test"].shape[1:] != shape:
        raise HopejaxError(
            f"test images must have the shape of the train images, {shape}, got "
            f"{images['test'].shape[1:]}."
        )

    pixels, notes = _quantize_images(images)
    names = _resolve_class_names(labels, class_names)
    sources = {
        split: ArraySource(pixels[split], _encode_labels(split, labels[split], names))
        for split in pairs
    }
    notes += _validate_training_classes(labels["train"], sources["train"].labels, names)
    raw_dataset = RawDataset(
        train=sources["train"],
        test=sources.get("test"),
        class_names=names,
        notes=tuple(notes),
        channels=shape[2],
    )
    origin = {
        "dataset": ARRAY_DATASET_NAME,
        "data_dir": "",
        "labels": "",
        "white_level": 0.0,
        "image_size": min(shape[:2]),
        "resize_size": 0,
        "validation": validation,
        "interpolation": "fast",
        "crop_mode": "center",
    }

    def build_dataset(run_fingerprint: str) -> Dataset:
        split_policy = get_split_policy(run_fingerprint)
        dataset = assemble_dataset(
            raw_dataset, Preprocessor(shape), validation, 0, split_policy, math.inf
        )
        return replace(dataset, origin=origin, reopen=build_dataset)

    return build_dataset("")


def _validate_pair(split: str, pair: Any) -> None:
    if not isinstance(pair, tuple | list):
        raise HopejaxError(f"{split} must be a pair (images, labels), got {type(pair).__name__}.")
    if len(pair) != 2:
        raise HopejaxError(f"{split} must be a pair (images, labels), got length {len(pair)}.")


def _parse_array(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise HopejaxError(
            f"{name} must be convertible to an array, but np.asarray raised: {error}"
        ) from None


def _parse_images(split: str, value: Any) -> np.ndarray:
    """Validates `value`, the images of `split`, and returns them as an (N, H, W, C) array."""
    images = _parse_array(f"{split} images", value)
    if not np.can_cast(images.dtype, np.float64, "same_kind"):
        raise HopejaxError(f"{split} images must have a real numeric dtype, got {images.dtype}.")
    if images.ndim not in (3, 4) or not images.size:
        raise HopejaxError(
            f"{split} images must have shape (N, H, W, C) or (N, H, W) with no empty axis, got "
            f"{images.shape}."
        )
    if images.ndim == 3:
        return images[..., None]
    if images.shape[1] <= _MAX_IMAGE_CHANNELS < min(images.shape[2:]):
        raise HopejaxError(
            f"{split} images must have shape (N, H, W, C), got {images.shape}, which has the "
            "channels first. Pass np.moveaxis(images, 1, -1)."
        )
    return images


def _parse_labels(split: str, value: Any, image_count: int) -> np.ndarray:
    """Validates `value`, the labels of `split`, and converts it to a 1-D array.

    One-hot rows become class indices. The result has `image_count` integers or strings.
    """
    labels = _parse_array(f"{split} labels", value)
    if labels.dtype == object:  # pandas stores strings with this dtype.
        is_mixed = len({isinstance(label, str | bytes) for label in labels.flat}) > 1
        if not is_mixed:
            labels = np.array(labels.tolist())
    if labels.shape[:1] != (image_count,):
        raise HopejaxError(
            f"{split} labels must have one entry for each of the {image_count} images, got shape "
            f"{labels.shape}."
        )
    is_numeric = labels.dtype.kind in "biuf"
    if labels.ndim == 2 and labels.shape[1] > 1 and is_numeric:
        return _decode_one_hot_labels(split, labels)
    if labels.size != image_count:
        raise HopejaxError(f"{split} labels must have shape ({image_count},), got {labels.shape}.")

    labels = labels.reshape(image_count)
    if labels.dtype.kind == "U":
        return labels
    if labels.dtype.kind == "S":
        return np.char.decode(labels, errors="replace")
    if not (is_numeric and (np.abs(labels) < 2.0**53).all() and (labels == labels // 1).all()):
        raise HopejaxError(
            f"{split} labels must be all integers or all strings, with none missing and integers "
            f"below 2**53 in magnitude, got {_describe_invalid_labels(labels)}."
        )
    return labels.astype(np.int64)


def _describe_invalid_labels(labels: np.ndarray) -> str:
    """Formats the first invalid value in the 1-D array `labels`, and its index, for an error."""
    values = labels.tolist()
    for index, value in enumerate(values):
        is_string = isinstance(value, str | bytes)
        is_integer = isinstance(value, int | float) and abs(value) < 2**53 and value % 1 == 0
        if not (is_string or is_integer):
            return f"{value!r} at index {index}"
        if is_string != isinstance(values[0], str | bytes):
            return f"{values[0]!r} at index 0 and {value!r} at index {index}"
    return f"dtype {labels.dtype}"


def _decode_one_hot_labels(split: str, labels: np.ndarray) -> np.ndarray:
    is_one_hot = np.isin(labels, (0, 1)).all(1) & (labels.sum(1) == 1)
    if not is_one_hot.all():
        row = is_one_hot.argmin()
        raise HopejaxError(
            f"{split} labels of shape {labels.shape} must have a single 1 and otherwise 0 in each "
            f"row, but row {row} is not one-hot: got {np.array2string(labels[row], threshold=20)}."
        )
    return labels.argmax(1)


def _quantize_images(images: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], list[str]]:
    """Converts `images`, a dict from split name to array, to uint8 with one scale factor.

    Returns:
        The pixels by split, and notes that describe the conversion.
    """
    scale, max_value = _detect_pixel_scale(images)
    pixels = {}
    is_lossy = False
    for split, array in images.items():
        pixels[split], is_split_lossy = _convert_images_to_uint8(array, scale)
        is_lossy |= is_split_lossy
    if is_lossy and max_value * scale < _MIN_LEVEL_COUNT:
        raise HopejaxError(
            f"{' and '.join(images)} images must have a maximum of at least {_MIN_LEVEL_COUNT} "
            f"after conversion to uint8, got a maximum of {max_value:g}, which becomes "
            f"{max_value * scale:g}. Scale the images so that white is 1 or 255."
        )
    notes = []
    if scale > 1:
        notes.append("Pixels in [0, 1] are scaled to [0, 255].")
    if is_lossy:
        notes.append("Pixels are rounded to 8 bits.")
    return pixels, notes


def _detect_pixel_scale(images: dict[str, np.ndarray]) -> tuple[int, float]:
    """Returns the factor that scales `images` to [0, 255], and their maximum before scaling.

    `images` maps each split name to its array. The factor is 1 or 255.
    """
    max_values = {}
    unit_range_splits = []
    for split, array in images.items():
        min_value = float(array.min())
        max_value = float(array.max())
        max_values[split] = max_value
        white_level = 255
        if array.dtype.kind not in "iu" and max_value <= 1 + _RANGE_TOLERANCE:
            unit_range_splits.append(split)
            white_level = 1
        lower_bound = -_RANGE_TOLERANCE * white_level
        upper_bound = (1 + _RANGE_TOLERANCE) * white_level
        if not lower_bound <= min_value <= max_value <= upper_bound:
            raise HopejaxError(
                f"{split} images must be finite and in [0, 255] or [0, 1], got values in "
                f"[{min_value:g}, {max_value:g}]. Do not normalize them: the trainer does that."
            )
    max_value = max(max_values.values())
    if unit_range_splits and max_value > 1 + _RANGE_TOLERANCE:
        raise HopejaxError(
            f"train and test images must have the same scale, but only the {unit_range_splits[0]} "
            f"images are in [0, 1]. The other split has a maximum of {max_value:g}. Scale both to "
            "[0, 1] or to [0, 255]."
        )
    scale = 255 if unit_range_splits else 1
    return scale, max_value


def _convert_images_to_uint8(images: np.ndarray, scale: int) -> tuple[np.ndarray, bool]:
    """Rounds `images * scale` to uint8.

    Returns:
        The pixels, and whether rounding changed any value by more than 0.25.
    """
    if images.dtype == np.uint8 and scale == 1:
        return np.ascontiguousarray(images), False
    pixels = np.empty(images.shape, np.uint8)
    is_lossy = False
    chunk_size = max(1, _MAX_VALUES_PER_CHUNK // images[0].size)
    for start in range(0, len(images), chunk_size):
        scaled = images[start : start + chunk_size].astype(np.float32) * scale
        rounded = np.rint(scaled)
        pixels[start : start + chunk_size] = rounded
        is_lossy = is_lossy or bool(np.abs(scaled - rounded).max() > 0.25)
    return pixels, is_lossy


def _resolve_class_names(
    labels: dict[str, np.ndarray], class_names: Sequence[str] | None
) -> tuple[str, ...]:
    """Validates `class_names` or, if it is None, derives them from the training `labels`.

    `labels` maps each split name to its array of labels.
    """
    has_string_labels = labels["train"].dtype.kind == "U"
    if "test" in labels and (labels["test"].dtype.kind == "U") != has_string_labels:
        raise HopejaxError(
            "train and test labels must both be integers or both be strings, got dtypes "
            f"{labels['train'].dtype} and {labels['test'].dtype}."
        )
    if class_names is not None:
        if isinstance(class_names, str):
            raise HopejaxError(f"class_names must be a sequence of strings, got {class_names!r}.")
        names = tuple(map(str, class_names))
        duplicates = [name for name, count in Counter(names).items() if count > 1]
        if duplicates:
            raise HopejaxError(
                f"class_names must be distinct, got duplicates of {format_examples(duplicates)}."
            )
        return names

    distinct_labels = np.unique(labels["train"])
    if has_string_labels:
        return tuple(distinct_labels.tolist())
    max_label = distinct_labels[-1]
    if max_label > 2 * len(distinct_labels):
        raise HopejaxError(
            "train labels must be class indices that start at 0 and do not exceed "
            f"{2 * len(distinct_labels)} (twice the number of distinct labels), got a maximum of "
            f"{max_label}. Renumber the classes, or pass class_names."
        )
    return tuple(map(str, range(max_label + 1)))


def _encode_labels(split: str, labels: np.ndarray, class_names: tuple[str, ...]) -> np.ndarray:
    """Converts `labels` to int32 indices into `class_names`.

    Raises:
        HopejaxError: If a label of `split` is neither a name in `class_names` nor an index into it.
    """
    index_by_label: dict[Any, int]
    if labels.dtype.kind == "U":
        index_by_label = {name: index for index, name in enumerate(class_names)}
        expected = f"among the classes {format_examples(class_names)}"
    else:
        index_by_label = {index: index for index in range(len(class_names))}
        expected = f"in [0, {len(class_names) - 1}]"
    distinct_labels, inverse = np.unique(labels, return_inverse=True)
    unknown_labels = [label for label in distinct_labels.tolist() if label not in index_by_label]
    if unknown_labels:
        raise HopejaxError(
            f"{split} labels must be {expected}, got {format_examples(unknown_labels)}."
        )
    class_indices = [index_by_label[label] for label in distinct_labels.tolist()]
    return np.array(class_indices, np.int32)[inverse]


def _validate_training_classes(
    labels: np.ndarray, class_indices: np.ndarray, class_names: tuple[str, ...]
) -> list[str]:
    """Checks that the training `labels` have at least two classes.

    `class_indices` contains the same labels, encoded as indices into `class_names`.

    Returns:
        A list with one message that names the classes without training images, or an empty list
        if every class has one.
    """
    missing_indices = np.setdiff1d(np.arange(len(class_names)), class_indices)
    if len(class_names) - len(missing_indices) < 2:
        raise HopejaxError(
            f"train labels must have at least 2 classes, got only {str(labels[0])!r}."
        )
    if not missing_indices.size:
        return []
    missing_names = [class_names[index] for index in missing_indices]
    return [f"Classes without training images: {format_examples(missing_names)}."]

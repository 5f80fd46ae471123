"""Computes the weight of each class in the training loss."""

from collections.abc import Sequence

import numpy as np

from hopejax.config.validation import format_suggestion, parse_class_weights
from hopejax.data import Split
from hopejax.data.classes import find_class_indices
from hopejax.errors import HopejaxError


def compute_class_weights(
    value: str, train: Split, class_names: Sequence[str]
) -> np.ndarray | None:
    """Computes the loss weight of each class from `config.class_weights`.

    The weights are scaled to a mean of 1 over the images of `train`, so that the loss keeps its
    magnitude relative to the penalty and the weight decay.

    Args:
        value: "none", "balanced" for inverse class frequencies, or CLASS:WEIGHT pairs.
        train: The images that the network trains on.
        class_names: The name of each class, by index.

    Returns:
        A float32 array with one weight per class, or None if `value` is "none".

    Raises:
        HopejaxError: If `value` names an unknown class, or gives every image the weight 0.
    """
    if value == "none":
        return None
    counts = _count_images_by_class(train, len(class_names))
    if value == "balanced":
        # A class without images has no term in the loss, so any finite weight is valid for it.
        weights = 1 / np.maximum(counts, 1)
    else:
        weights = _resolve_named_weights(parse_class_weights(value), class_names)
    mean_weight = np.average(weights, weights=counts)
    if not mean_weight:
        raise HopejaxError(
            "config.class_weights must be > 0 for at least one class with training images, got "
            f"{value!r}."
        )
    return (weights / mean_weight).astype(np.float32)


def _count_images_by_class(split: Split, num_classes: int) -> np.ndarray:
    labels = split.known_labels
    if labels is None:
        if split.records is None:
            raise HopejaxError(
                "config.class_weights requires a training split with known_labels or records, got "
                f"a {type(split).__name__} with neither."
            )
        labels = split.records["label"]
    # An unreadable record has the label -1.
    return np.bincount(labels[labels >= 0], minlength=num_classes)


def _resolve_named_weights(
    weight_by_name: dict[str, float], class_names: Sequence[str]
) -> np.ndarray:
    """Returns the weight of each of `class_names`, which is 1 unless `weight_by_name` lists it."""
    weights = np.ones(len(class_names))
    indices = find_class_indices(list(weight_by_name), class_names)
    for name, index in zip(weight_by_name, indices, strict=True):
        if index < 0:
            raise HopejaxError(
                f"config.class_weights must name classes of the dataset, got {name!r}."
                f"{format_suggestion(name, class_names)}"
            )
        weights[index] = weight_by_name[name]
    return weights

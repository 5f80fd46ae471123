"""Computes a confidence interval of the error, and the precision and recall of each class."""

import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

CLASS_TABLE_HEADER = ("Class", "Recall", "Precision", "Images")
_Z_SCORE = NormalDist().inv_cdf(0.975)


class ClassMetrics(NamedTuple):
    """Holds the precision and recall of one class, as in `Evaluation.classes`.

    Attributes:
        name: The class name.
        image_count: Number of evaluated images of the class.
        precision: Percentage of its predictions that are correct. None if it is never predicted.
        recall: Percentage of its images that are classified correctly. None if it has no images.
    """

    name: str
    image_count: int
    precision: float | None
    recall: float | None


def compute_error_interval(error: float, image_count: int) -> tuple[float, float]:
    """Computes the 95% Wilson score interval of an `error` on `image_count` images, in percent."""
    fraction = error / 100
    weight = _Z_SCORE**2 / image_count
    center = fraction + weight / 2
    radius = math.sqrt(weight * fraction * (1 - fraction) + weight**2 / 4)
    # Rounding must not exclude an error of exactly 0 or 100 from its own interval.
    lower = float(np.clip(100 * (center - radius) / (1 + weight), 0, error))
    upper = float(np.clip(100 * (center + radius) / (1 + weight), error, 100))
    return lower, upper


def compute_class_metrics(
    confusion_counts: np.ndarray, class_names: Sequence[str]
) -> list[ClassMetrics]:
    """Computes the metrics of each class that has images or predictions, in the order of labels.

    Args:
        confusion_counts: Rows of (true class, predicted class, count).
        class_names: Class names, indexed by label.
    """
    labels, predictions, counts = confusion_counts.T
    image_counts = np.bincount(labels, counts, len(class_names))
    prediction_counts = np.bincount(predictions, counts, len(class_names))
    correct_counts = np.bincount(labels, counts * (labels == predictions), len(class_names))
    return [
        ClassMetrics(
            name=class_names[label],
            image_count=int(image_counts[label]),
            precision=_compute_percentage(correct_counts[label], prediction_counts[label]),
            recall=_compute_percentage(correct_counts[label], image_counts[label]),
        )
        for label in np.union1d(labels, predictions)
    ]


def format_class_rows(classes: Iterable[ClassMetrics]) -> list[tuple[str, str, str, str]]:
    """Formats `classes` as rows under `CLASS_TABLE_HEADER`, with the lowest recall first."""
    ordered = sorted(classes, key=lambda entry: math.inf if entry.recall is None else entry.recall)
    return [
        (name, _format_percentage(recall), _format_percentage(precision), f"{image_count:,}")
        for name, image_count, precision, recall in ordered
    ]


def _compute_percentage(count: float, total: float) -> float | None:
    return float(100 * count / total) if total else None


def _format_percentage(percentage: float | None) -> str:
    return "n/a" if percentage is None else f"{percentage:.1f}%"

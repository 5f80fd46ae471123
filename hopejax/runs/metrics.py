"""Provides accessors for the records of metrics.jsonl and dynamics.jsonl, and for confusions."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

# A record's key is one of these prefixes followed by a kernel's name.
COSINE_PREFIX = "cosine/"
MAX_COSINE_PREFIX = "max_cosine/"
_MAX_CONFUSIONS = 20


def get_last_epoch(history: list[dict[str, Any]]) -> int:
    """Returns the last evaluated epoch in `history`, or 0 if `history` is empty."""
    return history[-1]["epoch"] if history else 0


def get_kernel_metrics(record: Mapping[str, Any], prefix: str) -> dict[str, float]:
    """Returns the values in `record` whose keys start with `prefix`, by kernel name."""
    return {key.removeprefix(prefix): record[key] for key in record if key.startswith(prefix)}


def get_eval_split_name(config: Any) -> str:
    """Returns "validation" if `config.validation` is nonzero, and otherwise "test"."""
    return "validation" if config["validation"] else "test"


def should_report_top5(class_names: Sized) -> bool:
    """Returns whether top-5 error is meaningful: `class_names` has more than five entries."""
    return len(class_names) > 5


def list_top_confusions(confusion_counts: np.ndarray) -> list[list[int]]:
    """Returns the first 20 rows of `confusion_counts` whose true and predicted class differ.

    Each row is (true class, predicted class, count), and they are sorted by descending count.
    """
    is_wrong = confusion_counts[:, 0] != confusion_counts[:, 1]
    return confusion_counts[is_wrong][:_MAX_CONFUSIONS].tolist()

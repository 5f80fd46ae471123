"""Matches and sorts class names."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np


def find_class_indices(names: Sequence[str], class_names: Sequence[str]) -> np.ndarray:
    """Returns the index in `class_names` of each of `names`, or -1 where there is no match.

    Letter case and separators are ignored unless they distinguish two classes. For example, a
    directory cannot be named "T-shirt/top", so "t-shirt_top" matches that class.
    """
    name_counts = Counter(map(_normalize_class_name, names))
    class_counts = Counter(map(_normalize_class_name, class_names))
    exact_indices = {name: index for index, name in enumerate(class_names)}
    normalized_indices = {
        name: index
        for index, name in enumerate(map(_normalize_class_name, class_names))
        if class_counts[name] == name_counts[name] == 1
    }
    indices = [
        exact_indices.get(name, normalized_indices.get(_normalize_class_name(name), -1))
        for name in names
    ]
    return np.array(indices, np.int32)


def sort_class_names(names: Iterable[str]) -> list[str]:
    """Sorts the distinct `names`: numerically if all are integers, otherwise lexicographically."""
    class_names = sorted(set(names))
    if all(re.fullmatch(r"-?\d{1,18}", name) for name in class_names):
        class_names.sort(key=int)
    return class_names


def _normalize_class_name(name: str) -> str:
    return re.sub(r"[ _/:-]", " ", name.strip().casefold())

"""Selects held-out images, and detects duplicates between the training and test splits."""

import numpy as np

from hopejax.data.decoding.images import is_blank
from hopejax.data.image_keys import UNREADABLE
from hopejax.data.sources import Source
from hopejax.errors import HopejaxError

_SHUFFLE_SEED = 2017


def compute_holdout_mask(keys: np.ndarray, labels: np.ndarray, fraction: float) -> np.ndarray:
    """Selects the images to hold out: those whose hash in `keys` is below `fraction * 2**64`.

    Adding or removing images thus does not change the split of the others, with two exceptions:
    each class keeps at least one training image, and at least one image is held out if possible.

    Args:
        keys: uint64 (N,) hashes of the images.
        labels: Class indices (N,).
        fraction: Expected fraction of the images to hold out.

    Returns:
        A boolean mask (N,) of the held-out images.
    """
    max_key_by_class = np.zeros(labels.max(initial=0) + 1, np.uint64)
    np.maximum.at(max_key_by_class, labels, keys)
    is_eligible = ~np.isin(keys, max_key_by_class)
    is_held_out = is_eligible & (keys < np.uint64(fraction * 2**64))
    if is_eligible.any() and not is_held_out.any():
        return keys == keys[is_eligible].min()
    return is_held_out


def compute_positional_holdout_mask(labels: np.ndarray, fraction: float) -> np.ndarray:
    """Selects a stratified `fraction` of the images by index, using a fixed random seed.

    Args:
        labels: Class indices (N,).
        fraction: Fraction of each class to hold out.

    Returns:
        A boolean mask (N,) of the held-out images.

    Raises:
        HopejaxError: If no class has more than one image.
    """
    # RandomState's stream, unlike Generator's, is the same in every NumPy version.
    permutation = np.random.RandomState(_SHUFFLE_SEED).permutation(len(labels))
    sorted_indices = permutation[np.argsort(labels[permutation], kind="stable")]
    # The first image of each class stays in the training split.
    eligible_indices = sorted_indices[1:][np.diff(labels[sorted_indices]) == 0]
    holdout_count = min(max(1, round(fraction * len(labels))), len(eligible_indices))
    if not holdout_count:
        raise create_holdout_error()
    # The midpoints of holdout_count equal intervals.
    positions = (2 * np.arange(holdout_count) + 1) * len(eligible_indices) // (2 * holdout_count)
    is_held_out = np.zeros(len(labels), bool)
    is_held_out[eligible_indices[positions]] = True
    return is_held_out


def create_holdout_error() -> HopejaxError:
    """Returns the error for a dataset that is too small to hold out a test split."""
    return HopejaxError(
        "The dataset is too small to hold out test images: expected a class with at least 2 "
        "distinct images, but no class has more than one image, excluding duplicates."
    )


def compute_duplicate_mask(source: Source, keys: np.ndarray, other_keys: np.ndarray) -> np.ndarray:
    """Finds the images of `source` that also occur in another split.

    Single-color and unreadable images are not reported as duplicates, even if their hashes match.

    Args:
        source: The images.
        keys: uint64 (N,) hashes of the images in `source`.
        other_keys: uint64 hashes of the other split's images.

    Returns:
        A boolean mask (N,) of the duplicates.
    """
    common_keys, indices, _ = np.intersect1d(keys, other_keys, return_indices=True)
    is_duplicate = [
        key != UNREADABLE and not is_blank(source.read_record(index)[0])
        for key, index in zip(common_keys, indices.tolist(), strict=True)
    ]
    return np.isin(keys, common_keys[is_duplicate])

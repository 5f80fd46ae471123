"""Provides ImageNet's class names and validation labels, from the tensorflow-datasets package."""

import importlib.util
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hopejax.data.sources import RawDataset, format_examples
from hopejax.errors import HopejaxError

_VALIDATION_FILE_NAME = re.compile(r"ILSVRC2012_val_(\d{8})", re.IGNORECASE)
_WORDNET_ID = re.compile(r"n\d{8}")
_DISPLAY_NAMES_FILE = Path(__file__).parent / "wordnet" / "imagenet_names.txt"
# Some of Hugging Face's class names by label, which identify the official order.
_ENGLISH_NAME_PREFIXES = {0: "tench", 230: "shetland sheepdog", 970: "alp", 999: "toilet"}


def load_wordnet_ids() -> tuple[str, ...]:
    """Returns the WordNet IDs of ImageNet's 1,000 classes, indexed by the official label."""
    return tuple(_read_tfds_list("labels.txt"))


def get_display_names(class_names: Sequence[str]) -> tuple[str, ...]:
    """Replaces the WordNet IDs in `class_names` with English names, such as "tench" for n01440764.

    The names are returned unchanged unless all of them are WordNet IDs.
    """
    if not are_wordnet_ids(class_names):
        return tuple(class_names)
    english_names = _DISPLAY_NAMES_FILE.read_text("utf-8").splitlines()
    display_names = dict(zip(load_wordnet_ids(), english_names, strict=True))
    return tuple(display_names.get(name, name) for name in class_names)


def are_wordnet_ids(names: Sequence[str]) -> bool:
    """Returns whether all of `names` have the form of a WordNet ID, such as "n01440764"."""
    return all(_WORDNET_ID.fullmatch(name) for name in names)


def find_wordnet_id(file_name: str) -> str | None:
    """Returns the WordNet ID in a `file_name` such as "n01440764_10026.JPEG", or None."""
    match = _WORDNET_ID.search(file_name)
    return match[0] if match else None


def apply_official_labels(dataset: RawDataset) -> RawDataset:
    """Returns `dataset` relabeled with ImageNet's 1,000 WordNet IDs, in the official order.

    Args:
        dataset: ImageNet, or a subset of its classes.

    Raises:
        HopejaxError: If `dataset` has a class that is not in ImageNet.
    """
    wordnet_ids = load_wordnet_ids()
    has_index_names = dataset.class_names == tuple(map(str, range(len(wordnet_ids))))
    if has_index_names or are_official_english_names(dataset.class_names):
        return replace(dataset, class_names=wordnet_ids)
    unknown = sorted(set(dataset.class_names) - set(wordnet_ids))
    if unknown:
        raise HopejaxError(
            "the classes of imagenet2012 must be ImageNet's WordNet IDs, got"
            f" {format_examples(unknown)}. To train on other classes, set dataset to their path"
        )
    official_labels = np.array([wordnet_ids.index(name) for name in dataset.class_names], np.int32)

    def remap_labels(source: Any) -> Any:
        return source and replace(source, labels=official_labels[source.labels])

    is_subset = len(official_labels) < len(wordnet_ids)
    notes = dataset.notes
    if is_subset:
        notes += (f"Only {len(official_labels)} of ImageNet's 1,000 classes have training images.",)
    return RawDataset(
        train=remap_labels(dataset.train),
        test=remap_labels(dataset.test),
        class_names=wordnet_ids,
        notes=notes,
        is_partial_imagenet=is_subset,
    )


def label_validation_images(
    file_names: Sequence[str], class_names: Sequence[str], origin: Path
) -> tuple[np.ndarray, np.ndarray]:
    """Labels ImageNet's validation images by their `file_names`.

    Args:
        file_names: Names that contain a WordNet ID, or the original names with the image's number.
        class_names: The WordNet IDs of the training classes.
        origin: The directory or archive of the images, for error messages.

    Returns:
        The indices and the labels of the images that belong to `class_names`. They are sorted by
        label, as they would be in class directories.

    Raises:
        HopejaxError: If an image cannot be labeled, or if the images appear to be renumbered.
    """
    wordnet_ids_by_number = dict(enumerate(_read_tfds_list("validation_labels.txt"), start=1))
    class_indices = {name: label for label, name in enumerate(class_names)}
    labels = np.empty(len(file_names), np.int32)
    for index, file_name in enumerate(file_names):
        wordnet_id = find_wordnet_id(file_name)
        if wordnet_id is None:
            match = _VALIDATION_FILE_NAME.search(file_name)
            wordnet_id = wordnet_ids_by_number.get(int(match[1])) if match else None
        if wordnet_id is None:
            raise HopejaxError(
                f"cannot label {file_name!r} in {origin}: expected an original file name, such as"
                " ILSVRC2012_val_00000001.JPEG. Restore the names, or use class directories"
            )
        labels[index] = class_indices.get(wordnet_id, -1)
    # A subset of the classes is often combined with the complete validation set. An incomplete set
    # with other classes has most likely been renumbered, which makes all its labels wrong.
    unmatched_count = (labels < 0).sum()
    is_complete = len(file_names) == len(wordnet_ids_by_number)
    if unmatched_count == len(labels) or (unmatched_count and not is_complete):
        raise HopejaxError(
            "every validation image must belong to a training class, but the file names of "
            f"{unmatched_count} of the {len(file_names)} images in {origin} map to classes with no "
            "training images. Move the images into class directories"
        )
    indices = np.argsort(labels, kind="stable")[unmatched_count:]
    return indices, labels[indices]


def are_official_english_names(class_names: Sequence[str]) -> bool:
    """Returns whether `class_names` are ImageNet's 1,000 English names, in the official order."""
    return len(class_names) == 1000 and all(
        class_names[label].lower().startswith(prefix)
        for label, prefix in _ENGLISH_NAME_PREFIXES.items()
    )


def _read_tfds_list(file_name: str) -> list[str]:
    spec = importlib.util.find_spec("tensorflow_datasets")  # Avoids the slow import.
    if spec is None or spec.origin is None:
        raise HopejaxError(
            "ImageNet's labels require the package tensorflow-datasets, which is not installed."
            " Run pip install tensorflow-datasets"
        )
    return (Path(spec.origin).parent / "datasets" / "imagenet2012" / file_name).read_text().split()

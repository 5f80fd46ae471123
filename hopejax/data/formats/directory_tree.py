"""Finds the root directory and the train, validation and test directories of an image dataset."""

import functools
import itertools
import re
from collections.abc import Collection
from pathlib import Path

from hopejax.data.formats.image_files import has_images, list_directory, list_subdirectories
from hopejax.data.sources import format_examples
from hopejax.errors import HopejaxError

TRAIN = "train"
TEST = "test"
VALIDATION = "validation"

_SPLIT_SYNONYMS = {
    TRAIN: "train|training",
    TEST: "test|tests|testing",
    VALIDATION: "val|valid|validation|eval|evaluation|dev",
}
_SPLIT_TEMPLATE = r"(.*[ _.-])?({})[ _.-]?(set|split|data|dataset|images?|imgs?|dir|v?\d+)?"
_SPLIT_PATTERNS = {
    split: re.compile(_SPLIT_TEMPLATE.format(synonyms), re.IGNORECASE)
    for split, synonyms in _SPLIT_SYNONYMS.items()
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_SPLIT_NOUNS = {"set", "split", "data", "image", "images"}


@functools.lru_cache(maxsize=1024)  # Called for each row of a table.
def parse_split_name(name: str) -> str | None:
    """Parses a directory or split `name`, such as "seg_test", to `TRAIN`, `VALIDATION` or `TEST`.

    Returns None if `name` is not a split name.
    """
    for split, pattern in _SPLIT_PATTERNS.items():
        if pattern.fullmatch(name):
            return split
    return None


def find_split_in_name(name: str) -> str | None:
    """Returns the split that a word of `name` denotes, such as `VALIDATION` for "pets_valLabels".

    The result is None if the words denote no split, or several.
    """
    splits = {parse_split_name(word) for word in _WORD.findall(name)} - {None}
    return splits.pop() if len(splits) == 1 else None


def parse_split_words(name: str, optional_words: Collection[str]) -> str | None:
    """Parses a `name` such as "is_test" or "train_set" to `TRAIN`, `VALIDATION` or `TEST`.

    The words in `optional_words` and `_SPLIT_NOUNS` are ignored. The result is None unless exactly
    one word remains, and that word is a split name.
    """
    words = {word.lower() for word in _WORD.findall(name)}.difference(_SPLIT_NOUNS, optional_words)
    return parse_split_name(words.pop()) if len(words) == 1 else None


def find_train_directory(root: Path) -> Path | None:
    """Returns the subdirectory of `root` that is the training split, or None.

    A subdirectory named "train" can also be a class, as with "bus" and "car". If `root` has images
    in a subdirectory that is not a split, "train" must contain class directories to be selected.

    Raises:
        HopejaxError: If several subdirectories are training splits.
    """
    names = list_subdirectories(root)
    matches = [name for name in names if parse_split_name(name) == TRAIN]
    if matches and any(not parse_split_name(name) and has_images(root / name) for name in names):
        matches = [name for name in matches if _has_class_directories(root / name)]
    if len(matches) > 1:
        raise HopejaxError(
            f"{root} must have one training split, got {len(matches)} directories: "
            f"{format_examples(matches)}. Remove all but one"
        )
    return root / matches[0] if matches else None


def find_content_root(directory: Path) -> Path:
    """Returns the directory at or below `directory` in which the splits or classes are located.

    It descends while all images are under a single subdirectory, and that subdirectory has more
    subdirectories than images. Extracting an archive typically adds such a level of nesting.
    """
    subdirectories, images = list_directory(directory)
    if images:
        return directory
    if len(subdirectories) > 1:
        candidates = (name for name in subdirectories if _is_class_candidate(directory / name))
        subdirectories = list(itertools.islice(candidates, 2))
    if len(subdirectories) == 1:
        child = directory / subdirectories[0]
        child_subdirectories, child_images = list_directory(child)
        if len(child_subdirectories) > len(child_images):
            return find_content_root(child)
    return directory


def _is_class_candidate(directory: Path) -> bool:
    # An empty directory is most likely a class whose images were deleted.
    return has_images(directory) or not any(directory.iterdir())


def _has_class_directories(directory: Path) -> bool:
    subdirectories, images = list_directory(find_content_root(directory))
    return len(subdirectories) > max(1, len(images))

"""Detects directory trees whose top-level directories may not be the classes."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import PurePath

from hopejax.data.formats.directory_tree import TRAIN, parse_split_name
from hopejax.data.formats.label_options import SUBFOLDERS
from hopejax.data.sources import format_examples

_FILE_TYPE_NAME = re.compile(
    r"(all|jpe?g|png|raw)?[ _-]?(images?|imgs?)[ _-]?\d*|jpe?gs?|pngs?|annotations?|trimaps?"
    r"|segmentations?|(ground[ _-]?truths?|gt)|thumbnails?|data(set)?|figures|docs|assets"
    r"|unlabell?ed",
    re.IGNORECASE,
)
_PART_NAME = re.compile(r"(.*[ _-])?(part|batch|shard|fold|chunk)[ _-]?\d+", re.IGNORECASE)
_TEST_DIRECTORY_NAME = re.compile(
    r"(test|testing|val|validation)[ _-]?(set|data|images|\d+)?", re.IGNORECASE
)


def is_container_name(name: str) -> bool:
    """Returns whether the directory `name` denotes a file type or a shard instead of a class.

    Examples are "images", "annotations" and "part_1".
    """
    return bool(_FILE_TYPE_NAME.fullmatch(name) or _PART_NAME.fullmatch(name))


def find_ambiguity_reason(image_prefixes: Mapping[str, Collection[str]]) -> str | None:
    """Returns the reason why the directories in `image_prefixes` may not be classes, or None.

    Args:
        image_prefixes: For each candidate class directory, the relative paths of its
            subdirectories that contain images. "" is the directory itself.

    Returns:
        An error message with the reason and its fix, or None if the tree is unambiguous.
    """
    nested_names = {
        name: {part for prefix in prefixes for part in PurePath(prefix).parts}
        for name, prefixes in image_prefixes.items()
    }
    return (
        _describe_nested_copy_error(nested_names)
        or _describe_common_subdirectory_error(image_prefixes, nested_names)
        or _describe_container_name_error(image_prefixes.keys())
        or _describe_split_name_error(image_prefixes.keys())
    )


def _describe_nested_copy_error(nested_names: Mapping[str, set[str]]) -> str | None:
    for name, descendants in nested_names.items():
        repeated_classes = sorted(descendants.intersection(nested_names) - {name})
        if len(repeated_classes) >= max(2, (len(nested_names) - 1) / 2):
            return (
                f"the directory {name!r} contains a copy of the class directories"
                f" ({format_examples(repeated_classes)}). If it is a copy or a split, move it out"
                " of the dataset, or set dataset to its path"
            )
    return None


def _describe_common_subdirectory_error(
    image_prefixes: Mapping[str, Collection[str]], nested_names: Mapping[str, set[str]]
) -> str | None:
    counts = Counter(name for descendants in nested_names.values() for name in descendants)
    min_count = max(2, len(image_prefixes) // 2 + 1)
    common_names = {name for name, count in counts.items() if count >= min_count}
    for prefixes in image_prefixes.values():
        if len(common_names & _find_first_branching_level(prefixes)) > 1:
            return (
                "the top-level directories have the same subdirectories"
                f" ({format_examples(sorted(common_names))}). If those are the classes, set"
                f" dataset to one of the directories, or merge them with labels={SUBFOLDERS}"
            )
    return None


def _describe_container_name_error(names: Collection[str]) -> str | None:
    containers = [name for name in names if is_container_name(name)]
    mask_names = [name for name in names if "mask" in name.lower()]
    # "masks" is a class if another name contains "mask", such as "no_masks".
    if len(mask_names) == 1 and mask_names[0].lower() == "masks":
        containers += mask_names
    if not containers:
        return None
    return (
        f"the directory name {containers[0]!r} is not a class name. Move the images into one"
        " directory per class, or add a table of file names and labels"
    )


def _describe_split_name_error(names: Collection[str]) -> str | None:
    split_names = [name for name in names if parse_split_name(name)]
    train_count = sum(parse_split_name(name) == TRAIN for name in split_names)
    if train_count > 1:  # They may be classes, such as "steam train" and "freight train".
        return None
    has_test = any(map(_TEST_DIRECTORY_NAME.fullmatch, names))
    other_count = len(names) - len(split_names)
    has_train_and_other_split = train_count == 1 and len(split_names) > 1 and other_count <= 2
    if not (has_test or has_train_and_other_split):
        return None
    return (
        f"the directories {format_examples(split_names)} have split names. Move each split's"
        " images into class directories, or add a table of file names and labels"
    )


def _find_first_branching_level(prefixes: Collection[str]) -> set[str]:
    """Returns the directory names at the first depth at which the paths in `prefixes` differ.

    For example, ["x/cat/", "x/dog/"] gives {"cat", "dog"}. The set is empty if no names differ.
    """
    paths = [PurePath(prefix).parts for prefix in prefixes if prefix]
    for names in zip(*paths, strict=False):
        if len(set(names)) > 1:
            return set(names)
    return set()

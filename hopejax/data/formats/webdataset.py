"""Opens WebDataset shards, such as pets-train-0000.tar, without extracting their images."""

import itertools
import json
import re
import tarfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hopejax.data.cache import Arrays
from hopejax.data.classes import sort_class_names
from hopejax.data.formats import imagenet, missing_labels
from hopejax.data.formats.directory_tree import TEST, TRAIN, VALIDATION, find_split_in_name
from hopejax.data.formats.image_files import (
    has_image_suffix,
    is_hidden_or_system,
    list_subdirectories,
)
from hopejax.data.formats.label_options import LabelOptions
from hopejax.data.formats.label_tables.parsing import decode_text, is_compound_label, normalize_cell
from hopejax.data.formats.tar_archives import TarSource
from hopejax.data.formats.webdataset_index import is_label_extension, load_index, split_member_name
from hopejax.data.sources import PackedNames, RawDataset, format_examples
from hopejax.errors import HopejaxError

# Compressed shards are included, so that an error can report them as unsupported.
_SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_NUMBERED_SHARD = re.compile(r"(?P<prefix>.*?)(?P<number>\d+)(?:-of-(?P<count>\d+))?\.tar")
_IMAGENET_SHARD = re.compile(r"(imagenet|ilsvrc)[_-]?(1k|2012)[_-](train|val).*", re.IGNORECASE)
_INFO_FILES = ("_info.json", "info.json")
_CLASS_NAME_FILES = ("classnames.txt", "classes.txt")
_MAX_PROBED_MEMBERS = 32
_MAX_VERIFIED_SAMPLES = 1000


class Shards(NamedTuple):
    """The tar files of a dataset.

    Attributes:
        directory: The dataset's directory.
        paths: The shards of each split. Shards without a split name are under the key "".
    """

    directory: Path
    paths: dict[str, list[Path]]


class _SplitInfo(NamedTuple):
    """Holds one split's entry in timm's _info.json.

    Attributes:
        sample_counts: The expected number of samples in each shard, by path.
        label_field: Name of the field with the labels, from the entry's `alt_label`, or "".
    """

    sample_counts: dict[Path, int]
    label_field: str


def find_shards(directory: Path, nested: bool = True) -> Shards | None:
    """Finds the shards in `directory` and, if `nested`, in its subdirectories.

    A shard's split is parsed from its file name or its subdirectory's name. Shards without a split
    name form the training split, unless other shards have a training split name.

    Returns:
        The shards, or None if no tar file contains labeled samples.
    """
    subdirectories = list_subdirectories(directory) if nested else []
    paths: dict[str, list[Path]] = defaultdict(list)
    for subdirectory in ("", *subdirectories):
        for path in sorted((directory / subdirectory).glob("*.t*")):
            if path.name.endswith(_SHARD_SUFFIXES) and not is_hidden_or_system(path.name):
                split = find_split_in_name(path.name) or find_split_in_name(subdirectory)
                paths[split or ""].append(path)
    if not any(map(_has_labeled_samples, itertools.chain(*paths.values()))):
        return None
    if TRAIN not in paths and "" in paths:
        paths[TRAIN] = paths.pop("")
    return Shards(directory, dict(paths))


def open_shards(shards: Shards, options: LabelOptions) -> RawDataset:
    """Opens WebDataset shards. The first call indexes them.

    Args:
        shards: A result of `find_shards`.
        options: The label options. `options.source` is the file extension or the JSON field that
            contains the labels, or "" to detect it.

    Returns:
        The labeled samples of the training split and of one evaluation split. The validation
        split takes precedence over the test split.

    Raises:
        HopejaxError: If a shard is missing or corrupt, or if the labels are invalid.
    """
    directory, paths = shards
    if TRAIN not in paths:
        raise HopejaxError(
            f"{directory} must have train shards, got only {format_examples(list(paths))}"
        )
    train_index = _load_split_index(directory, paths[TRAIN], options.source)
    classes = _find_classes(train_index, directory, options)
    train = _create_source(paths[TRAIN], train_index, classes)
    unlabeled_count = len(train_index["labels"]) - len(train)

    is_imagenet = not options.source and bool(_IMAGENET_SHARD.fullmatch(paths[TRAIN][0].name))
    test = None
    notes = []
    for split in (VALIDATION, TEST):
        if split not in paths:
            continue
        index = _load_split_index(directory, paths[split], options.source)
        other_values = set(index["label_values"].tolist()).difference(classes, [""])
        unknown = sorted(itertools.filterfalse(missing_labels.is_missing_marker, other_values))
        if unknown and not is_imagenet:  # For ImageNet, only the training classes are tested.
            raise HopejaxError(
                f"the {split} shards in {directory} have classes with no training images: "
                f"{format_examples(unknown)}. Their classes must be a subset of the training "
                f"classes, {format_examples(classes)}"
            )
        source = _create_source(paths[split], index, classes)
        if len(source) and not _is_unlabeled_split(index):
            test = source
            unlabeled_count += len(index["labels"]) - len(test)
            if split != TEST:
                notes.append(f"Testing on the {split} split.")
            break
    if unlabeled_count:
        notes.append(f"Ignoring {unlabeled_count:,} samples whose label is not a training class.")
    if "" in paths:
        notes.append(f"Ignoring shards without a split name: {format_examples(paths[''])}.")

    if is_imagenet:
        classes = _resolve_class_indices(classes, imagenet.load_wordnet_ids(), "ImageNet")
        _verify_imagenet_labels(train, classes)
    elif not options.source:
        classes = _apply_class_name_file(directory, classes)
    return RawDataset(train, test, tuple(classes), tuple(notes))


def _find_classes(train_index: Arrays, directory: Path, options: LabelOptions) -> list[str]:
    """Returns the sorted class names in `train_index`, the training split's `load_index` result.

    Missing-label markers are excluded unless `options.keep_markers` is set. `directory` is the
    dataset's directory, for error messages.
    """
    values = set(train_index["label_values"].tolist()) - {""}
    markers = set() if options.keep_markers else missing_labels.find_missing_markers(values)
    classes = sort_class_names(values - markers)
    missing_labels.validate_missing_markers(markers, classes, directory)
    if len(classes) < 2:
        raise HopejaxError(
            f"the train shards in {directory} must have at least two classes, got"
            f" {format_examples(classes) or 'none'} with labels={options.source!r}. Set labels to"
            " the member extension or the JSON field that contains the labels"
        )
    for label in classes:
        if is_compound_label(label):
            raise HopejaxError(
                f"each label in {directory} must be one class, got {label!r}, which is a list, a "
                "dict or several lines"
            )
    return classes


def _has_labeled_samples(path: Path) -> bool:
    """Returns whether the tar file `path` has an image and a label file with the same base name.

    Only the first `_MAX_PROBED_MEMBERS` members are checked.
    """
    try:
        with tarfile.open(path) as archive:
            names = [member.name for member in itertools.islice(archive, _MAX_PROBED_MEMBERS)]
    except (tarfile.TarError, OSError, EOFError):
        return False
    image_keys = {split_member_name(name)[0] for name in names if has_image_suffix(name)}
    return any(
        key in image_keys and (extension in ("json", "txt") or is_label_extension(extension))
        for key, extension in map(split_member_name, names)
    )


def _load_split_index(directory: Path, paths: list[Path], label_field: str) -> Arrays:
    """Loads the index of one split, and validates it against the dataset's info file.

    Args:
        directory: The dataset's directory, which may contain one of `_INFO_FILES`.
        paths: The split's shards.
        label_field: The member extension or JSON field with the labels, or "" to detect it.
    """
    info = _read_split_info(directory, paths)
    missing = [path.name for path in info.sample_counts if not path.is_file()]
    if missing:
        raise HopejaxError(
            f"{directory} is missing the shards {format_examples(missing)}, which its info file"
            " lists. Complete the download, or remove the info file to use a subset of the shards"
        )
    _validate_shard_numbering(paths)
    index = load_index(paths, label_field or info.label_field)
    for path, count in zip(paths, index["counts"].tolist(), strict=True):
        if count != info.sample_counts.get(path, count):
            raise HopejaxError(
                f"{path} has {count:,} images, but its info file lists"
                f" {info.sample_counts[path]:,}. Download it again"
            )
    return index


def _read_split_info(directory: Path, paths: list[Path]) -> _SplitInfo:
    for info_path in filter(Path.is_file, (directory / name for name in _INFO_FILES)):
        try:
            for split in json.loads(info_path.read_bytes()).get("splits", {}).values():
                listed_paths = [directory / name for name in split["filenames"]]
                if paths[0] in listed_paths:
                    counts = dict(zip(listed_paths, split["shard_lengths"], strict=True))
                    return _SplitInfo(counts, split.get("alt_label") or "")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise HopejaxError(
                f"{info_path} must list filenames and shard_lengths for each split, but parsing it "
                f"raised {type(error).__name__}: {error}"
            ) from error
    return _SplitInfo({}, "")


def _validate_shard_numbering(paths: list[Path]) -> None:
    """Raises `HopejaxError` if the shards `paths` are from several datasets, or one is missing."""
    matches = list(filter(None, (_NUMBERED_SHARD.fullmatch(str(path)) for path in paths)))
    if len(matches) < len(paths):
        return
    prefixes = sorted({match["prefix"] for match in matches})
    if len(prefixes) > 1:
        raise HopejaxError(
            f"the shards of a split must have one name prefix, got {format_examples(prefixes)}."
            " Move each dataset to a separate directory"
        )
    numbers = sorted(int(match["number"]) for match in matches)
    expected_count = int(matches[0]["count"] or len(numbers))
    first = min(numbers[0], 1)  # Numbering starts at 0 or 1.
    if len(numbers) != expected_count or numbers != list(range(first, first + expected_count)):
        missing = min(set(range(first, first + len(numbers) + 1)).difference(numbers))
        raise HopejaxError(
            f"shard {missing} of {prefixes[0]}*.tar is missing: expected {expected_count} "
            f"consecutively numbered shards, got {len(numbers)} with numbers from {numbers[0]} to "
            f"{numbers[-1]}. Complete the download, or number the shards consecutively"
        )


def _create_source(paths: list[Path], index: Arrays, classes: list[str]) -> TarSource:
    """Creates a source of the samples in `index` whose label is in `classes`.

    `index` is the result of `load_index` for the shard files `paths`.
    """
    class_indices = {name: label for label, name in enumerate(classes)}
    lookup = [class_indices.get(value, -1) for value in index["label_values"].tolist()]
    labels = np.array(lookup, np.int32)[index["labels"]]
    path_indices = np.repeat(np.arange(len(paths), dtype=np.int32), index["counts"])
    mask = labels >= 0
    names = PackedNames(index["names"])
    if not mask.all():
        names = PackedNames.from_strings(
            names[position] for position in np.flatnonzero(mask).tolist()
        )
    return TarSource(paths, path_indices[mask], names, index["spans"][mask], labels[mask])


def _is_unlabeled_split(index: Arrays) -> bool:
    """Returns whether all labels in the shard index `index` are -1, meaning unlabeled."""
    return index["label_values"].tolist() == ["-1"]


def _apply_class_name_file(directory: Path, classes: list[str]) -> list[str]:
    """Replaces the numeric labels in `classes` with names from a text file in `directory`.

    The file is classnames.txt or classes.txt. `classes` is returned unchanged if neither exists, or
    if a label is not numeric.
    """
    path = next(filter(Path.is_file, (directory / name for name in _CLASS_NAME_FILES)), None)
    if path is None or not all(map(str.isdecimal, classes)):
        return classes
    try:
        lines = decode_text(path.read_bytes()).strip().splitlines()
    except ValueError as error:
        raise HopejaxError(f"cannot decode the class names in {path}: {error}") from error
    names = [normalize_cell(line) for line in lines if line.strip()]
    return _resolve_class_indices(classes, names, path)


def _resolve_class_indices(classes: list[str], names: Sequence[str], origin: object) -> list[str]:
    """Converts `classes`, which are decimal indices into `names`, to class names.

    If `classes` are not indices but are all in `names`, they are returned unchanged.

    Raises:
        HopejaxError: If `classes` are neither. The message cites `origin` as the source of `names`.
    """
    invalid = [label for label in classes if not (label.isdecimal() and int(label) < len(names))]
    if invalid and not set(classes).issubset(names):
        raise HopejaxError(
            f"the shard labels must be class indices in [0, {len(names)}) to match the class list"
            f" of {origin}, got {format_examples(invalid)}"
        )
    return classes if invalid else [names[int(label)] for label in classes]


def _verify_imagenet_labels(source: TarSource, classes: list[str]) -> None:
    """Compares the labels of `source` with the WordNet IDs in a sample of its member names.

    `classes` maps each label to a WordNet ID. The check is needed because some tools number
    ImageNet's classes in a nonstandard order.

    Raises:
        HopejaxError: If a label differs from the WordNet ID in its member name.
    """
    for index in range(0, len(source), len(source) // _MAX_VERIFIED_SAMPLES + 1):
        wordnet_id = imagenet.find_wordnet_id(source.names[index])
        class_name = classes[source.labels[index]]
        if wordnet_id and wordnet_id != class_name:
            raise HopejaxError(
                f"{source.describe_record(index)} has the label of class {class_name}, but its"
                f" file name has the WordNet ID {wordnet_id}. ImageNet labels must be indices into"
                " the sorted WordNet IDs"
            )

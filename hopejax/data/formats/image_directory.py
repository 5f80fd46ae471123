"""Opens a directory of image files, labeled by class directories or by label tables."""

import dataclasses
import itertools
import os
from pathlib import Path

from hopejax.data.classes import find_class_indices
from hopejax.data.formats import imagenet
from hopejax.data.formats.ambiguity import find_ambiguity_reason, is_container_name
from hopejax.data.formats.class_directories import (
    DirectoryScan,
    decode_class_name,
    scan_class_directories,
)
from hopejax.data.formats.directory_tree import (
    TEST,
    TRAIN,
    VALIDATION,
    find_content_root,
    find_split_in_name,
    find_train_directory,
    parse_split_name,
)
from hopejax.data.formats.image_files import list_subdirectories, walk_images
from hopejax.data.formats.label_options import (
    FOLDERS,
    SUBFOLDERS,
    TABLE,
    LabelOptions,
    parse_label_options,
)
from hopejax.data.formats.label_tables.columns import MissingLabelColumnError, is_label_heading
from hopejax.data.formats.label_tables.image_index import get_relative_prefix
from hopejax.data.formats.label_tables.reader import LabelTableReader
from hopejax.data.formats.label_tables.split_lists import apply_split_lists
from hopejax.data.sources import FileSource, PackedNames, RawDataset, format_examples
from hopejax.errors import HopejaxError


def open_image_directory(directory: Path, labels: str = "") -> RawDataset:
    """Opens the labeled images under `directory`.

    Args:
        directory: The dataset's directory.
        labels: Where to read the labels from, such as "folders" or a column name. "" detects it.
            See `parse_label_options`.

    Returns:
        The training split, and the test split if one has labels.

    Raises:
        HopejaxError: If there are fewer than two classes, or the labels are invalid or ambiguous.
    """
    options = parse_label_options(labels)
    root = find_content_root(directory)
    train_directory = find_train_directory(root)
    scan = scan_class_directories(train_directory or root, options)
    reader = _read_label_tables(directory, options, scan, train_directory)

    if _should_use_table_labels(reader, scan, train_directory):
        train, class_names = reader.create_source(TRAIN)
        if len(class_names) < 2:
            raise HopejaxError(
                f"the label tables in {directory} must have at least two classes, got"
                f" {format_examples(class_names)}"
            )
        notes = list(reader.notes)
        unlabeled_images = reader.find_unlabeled_images()
        if unlabeled_images:
            notes.append(f"Ignoring images without a label: {format_examples(unlabeled_images)}.")
    else:
        _validate_directory_classes(scan, reader)
        if train_directory and not options.source:
            _reject_duplicate_class_directories(root, train_directory, scan.class_names)
        train = scan.source
        class_names = scan.class_names
        notes = scan.notes + reader.unused_table_notes
        # A table can still label the test split, if the training split has a separate directory.
        if train_directory:
            reader.labels.pop(TRAIN, None)
        else:
            reader.labels.clear()

    test = open_test_split(root, train_directory, tuple(class_names), notes, reader)
    dataset = RawDataset(train, test, tuple(class_names), tuple(dict.fromkeys(notes)))
    if test is None and not options.ignore_splits:
        return apply_split_lists(dataset, reader)
    return dataset


def open_test_split(
    root: Path,
    train_path: Path | None,
    class_names: tuple[str, ...],
    notes: list[str],
    reader: LabelTableReader | None = None,
) -> FileSource | None:
    """Opens the test split if it has labels, and otherwise the validation split.

    Args:
        root: The directory that contains the splits.
        train_path: The training split's directory or archive. None if that is `root` itself.
        class_names: The training split's class names.
        notes: Output list for messages about the splits that are used and ignored.
        reader: The dataset's label tables, if it has any.

    Returns:
        The images, with labels that index `class_names`, or None if neither split has labels.

    Raises:
        HopejaxError: If the split has a class outside `class_names`, or is the training split.
    """
    reader = reader or LabelTableReader(root, LabelOptions())
    siblings = []
    if train_path:
        siblings = [name for name in list_subdirectories(root) if root / name != train_path]
    for split in (TEST, VALIDATION):
        has_table_labels = bool(reader.labels[split])
        candidates = [name for name in siblings if parse_split_name(name) == split]
        if has_table_labels and reader.labels[TRAIN]:
            candidates = []
        for name in candidates:
            may_be_imagenet = split == VALIDATION and not has_table_labels
            test = _open_split_directory(
                root / name, class_names, notes, reader.options, may_be_imagenet
            )
            if not test:
                continue
            if train_path and (root / name).samefile(train_path):
                raise HopejaxError(
                    f"the test split must differ from the training split, but {root / name} "
                    f"resolves to the training directory {train_path}. Remove it to hold out a "
                    "fraction of the training images"
                )
            unused = [sibling for sibling in siblings if sibling != name]
            if unused:
                notes.append(
                    f"Testing on {test.root}, and ignoring {format_examples(unused)} in {root}."
                )
            return test
        if has_table_labels:
            notes += [*reader.notes, f"Testing on the {split} images that the table lists."]
            source, source_classes = reader.create_source(split)
            return _remap_labels(source, source_classes, class_names)
    if siblings:
        notes.append(f"Ignoring the directories {format_examples(siblings)} in {root}.")
    return None


def _read_label_tables(
    directory: Path, options: LabelOptions, scan: DirectoryScan, train_directory: Path | None
) -> LabelTableReader:
    """Reads the label tables in `directory`.

    Args:
        directory: The dataset's directory.
        options: The `LabelOptions` parsed from the `labels` argument of `open_dataset`.
        scan: The training split's class directories.
        train_directory: The training split's directory, or None if it has no separate one.

    Returns:
        The reader, which has no labels if `options.source` is `FOLDERS` or `SUBFOLDERS`.
    """
    has_top_level_classes = (
        not train_directory
        and len(scan.class_names) > 2
        and not find_ambiguity_reason(scan.image_prefixes)
    )
    reader = LabelTableReader(directory, options, scan.class_names if has_top_level_classes else ())
    if options.source not in (FOLDERS, SUBFOLDERS):
        # ImageNet's annotation lists duplicate its class directories, and are slow to parse.
        has_classes = bool(train_directory and scan.class_names)
        is_imagenet = has_classes and imagenet.are_wordnet_ids(scan.class_names)
        reader.read_tables(scan.class_names, skip_lists=is_imagenet and not options.source)
    return reader


def _should_use_table_labels(
    reader: LabelTableReader, scan: DirectoryScan, train_directory: Path | None
) -> bool:
    """Decides whether the training labels come from the tables or from the directories.

    If the labels of low-precedence tables (`LabelTable.is_annotation_list`) map one-to-one to the
    directories, their classes in `reader` are renamed to the directory names.

    Args:
        reader: The dataset's label tables.
        scan: The training split's class directories.
        train_directory: The training split's directory, if it has a separate one.

    Returns:
        True for the tables, and False for the directories.

    Raises:
        HopejaxError: If the tables and the directories disagree, and neither takes precedence.
    """
    table_labels = reader.labels[TRAIN]
    if not table_labels or reader.options.source:
        return bool(table_labels)
    if (
        len(scan.class_names) < 2
        or scan.unlabeled_directories
        or find_ambiguity_reason(scan.image_prefixes)
    ):
        return True

    prefix = get_relative_prefix(reader.root, scan.source.root)
    scanned_labels = {
        image: name for image, name in table_labels.items() if image.startswith(prefix)
    }
    if not scanned_labels:
        return False
    tables = [table for table in reader.tables if TRAIN in table.labels]
    covers_most_images = sum(map(len, reader.labels.values())) >= len(scan.source) / 2
    directory_class_pairs = {
        (image[len(prefix) :].partition(os.sep)[0], name) for image, name in scanned_labels.items()
    }
    if _is_one_to_one(directory_class_pairs):
        if all(table.is_annotation_list for table in tables):
            reader.rename_classes(
                {name: decode_class_name(directory) for directory, name in directory_class_pairs}
            )
            if train_directory:
                return False
        # The labels agree, so the tables matter only if they define a test split.
        has_test_split = bool(reader.labels[TEST] or reader.labels[VALIDATION])
        is_complete = not train_directory or len(scanned_labels) == len(scan.source)
        return covers_most_images and has_test_split and is_complete

    explicit_tables = [
        table for table in tables if is_label_heading(table.heading) or not table.heading
    ]
    if not covers_most_images and not any(table.has_file_names for table in explicit_tables):
        return False
    reader.validate_labels()
    has_train_table = any(find_split_in_name(table.path.stem) == TRAIN for table in explicit_tables)
    if covers_most_images and has_train_table:
        reader.notes.append(
            f"The directories {format_examples(scan.class_names)} are not used as classes."
        )
        return True
    first_pair, second_pair = _find_conflicting_pairs(directory_class_pairs)
    raise HopejaxError(
        f"the class directories in {scan.source.root} and a label table disagree: expected a"
        f" one-to-one mapping of directories to labels, got {first_pair} and {second_pair}."
        f" {reader.notes[0]} Set labels={FOLDERS} or labels={tables[0].heading or TABLE}"
    )


def _find_conflicting_pairs(pairs: set[tuple[str, str]]) -> tuple[tuple[str, str], tuple[str, str]]:
    """Returns two of `pairs` that share a key or a value. `pairs` must not be one-to-one."""
    by_key = sorted(pairs)
    by_value = sorted(by_key, key=lambda pair: pair[1])
    neighbors = itertools.chain(itertools.pairwise(by_key), itertools.pairwise(by_value))
    return next(
        (first, second)
        for first, second in neighbors
        if first[0] == second[0] or first[1] == second[1]
    )


def _is_one_to_one(pairs: set[tuple[str, str]]) -> bool:
    keys = {key for key, _ in pairs}
    values = {value for _, value in pairs}
    return len(pairs) == len(keys) == len(values)


def _validate_directory_classes(scan: DirectoryScan, reader: LabelTableReader) -> None:
    """Checks that the directories in `scan` can be used as the classes.

    `reader` provides the label options, and the errors of the label tables that could not be used.

    Raises:
        HopejaxError: If there are fewer than two classes, the layout is ambiguous, two directories
            have the same class name, or `reader.options` requests a table. If a label table could
            not be read, that table's error is raised instead, as the more likely cause.
    """
    root = scan.source.root
    class_names = scan.class_names
    label_source = reader.options.source
    has_too_few_classes = len(class_names) < 2
    requires_table = label_source not in ("", FOLDERS, SUBFOLDERS)
    ambiguity_reason = None
    if not label_source and not has_too_few_classes:
        ambiguity_reason = find_ambiguity_reason(scan.image_prefixes)

    if ambiguity_reason or has_too_few_classes or requires_table:
        # An unusable table is the more likely cause, especially one with candidate label columns.
        reader.validate_labels()
        if reader.ambiguities:
            cause = min(
                reader.ambiguities, key=lambda error: isinstance(error, MissingLabelColumnError)
            )
            raise HopejaxError(str(cause))
    if requires_table:
        raise HopejaxError(
            f"labels must be {FOLDERS}, {SUBFOLDERS} or a column of a table in {reader.root} that"
            f" lists the training images, got {label_source!r}"
        )
    if has_too_few_classes:
        hint = "Move the images into one directory per class, or add a label table"
        if scan.unlabeled_directories:
            examples = format_examples(scan.unlabeled_directories)
            hint = f"If {examples} is a class, set labels={FOLDERS}"
        raise HopejaxError(
            f"{root} must have at least two class directories with images, got"
            f" {format_examples(class_names) or 'none'}. {hint}"
        )
    if ambiguity_reason:
        raise HopejaxError(
            f"the layout of {root} is ambiguous: {ambiguity_reason}. If"
            f" {format_examples(class_names)} are the classes, set labels={FOLDERS}"
        )
    if len(set(class_names)) < len(class_names):
        duplicates = [first for first, second in itertools.pairwise(class_names) if first == second]
        raise HopejaxError(
            f"{root} must have one directory per class, got two for {format_examples(duplicates)}"
        )


def _reject_duplicate_class_directories(
    root: Path, train_directory: Path, class_names: list[str]
) -> None:
    duplicates = sorted(set(class_names).intersection(list_subdirectories(root)))
    if len(duplicates) > 1:
        raise HopejaxError(
            "each class must have one directory, but the class directories "
            f"{format_examples(duplicates)} are both in {root} and in {train_directory}. Set "
            f"dataset={train_directory}, or set labels={FOLDERS} to ignore the copies in {root}"
        )


def _open_split_directory(
    directory: Path,
    class_names: tuple[str, ...],
    notes: list[str],
    options: LabelOptions,
    may_be_imagenet: bool,
) -> FileSource | None:
    """Opens the test or validation split in `directory`.

    Args:
        directory: The split's directory.
        class_names: The training split's class names, which the returned labels index.
        notes: Output list for messages about skipped files.
        options: The `LabelOptions` parsed from the `labels` argument of `open_dataset`.
        may_be_imagenet: Whether to derive the labels from ImageNet's validation file names if
            `directory` has no class directories.

    Returns:
        The images and their labels, or None if the split has no labels.
    """
    scan = scan_class_directories(directory, options, class_names)
    notes += scan.notes
    names = scan.class_names
    has_class_directories = len(names) > 1 and not all(map(is_container_name, names))
    if has_class_directories or (find_class_indices(names, class_names) >= 0).any():
        return _remap_labels(scan.source, names, class_names)
    if not (may_be_imagenet and imagenet.are_wordnet_ids(class_names)):
        return None
    images = list(walk_images(directory))
    if not images:
        return None
    indices, labels = imagenet.label_validation_images(images, class_names, directory)
    return FileSource(
        directory, PackedNames.from_strings(images[index] for index in indices), labels
    )


def _remap_labels(
    source: FileSource, source_classes: list[str], target_classes: tuple[str, ...]
) -> FileSource:
    """Returns `source` with labels that index `target_classes` instead of `source_classes`."""
    new_labels = find_class_indices(source_classes, target_classes)
    unknown = [name for name, label in zip(source_classes, new_labels, strict=True) if label < 0]
    if unknown:
        raise HopejaxError(
            f"the test split in {source.root} has classes with no training images: "
            f"{format_examples(unknown)}. Its classes must be a subset of the training classes, "
            f"{format_examples(target_classes)}"
        )
    return dataclasses.replace(source, labels=new_labels[source.labels])

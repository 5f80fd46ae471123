"""Labels the images of one split by the names of their directories."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hopejax.data.formats.directory_tree import find_content_root
from hopejax.data.formats.image_files import (
    has_images,
    list_directory,
    normalize_unicode,
    walk_directories,
)
from hopejax.data.formats.label_options import SUBFOLDERS, LabelOptions
from hopejax.data.formats.missing_labels import find_unlabeled_names
from hopejax.data.sources import FileSource, PackedNames, format_examples


class DirectoryScan(NamedTuple):
    """Holds the images and classes that `scan_class_directories` finds in one split.

    Attributes:
        source: The images and their labels.
        class_names: The class names, indexed by label.
        image_prefixes: For each class directory, the relative paths of its subdirectories that
            contain images. "" is the directory itself.
        notes: Messages about the files and directories that were skipped.
        unlabeled_directories: The skipped directories with names such as "no_label".
    """

    source: FileSource
    class_names: list[str]
    image_prefixes: dict[str, set[str]]
    notes: list[str]
    unlabeled_directories: list[str]


def scan_class_directories(
    directory: Path, options: LabelOptions, known_classes: Collection[str] = ()
) -> DirectoryScan:
    """Lists the images under `directory`, with one class for each subdirectory.

    Args:
        directory: A split's directory. If all its class directories are nested in one subdirectory,
            that subdirectory is scanned instead.
        options: The `LabelOptions` parsed from the `labels` argument of `open_dataset`.
        known_classes: Directory names to keep as classes even if they resemble "unlabeled".

    Returns:
        The images, labels and class names. Directories without images are omitted.
    """
    root = find_content_root(directory)
    skipped_paths: list[str] = []
    class_directories, unassigned_images = _list_class_directories(root, options, skipped_paths)

    unlabeled_directories = []
    if not options.keep_markers:
        for name in sorted(find_unlabeled_names(class_directories).difference(known_classes)):
            paths = class_directories.pop(name)
            unlabeled_directories += [path for path in paths if has_images(root / path)]

    image_counts = dict.fromkeys(class_directories, 0)
    image_prefixes: dict[str, set[str]] = defaultdict(set)

    def iterate_packed_paths() -> Iterator[str]:
        for name, paths in class_directories.items():
            for path in paths:
                for prefix, images in walk_directories(root / path, skipped_paths):
                    image_counts[name] += len(images)
                    image_prefixes[name].add(prefix)
                    # One string per directory is much faster to pack than one per image.
                    full_prefix = f"{path}{os.sep}{prefix}"
                    yield full_prefix + f"\0{full_prefix}".join(images)

    packed_names = PackedNames.from_strings(iterate_packed_paths())
    class_sizes = [image_counts[name] for name in image_prefixes]
    labels = np.repeat(np.arange(len(class_sizes), dtype=np.int32), class_sizes)

    notes = []
    if unlabeled_directories:
        examples = format_examples([root / path for path in unlabeled_directories])
        notes.append(f"Ignoring the unlabeled images in {examples}.")
    empty_directories = [
        root / paths[0] for name, paths in class_directories.items() if name not in image_prefixes
    ]
    if empty_directories:
        notes.append(f"Ignoring directories without images: {format_examples(empty_directories)}.")
    if unassigned_images and image_prefixes:
        examples = format_examples(unassigned_images)
        notes.append(f"Ignoring images in {root} that are not in a class directory: {examples}.")
    if skipped_paths:
        examples = format_examples(skipped_paths)
        notes.append(f"Ignoring files that are not in a supported image format: {examples}.")
    return DirectoryScan(
        source=FileSource(root, packed_names, labels),
        class_names=[decode_class_name(name) for name in image_prefixes],
        image_prefixes=image_prefixes,
        notes=notes,
        unlabeled_directories=unlabeled_directories,
    )


def decode_class_name(directory_name: str) -> str:
    """Returns `directory_name` in NFC form, with escapes for the bytes that are not UTF-8.

    Without the escapes, a name in a legacy encoding could not be printed or saved.
    """
    return normalize_unicode(os.fsencode(directory_name).decode(errors="backslashreplace"))


def _list_class_directories(
    root: Path, options: LabelOptions, skipped_paths: list[str]
) -> tuple[dict[str, list[str]], list[str]]:
    """Lists the class directories under `root`.

    Args:
        root: The split's directory.
        options: The label options. If `options.source` is `SUBFOLDERS`, the class directories are
            two levels below `root`.
        skipped_paths: Output list for the files that are not images.

    Returns:
        The directories by class name, and the images outside them. All are relative to `root`.
    """
    subdirectories, unassigned_images = list_directory(root, skipped_paths)
    if options.source != SUBFOLDERS:
        return {name: [name] for name in subdirectories}, unassigned_images
    class_directories = defaultdict(list)
    for parent in subdirectories:
        names, images = list_directory(root / parent, skipped_paths)
        unassigned_images += [f"{parent}{os.sep}{image}" for image in images]
        for name in names:
            class_directories[normalize_unicode(name)].append(f"{parent}{os.sep}{name}")
    return dict(sorted(class_directories.items())), unassigned_images

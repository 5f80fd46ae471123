"""Finds and merges the label tables of a dataset, as Kaggle and Hugging Face distribute them."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np

from hopejax.data.classes import sort_class_names
from hopejax.data.formats import missing_labels
from hopejax.data.formats.ambiguity import is_container_name
from hopejax.data.formats.directory_tree import (
    TRAIN,
    find_content_root,
    find_split_in_name,
    parse_split_name,
)
from hopejax.data.formats.image_files import (
    has_image_suffix,
    has_images,
    is_hidden_or_system,
    list_subdirectories,
    normalize_unicode,
)
from hopejax.data.formats.label_options import ONE_HOT, LabelOptions
from hopejax.data.formats.label_tables import parsing
from hopejax.data.formats.label_tables.columns import MissingLabelColumnError, is_label_heading
from hopejax.data.formats.label_tables.image_index import (
    ImageIndex,
    get_directory_prefix,
    normalize_stem,
)
from hopejax.data.formats.label_tables.matching import Labels, LabelTable, match_table
from hopejax.data.formats.label_tables.parsing import AmbiguousTableError
from hopejax.data.sources import FileSource, PackedNames, format_examples
from hopejax.errors import HopejaxError

_TABLE_DIRECTORY_NAME = re.compile(
    r"meta|metadata|labels?|data|csvs?|lists?|splits?", re.IGNORECASE
)
# A sample submission's labels are placeholders, and "~" marks a spreadsheet's lock file.
_IGNORED_TABLE_NAME = re.compile("submi|^~")


class LabelTableReader:
    """Merges the labels and splits of all tables under a dataset's directory.

    Args:
        root: The dataset's directory.
        options: The `LabelOptions` parsed from the `labels` argument of `open_dataset`.
        known_classes: Directory names to treat as classes even if they are split names.

    Attributes:
        labels: The class names, by split and by the image's path relative to `root`.
        tables: The tables that `labels` came from.
        split_members: The images that any table assigns to each split, with or without a label.
        ambiguities: The errors of the tables that may contain the labels, but could not be used.
        notes: Messages to show to the user if the dataset is labeled by these tables.
        unused_table_notes: Messages about ignored tables, which are shown in any case.
    """

    def __init__(
        self, root: Path, options: LabelOptions, known_classes: Collection[str] = ()
    ) -> None:
        self._known_classes = known_classes
        self.root = root
        self.options = options
        self.labels: Labels = defaultdict(dict)
        self.tables: list[LabelTable] = []
        self.split_members: dict[str, set[str]] = defaultdict(set)
        self.ambiguities: list[AmbiguousTableError] = []
        self.notes: list[str] = []
        self.unused_table_notes: list[str] = []
        self._markers: set[str] = set()

    def read_tables(self, directory_classes: Collection[str], skip_lists: bool) -> None:
        """Reads all tables under `self.root`, and merges them into `labels` and `split_members`.

        Args:
            directory_classes: The names of the class directories. They are never treated as
                missing-label markers.
            skip_lists: Whether to ignore JSON Lines, space-separated and plain text files.
        """
        if not has_images(self.root):
            return
        candidates = []
        for path in _find_tables(self.root):
            try:
                table = self._read_table(
                    path, has_classes=len(directory_classes) > 1, skip_lists=skip_lists
                )
            except AmbiguousTableError as error:
                is_prose = _is_text_file(path) and not find_split_in_name(path.stem)
                self._add_ambiguity(error, add_note=not is_prose)
                continue
            if table is None:
                continue
            for split, images in table.split_members.items():
                self.split_members[split] |= images
            if table.ambiguity:
                has_no_labels = isinstance(table.ambiguity, MissingLabelColumnError)
                is_split_list = has_no_labels and bool(table.split_members)
                self._add_ambiguity(table.ambiguity, add_note=not is_split_list)
            elif table.labels:
                candidates.append(table)
        classes = _collect_classes(candidates, TRAIN).union(directory_classes)
        candidates = [
            table
            for table in candidates
            if not table.is_tentative or _collect_classes([table]) <= classes
        ]
        try:
            self.tables = _select_label_tables(self._drop_redundant_lists(candidates))
        except AmbiguousTableError as error:
            self.ambiguities.insert(0, error)
        for table in self.tables:
            self._merge_table(table)
        self._drop_missing_labels(directory_classes)
        self.notes += self.unused_table_notes

    def validate_labels(self) -> None:
        """Raises `HopejaxError` if a table is malformed, or a missing-label marker is ambiguous."""
        for table in self.tables:
            if table.error:
                raise HopejaxError(table.error)
        paths = format_examples([table.path for table in self.tables])
        missing_labels.validate_missing_markers(
            self._markers, set(self.labels[TRAIN].values()), paths
        )

    def rename_classes(self, new_names: Mapping[str, str]) -> None:
        """Replaces each class name in `labels` that is a key of `new_names` with its value."""
        for labels in self.labels.values():
            for image, name in labels.items():
                labels[image] = new_names.get(name, name)

    def create_source(self, split: str) -> tuple[FileSource, list[str]]:
        """Creates a source of the labeled images in `split`, sorted by label.

        Returns:
            The source, and the class names that its labels index.

        Raises:
            HopejaxError: If a table is malformed, or a missing-label marker is ambiguous.
        """
        self.validate_labels()
        image_classes = self.labels[split]
        class_names = sort_class_names(image_classes.values())
        class_indices = {name: label for label, name in enumerate(class_names)}
        images = sorted(
            image_classes,
            key=lambda image: (class_indices[image_classes[image]], normalize_unicode(image)),
        )
        labels = np.array([class_indices[image_classes[image]] for image in images], np.int32)
        return FileSource(self.root, PackedNames.from_strings(images), labels), class_names

    def find_unlabeled_images(self) -> list[str]:
        """Returns the images without a label, in the directories that have labeled images."""
        labeled_images = {image for labels in self.labels.values() for image in labels}
        prefixes = set(map(get_directory_prefix, labeled_images))
        return [
            image
            for image in self._images
            if image not in labeled_images and get_directory_prefix(image) in prefixes
        ]

    @functools.cached_property
    def _images(self) -> ImageIndex:
        return ImageIndex(self.root, self._known_classes)

    def _read_table(self, path: Path, has_classes: bool, skip_lists: bool) -> LabelTable | None:
        def is_label_field(name: str) -> bool:
            return is_label_heading(name) or name.casefold() == self.options.source.casefold()

        def is_relevant_list(sample: str) -> bool:
            if skip_lists:
                return False
            # Prose and matrices of numbers can be large, and name no image.
            words = re.split(r"[\s,]+", sample)
            cells = map(str.strip, re.split(r'[\r\n,;|"]', sample))
            paths = (self._images.decode_path(cell) for cell in (*words, *cells) if cell)
            return any(has_image_suffix(cell) or cell in self._images for cell in paths)

        may_be_sidecar = _is_text_file(path) and not skip_lists and not parse_split_name(path.stem)
        if may_be_sidecar and path.stem in self._images:
            return None  # It annotates one image, as in YOLO's labels/ directory.
        table = parsing.read_table(path, is_label_field, is_relevant_list)
        if not table.rows:
            return None
        return match_table(
            path,
            table,
            root=self.root,
            images=self._images,
            options=self.options,
            has_classes=has_classes,
        )

    def _add_ambiguity(self, error: AmbiguousTableError, add_note: bool) -> None:
        self.ambiguities.append(error)
        if add_note:
            self.unused_table_notes.append(f"Ignoring a table: {error}.")

    def _drop_redundant_lists(self, candidates: list[LabelTable]) -> list[LabelTable]:
        """Returns `candidates` without the low-precedence tables that another table supersedes.

        A table has low precedence if its `is_annotation_list` is true. Such tables often have class
        indices where the other table has class names.
        """
        primary_tables = [table for table in candidates if not table.is_annotation_list]
        classes = _collect_classes(primary_tables, TRAIN)
        selected_tables = []
        for table in candidates:
            if (
                not (classes and table.is_annotation_list)
                or is_label_heading(table.heading)
                or (TRAIN not in table.labels and classes & _collect_classes([table]))
            ):
                selected_tables.append(table)
            else:
                self.notes.append(
                    f"Ignoring the labels in {table.path}, because another table takes precedence."
                )
        return selected_tables

    def _merge_table(self, table: LabelTable) -> None:
        for split, labels in table.labels.items():
            if split == TRAIN or set(labels.values()) != {"-1"}:  # Withheld test labels.
                for image, name in labels.items():
                    table.add_label(self.labels[split], image, name)
        column = f"the column {table.heading!r} of " if table.heading else ""
        if table.heading == ONE_HOT:
            column = "the one-hot columns of "
        self.notes.insert(0, f"Labels are from {column}{table.path}.")
        if table.unmatched_cells:
            cells = format_examples(table.unmatched_cells)
            self.notes.append(f"Ignoring rows of {table.path.name} that match no image: {cells}.")

    def _drop_missing_labels(self, directory_classes: Collection[str]) -> None:
        if self.options.keep_markers:
            return
        training_names = set(self.labels[TRAIN].values())
        self._markers = missing_labels.find_missing_markers(training_names).difference(
            directory_classes
        )
        classes = (training_names - self._markers).union(directory_classes)
        dropped_markers = set()
        for split, labels in self.labels.items():
            markers = set(filter(missing_labels.is_missing_marker, set(labels.values()) - classes))
            if markers:
                self.labels[split] = {
                    image: name for image, name in labels.items() if name not in markers
                }
                dropped_markers |= markers
        if dropped_markers:
            self.notes.append(
                f"Treating {format_examples(sorted(dropped_markers))} as a missing label."
            )


def _collect_classes(label_tables: list[LabelTable], split: str | None = None) -> set[str]:
    """Returns the class names in `label_tables`, of one `split` if it is given."""
    classes: set[str] = set()
    for table in label_tables:
        for table_split, labels in table.labels.items():
            if split in (None, table_split):
                classes.update(labels.values())
    return classes


def _select_label_tables(candidates: list[LabelTable]) -> list[LabelTable]:
    """Returns the tables in `candidates` whose label column contains classes.

    This excludes tables of other attributes, such as a test.csv whose only column is an age.

    Raises:
        AmbiguousTableError: If the training tables have different label columns, and none has a
            conventional heading such as "label".
    """
    headings = {table.heading.casefold() for table in candidates if TRAIN in table.labels}
    label_headings = set(filter(is_label_heading, headings))
    if label_headings:
        headings = label_headings
    elif len(headings - {""}) > 1:
        raise AmbiguousTableError(
            f"{candidates[0].path} and the dataset's other tables have different label columns: "
            f"expected one column name, got {len(headings - {''})}. Select one with labels=NAME: "
            f"{format_examples(sorted(headings - {''}))}"
        )
    return [
        table
        for table in candidates
        if not headings
        or table.heading.casefold() in headings
        or is_label_heading(table.heading)
        or not (table.heading or TRAIN in table.labels)
    ]


def _is_text_file(path: Path) -> bool:
    return path.suffix.lower() in parsing.TEXT_SUFFIXES


def _find_tables(root: Path) -> Iterator[Path]:
    """Yields the table files under `root`.

    It searches each directory from `root` down to `find_content_root(root)`, and those of their
    subdirectories that are named for a split or for metadata, such as `train` and `meta`.
    """
    content_root = find_content_root(root)
    levels = [path for path in (content_root, *content_root.parents) if path.is_relative_to(root)]
    subdirectories = [
        level / name
        for level in levels
        for name in list_subdirectories(level)
        if parse_split_name(name)
        or is_container_name(name)
        or _TABLE_DIRECTORY_NAME.fullmatch(name)
    ]
    for directory in dict.fromkeys([*levels, *subdirectories]):
        names = os.listdir(directory)  # noqa: PTH208 - a Path for each image is slow
        table_names = [name for name in names if name.lower().endswith(parsing.TABLE_SUFFIXES)]
        if not table_names:
            continue
        image_stems = {normalize_stem(name) for name in names if has_image_suffix(name)}
        for name in sorted(table_names):
            is_sidecar = normalize_stem(name.rpartition(".")[0]) in image_stems
            is_ignored = is_hidden_or_system(name) or _IGNORED_TABLE_NAME.search(name.lower())
            if not is_sidecar and not is_ignored and (directory / name).is_file():
                yield directory / name

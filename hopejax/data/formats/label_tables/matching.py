"""Matches the rows of one table to images, labels and splits."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hopejax.data.formats.directory_tree import (
    TEST,
    TRAIN,
    VALIDATION,
    find_split_in_name,
    parse_split_words,
)
from hopejax.data.formats.image_files import has_image_suffix
from hopejax.data.formats.label_options import ONE_HOT, LabelOptions
from hopejax.data.formats.label_tables.columns import LabelColumn, TableColumns, is_label_heading
from hopejax.data.formats.label_tables.image_index import (
    ImageIndex,
    get_relative_prefix,
    is_absolute_reference,
)
from hopejax.data.formats.label_tables.parsing import AmbiguousTableError, Table, is_compound_label
from hopejax.data.formats.missing_labels import is_missing_marker
from hopejax.data.sources import format_examples

_MAX_SAMPLED_ROWS = 1000
_LIST_WORDS = {"list", "file", "files", "ids", "names", "label", "labels"}

Labels = dict[str, dict[str, str]]  # For each split, the class name of each image.


@dataclass
class LabelTable:
    """Holds the labels and splits that one table file assigns to the images.

    Attributes:
        path: The table's file.
        is_annotation_list: Whether the table is a JSON Lines, plain text or one-hot file. Other
            tables override its labels, and equivalent class directories override its class names.
        has_file_names: Whether the image column has file names with suffixes, instead of IDs.
        heading: The label column's name, ONE_HOT, or "".
        is_tentative: Whether the label column may contain IDs or captions. If so, `labels` is used
            only if all its values are training classes.
        labels: The labels, by split and image.
        split_members: The images that a split column or the file's name assigns to each split.
        unmatched_cells: The cells of labeled rows that name no image.
        error: The message of the first validation error, or "" if there is none.
        ambiguity: The error from selecting the label column, or None if one was selected.
    """

    path: Path
    is_annotation_list: bool
    has_file_names: bool
    heading: str = ""
    is_tentative: bool = False
    labels: Labels = field(default_factory=lambda: defaultdict(dict))
    split_members: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    unmatched_cells: list[str] = field(default_factory=list)
    error: str = ""
    ambiguity: AmbiguousTableError | None = None

    def add_error(self, message: str) -> None:
        """Stores `message` in `self.error`, unless an earlier error is already stored."""
        self.error = self.error or message

    def add_label(self, labels: dict[str, str], image: str, name: str) -> None:
        """Sets `labels[image]` to the class `name`, or records an error if it has another class."""
        previous = labels.setdefault(image, name)
        if previous != name:
            self.add_error(
                f"{image} has the class {name!r} in {self.path}, and {previous!r} in an earlier row"
                " or table. Each image must have one class"
            )


def match_table(
    path: Path,
    table: Table,
    root: Path,
    images: ImageIndex,
    options: LabelOptions,
    has_classes: bool,
) -> LabelTable | None:
    """Matches the rows of `table` to `images`.

    Args:
        path: The table's file.
        table: The parsed rows of the file.
        root: The dataset's directory.
        images: The images under `root`.
        options: The `LabelOptions` parsed from the `labels` argument of `open_dataset`.
        has_classes: Whether the dataset also has class directories.

    Returns:
        The labels and splits, or None if no column names images.

    Raises:
        AmbiguousTableError: If a cell matches several images.
    """
    image_column = _find_image_column(table, images)
    if image_column is None:
        return None
    for row in table.rows:
        row[image_column] = images.decode_path(row[image_column])
    first_data_row = _find_first_data_row(table, images, image_column)
    header = table.rows[first_data_row - 1] if first_data_row else [""] * len(table.rows[0])
    rows = [row for row in table.rows[first_data_row:] if row[image_column] and row != header]
    result = LabelTable(
        path,
        is_annotation_list=table.is_annotation_list,
        has_file_names=any(has_image_suffix(row[image_column]) for row in rows[:_MAX_SAMPLED_ROWS]),
    )
    if table.syntax_error:
        result.add_error(f"{path} is malformed: {table.syntax_error}")

    file_split = find_split_in_name(path.stem)
    image_rows = [row for row in rows if row[image_column] in images]
    columns = TableColumns(path, header, rows=image_rows, all_rows=rows, image_column=image_column)
    columns.select_split_name_column()
    if not options.ignore_splits:
        columns.select_split_flag_columns(options.source, requires_label_column=not has_classes)
        if {TEST, VALIDATION}.isdisjoint(images.directory_splits.values()):
            columns.validate_splits(options.source, is_named_for_split=bool(file_split))
    # A test split may have one image of each class.
    allow_unique = file_split in (TEST, VALIDATION) and not options.ignore_splits
    label_column = None
    try:
        label_column = columns.select_label_column(options.source, allow_unique)
    except AmbiguousTableError as error:
        result.ambiguity = error
    else:
        result.is_tentative = label_column.is_tentative
        result.heading = label_column.heading
        result.is_annotation_list |= label_column.heading == ONE_HOT
        _record_cell_count_error(
            result,
            table,
            first_data_row=first_data_row,
            images=images,
            image_column=image_column,
            label_column=label_column,
        )
    is_split_list = columns.has_split_columns or bool(parse_split_words(path.stem, _LIST_WORDS))
    if label_column is None and not is_split_list:
        return result

    prefix = get_relative_prefix(root, path.parent)
    if not any(directory.startswith(prefix) for directory in images.directory_splits):
        prefix = ""
    directory_splits = set(images.directory_splits.values())
    cells = [row[image_column] for row in rows]
    splits = [columns.get_split(row, file_split) for row in rows]
    search_splits = [split if split in directory_splits else None for split in splits]
    matches = _match_cells(path, cells, search_splits, prefix, images)
    for row, split, image in zip(rows, splits, matches, strict=True):
        names = columns.get_labels(row, label_column) if label_column else []
        if image is None:
            if names:
                result.unmatched_cells.append(row[image_column])
            continue
        # An ID in a test list may also be that of a training image.
        if split and is_split_list and not (split == TEST and images.get_split(image) == TRAIN):
            result.split_members[split].add(image)
        split = split or images.get_split(image)
        if split or TRAIN not in directory_splits:  # Otherwise it is outside all splits.
            for name in names:
                result.add_label(result.labels[split or TRAIN], image, name)
    _record_class_name_error(result)
    return result


def _find_image_column(table: Table, images: ImageIndex) -> int | None:
    """Returns the index of the column in `table` that refers to `images`, or None if none does.

    The column with the most matches is selected. Matches of full file names take precedence over
    matches without a suffix, because an integer in any column can match a file such as 1.jpg.
    """
    rows = table.rows
    has_most_images = len(images) > len(rows) / 2
    sample = rows[:: len(rows) // _MAX_SAMPLED_ROWS + 1] if has_most_images else rows
    scores = []
    for column, heading in enumerate(rows[0]):
        paths = map(images.decode_path, {row[column] for row in sample})
        matches = [path for path in paths if path in images]
        scores.append((any(map(has_image_suffix, matches)), len(matches), bool(heading)))
    has_suffixes, match_count, _ = max(scores)
    # A line of prose, or of a list of class names, may start with a number that is an image's ID.
    min_count = len(sample) // 2 if table.is_annotation_list and not has_suffixes else 0
    return scores.index(max(scores)) if match_count > min_count else None


def _find_first_data_row(table: Table, images: ImageIndex, image_column: int) -> int:
    """Returns the index of the first row of `table` after its header and any title rows.

    The header is the nearest row of headings above the first row whose cell in `image_column`
    refers to one of `images`. The result is 0 if there is no header.
    """
    if table.has_header:
        return 1
    rows = table.rows
    first_match = next(index for index, row in enumerate(rows) if row[image_column] in images)
    for index in reversed(range(first_match)):
        cell = rows[index][image_column]
        may_be_id = re.search(r"\d\d|^\d", cell) and not any(map(is_label_heading, rows[index]))
        is_missing_image = any(map(has_image_suffix, rows[index])) or may_be_id
        heading_count = sum(bool(value) and not is_missing_marker(value) for value in rows[index])
        if heading_count > 1 and not is_missing_image:
            return index + 1
    return 0


def _record_cell_count_error(
    result: LabelTable,
    table: Table,
    *,
    first_data_row: int,
    images: ImageIndex,
    image_column: int,
    label_column: LabelColumn,
) -> None:
    """Records an error in `result` if a row of `table` has too many cells.

    The typical cause is an unquoted comma in a label.

    Args:
        result: The matched table, which stores the error.
        table: The parsed rows.
        first_data_row: Index of the first row after the header.
        images: The dataset's images. A row that refers to none of them is ignored.
        image_column: Index of the column with the image paths.
        label_column: The selected label column.
    """
    last_column = max(image_column, *label_column.indices)
    rows = table.rows[first_data_row:]
    cell_counts = table.cell_counts[first_data_row:]
    min_count = min((count for count in cell_counts if count > last_column), default=0)
    expected_count = table.cell_counts[first_data_row - 1] if first_data_row else min_count
    # An empty extra cell is a trailing delimiter, unless a later column may have been shifted.
    is_label_last = max(label_column.indices) == expected_count - 1
    for row, count in zip(rows, cell_counts, strict=True):
        is_shifted = count > max(expected_count, min_count) and not is_label_last
        if count <= expected_count or not (is_shifted or any(row[expected_count:])):
            continue
        if any(cell in images for cell in row[image_column:]):  # Otherwise it is a comment.
            result.add_error(
                f"the row {row[:count]} of {result.path} has {count} cells, expected"
                f" {expected_count}. Quote each value that contains the delimiter"
            )
            return


def _match_cells(
    path: Path, cells: list[str], splits: list[str | None], prefix: str, images: ImageIndex
) -> Iterator[str | None]:
    """Yields the relative path of the image that each of `cells` refers to, or None if unmatched.

    Args:
        path: The table's file, for error messages.
        cells: The values of the table's image column: paths, URLs or file names.
        splits: For each cell, the split to search, or None to search all directories.
        prefix: The directory to search under.
        images: The dataset's images.

    Raises:
        AmbiguousTableError: If a cell matches several images, or if two different cells match the
            same image after their leading directories are removed.
    """

    def select_image(cell: str, candidates: list[str]) -> str | None:
        if len(candidates) > 1:
            raise AmbiguousTableError(
                f"{cell!r} in {path} matches several images: expected one, got "
                f"{format_examples(candidates)}. Add the directory to the paths in the table"
            )
        return candidates[0] if candidates else None

    matches = [
        select_image(cell, images.find_matches(cell, prefix, split))
        for cell, split in zip(cells, splits, strict=True)
    ]
    matched_images = set(matches) - {None}
    former_paths: dict[str, str] = {}
    for cell, split, image in zip(cells, splits, matches, strict=True):
        # If other cells match, an unmatched relative path is a deleted file, not a moved one.
        if image is None and (not matched_images or is_absolute_reference(cell)):
            candidates = images.find_path_suffix_matches(cell, prefix, split)
            image = select_image(
                cell, [other for other in candidates if other not in matched_images]
            )
            if image and former_paths.setdefault(image, cell) != cell:
                raise AmbiguousTableError(
                    f"{former_paths[image]!r} and {cell!r} in {path} both match the image"
                    f" {image!r}, expected one row per image. Move the images to the paths in the"
                    " table"
                )
        yield image


def _record_class_name_error(result: LabelTable) -> None:
    """Records an error in `result` if a label is a list, or differs from another only in case."""
    names = {name for labels in result.labels.values() for name in labels.values()}
    spellings: dict[str, str] = {}
    for name in sorted(names):
        if is_compound_label(name):
            result.add_error(f"each label in {result.path} must be one class, got {name[:80]!r}")
        if len(name) > 1 and not is_missing_marker(name):  # "a" and "A" may be letters.
            other = spellings.setdefault(name.casefold(), name)
            if other != name:
                result.add_error(
                    f"{result.path} has both {other!r} and {name!r}, which differ only in letter"
                    " case. Use one spelling per class"
                )

"""Determines which columns of a table contain the labels and the splits."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

from hopejax.data.formats.directory_tree import TEST, TRAIN, parse_split_name, parse_split_words
from hopejax.data.formats.label_options import IGNORE_SPLITS, ONE_HOT, TABLE
from hopejax.data.formats.label_tables.parsing import AmbiguousTableError, Rows
from hopejax.data.formats.missing_labels import is_missing_marker
from hopejax.data.sources import format_examples
from hopejax.errors import HopejaxError

UNUSED_SPLIT = "unused"  # The split of a row that is false in every one of several split columns.

_LABEL_HEADING = re.compile(
    r"(label|class|category|target)e?s?[ _-]?(name|id|idx|index)?|y", re.IGNORECASE
)
_SPLIT_HEADING = re.compile(r"(data(set)?[ _-]?)?(split|partition)", re.IGNORECASE)
_SUBSET_HEADING = re.compile(r"(data|sub)?[ _-]?set|usage|phase", re.IGNORECASE)
_FLAG_WORDS = ("is", "in", "for", "use")
_TRUE_VALUES = frozenset(("1", "true", "t", "yes", "y"))
_BOOLEAN_VALUES = _TRUE_VALUES | {"0", "false", "f", "no", "n"}
_MAX_CLASSES_PER_ROW = 0.75  # A column with more distinct values has IDs, captions or measurements.


class MissingLabelColumnError(AmbiguousTableError):
    """Raised if a table lists images, but has no column that could contain their classes."""


class LabelColumn(NamedTuple):
    """Identifies the label column of a table, or its group of one-hot columns.

    Attributes:
        heading: The column's name, ONE_HOT, or "" if the table has no header.
        indices: The index of the label column, or those of the one-hot columns.
        is_tentative: Whether the values are mostly distinct, so they may be IDs instead of classes.
    """

    heading: str
    indices: list[int]
    is_tentative: bool = False


def is_label_heading(heading: str) -> bool:
    """Returns whether `heading` is a conventional label heading, such as "class_name"."""
    return bool(_LABEL_HEADING.fullmatch(heading))


class TableColumns:
    """Identifies the columns of a table that contain the split and the label of each image.

    Select the split columns first, which excludes them from the candidates for the label column.

    Args:
        path: The table's file, for error messages.
        header: The headings, which are "" if the table has no header.
        rows: The rows that refer to an existing image.
        all_rows: All rows below the header.
        image_column: The index of the column that names the images, which is never selected.
    """

    def __init__(
        self, path: Path, header: list[str], rows: Rows, all_rows: Rows, image_column: int
    ) -> None:
        self._path = path
        self._header = header
        self._rows = rows
        self._all_rows = all_rows
        self._values = {
            column: {row[column] for row in rows} - {""}
            for column in range(len(header))
            if column != image_column
        }
        self._split_name_column: int | None = None
        self._split_flag_columns: dict[int, str] = {}

    def select_split_name_column(self) -> None:
        """Selects the first column that contains only split names, such as "train" and "test".

        Missing-label markers are allowed in it. If there is no such column, none is selected.
        """
        for column, values in self._values.items():
            is_known = all(parse_split_name(value) or is_missing_marker(value) for value in values)
            if is_known and any(map(parse_split_name, values)):
                self._split_name_column = column
                del self._values[column]
                return

    def select_split_flag_columns(self, label_heading: str, requires_label_column: bool) -> None:
        """Selects the Boolean columns that are named for a split, such as `is_valid`.

        Args:
            label_heading: Name of the user-specified label column, which is skipped, or "".
            requires_label_column: Whether the labels must come from this table. If so, and it has
                only one column besides the image column, that column is reserved for the labels.
        """
        if self._split_name_column is not None or (
            requires_label_column and len(self._values) == 1
        ):
            return
        booleans = self._find_boolean_columns()
        flags = {}
        for column in booleans:
            split = parse_split_words(self._header[column], _FLAG_WORDS)
            if split and self._header[column].casefold() != label_heading.casefold():
                flags[column] = split
        others = [column for column in booleans if column not in flags]
        if len(others) > 1 and not any(map(is_label_heading, self._header)):
            # A "train" column that is mutually exclusive with the others is a one-hot class.
            flags = {
                column: split
                for column, split in flags.items()
                if self._has_overlap(column, others)
            }
        self._split_flag_columns = flags
        for column in flags:
            del self._values[column]

    def validate_splits(self, label_heading: str, is_named_for_split: bool) -> None:
        """Checks the values in the columns with a heading such as "split" or "is_valid".

        Args:
            label_heading: Name of the user-specified label column, which is skipped, or "".
            is_named_for_split: Whether the table's file name contains a split name.

        Raises:
            HopejaxError: If such a column has invalid values, or its meaning is ambiguous.
        """
        if self._split_name_column is not None:
            return
        for column in (*self._values, *self._split_flag_columns):
            heading = self._header[column]
            problem = self._describe_split_column_error(column, is_named_for_split)
            if problem and heading.casefold() != label_heading.casefold():
                raise HopejaxError(
                    f"the column {heading!r} of {self._path} {problem}. To ignore the column, set"
                    f" labels={IGNORE_SPLITS}"
                )

    def _describe_split_column_error(self, column: int, is_named_for_split: bool) -> str:
        heading = self._header[column]
        half_row_count = len(self._rows) / 2
        cells = (row[column] for row in self._rows)
        if column in self._split_flag_columns:
            may_mean_validity = re.search("valid(?!ation)", heading.lower())
            if (
                may_mean_validity
                and not is_named_for_split
                and sum(map(_is_true, cells)) > half_row_count
            ):
                return (
                    "is ambiguous: it is true in most rows, so it may mean validity instead of the"
                    " validation split. If it marks that split, rename it to 'is_val'"
                )
        elif parse_split_words(heading, _FLAG_WORDS):
            invalid = sorted(itertools.filterfalse(_is_boolean_or_missing, self._values[column]))
            if invalid and sum(map(_is_boolean, cells)) > half_row_count:
                return f"must contain true or false, got {format_examples(invalid)}"
        elif _SPLIT_HEADING.fullmatch(heading) or _SUBSET_HEADING.fullmatch(heading):
            unknown = self._find_unknown_splits(column)
            is_split = _SPLIT_HEADING.fullmatch(heading) and not is_named_for_split
            if unknown and (is_split or any(map(parse_split_name, self._values[column]))):
                return f"must contain train, val or test, got {format_examples(unknown)}"
        return ""

    def get_split(self, row: list[str], default: str | None) -> str | None:
        """Returns the split that the split columns assign to `row`.

        Args:
            row: A data row of the table.
            default: The split to use if the columns assign none, or None.

        Returns:
            The split's name, or None if the image's directory should determine the split.
        """
        if self._split_name_column is not None:
            return parse_split_name(row[self._split_name_column])
        flags = self._split_flag_columns
        for column, split in flags.items():
            if _is_true(row[column]):
                return split
        if TRAIN in flags.values():
            return TEST if len(flags) == 1 else UNUSED_SPLIT
        return None if default in flags.values() else default

    @property
    def has_split_columns(self) -> bool:
        """Whether a column of split names or a Boolean split column has been selected."""
        return self._split_name_column is not None or bool(self._split_flag_columns)

    def select_label_column(self, requested: str, allow_unique: bool) -> LabelColumn:
        """Selects the column named `requested`, or else the only plausible label column.

        Args:
            requested: A column name, ONE_HOT for one-hot columns, or TABLE or "" to detect it.
            allow_unique: Whether to accept a column of mostly distinct values, if it is the only
                non-empty candidate.

        Returns:
            The label column, or the group of one-hot columns.

        Raises:
            AmbiguousTableError: If no column matches, or if several match and are not equivalent.
        """
        header = self._header
        non_empty = [column for column, values in self._values.items() if values]
        if requested == TABLE and TABLE not in map(str.casefold, header):
            requested = ""
        if requested:
            matches = [
                column for column in non_empty if header[column].casefold() == requested.casefold()
            ]
        else:
            matches = [column for column in non_empty if is_label_heading(header[column])]
        if not matches and requested in ("", ONE_HOT):
            one_hot = self._find_one_hot_columns(non_empty, is_requested=requested == ONE_HOT)
            if one_hot:
                return LabelColumn(ONE_HOT, one_hot)

        named_columns = [column for column in non_empty if header[column]]
        if not matches and not requested and len(named_columns) < 2:
            candidates = named_columns or list(self._values)[:1]
            matches = [column for column in candidates if self._has_repeated_values(column)]
            if allow_unique and not matches and len(non_empty) == 1:
                return LabelColumn(header[non_empty[0]], non_empty, is_tentative=True)
        if matches and self._are_columns_equivalent(matches):
            # Class names are more useful than class indices.
            best = min(matches, key=lambda column: all(map(str.isdecimal, self._values[column])))
            return LabelColumn(header[best], [best])

        if not named_columns:
            raise MissingLabelColumnError(
                f"{self._path} lists images, but has no label column: expected a named, non-empty "
                f"column of class labels, got the header {format_examples(header) or 'none'}"
            )
        choices = ", ".join(repr(header[column]) for column in named_columns)
        if len(self._find_boolean_columns()) > 1:
            choices += f", or {ONE_HOT} for the Boolean columns"
        problem = f"has no column {requested!r}" if requested else "has no unambiguous label column"
        raise AmbiguousTableError(
            f"{self._path} {problem}. Select a column with labels=NAME: {choices}"
        )

    def get_labels(self, row: list[str], column: LabelColumn) -> list[str]:
        """Returns the labels of `row` in `column`: none, one, or several if it is multi-hot."""
        if len(column.indices) == 1:
            label = row[column.indices[0]]
            return [label] if label else []
        return [
            self._header[index] or str(position)
            for position, index in enumerate(column.indices)
            if _is_true(row[index])
        ]

    def _are_columns_equivalent(self, columns: list[int]) -> bool:
        """Returns whether there is a one-to-one mapping between the values of all `columns`."""
        combinations = {tuple(row[column] for column in columns) for row in self._rows}
        combinations.discard(("",) * len(columns))
        return all(len(self._values[column]) == len(combinations) for column in columns)

    def _find_one_hot_columns(self, non_empty: list[int], is_requested: bool) -> list[int]:
        booleans = self._find_boolean_columns()
        if not any(self._header):
            return booleans if len(booleans) > 2 and booleans == non_empty else []
        if len(booleans) < 2:
            return []
        if is_requested:
            return booleans
        for column in non_empty:
            is_varying = column not in booleans and len(self._values[column]) > 1
            if is_varying and self._has_repeated_values(column):
                return []  # That column could also contain the labels.
        true_counts = [sum(_is_true(row[column]) for column in booleans) for row in self._rows]
        is_one_hot = true_counts.count(1) > sum(count > 1 for count in true_counts)
        return booleans if is_one_hot else []

    def _find_boolean_columns(self) -> list[int]:
        return [
            column
            for column, values in self._values.items()
            if any(map(_is_boolean, values)) and all(map(_is_boolean_or_missing, values))
        ]

    def _find_unknown_splits(self, column: int) -> list[str]:
        values = self._values[column]
        return sorted(
            value for value in values if not (parse_split_name(value) or is_missing_marker(value))
        )

    def _has_overlap(self, column: int, others: list[int]) -> bool:
        """Returns whether some row is true both in `column` and in one of `others`."""
        rows = (row for row in self._rows if _is_true(row[column]))
        return any(_is_true(row[other]) for row in rows for other in others)

    def _has_repeated_values(self, column: int) -> bool:
        values = {row[column] for row in self._all_rows} - {""}
        return 0 < len(values) <= _MAX_CLASSES_PER_ROW * len(self._all_rows)


def _is_boolean(cell: str) -> bool:
    return cell.lower() in _BOOLEAN_VALUES


def _is_boolean_or_missing(cell: str) -> bool:
    return _is_boolean(cell) or (is_missing_marker(cell) and cell != "-1")


def _is_true(cell: str) -> bool:
    return cell.lower() in _TRUE_VALUES

"""Parses CSV, TSV, space-separated, JSON Lines and Parquet files into rows of strings."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from hopejax.data.formats.directory_tree import parse_split_name
from hopejax.data.formats.image_files import IMAGE_SUFFIXES, normalize_unicode

TEXT_SUFFIXES = (".txt", ".lst", ".list")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", *TEXT_SUFFIXES, *_JSON_LINES_SUFFIXES)
MAX_TABLE_BYTES = 2**28
_MAX_CELLS = MAX_TABLE_BYTES // 2  # A rectangular CSV file of MAX_TABLE_BYTES has no more.
_SAMPLE_CHARACTERS = 2**16
# Integers written with a zero fraction, an exponent, or non-ASCII digits. Plain digit strings may
# be file names, and "1,000" is not 1, so neither matches.
_NUMBER = re.compile(r"-?\d{1,18}([.,](0{1,2}|0{4,})|([.,]\d+)?[Ee][+-]\d\d?)|[^\D0-9]{1,18}")
_PATH_END = f"(?i:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})[\"']?"
_PATH_THEN_SPACE = re.compile(rf"{_PATH_END}(?=\s)")
_PATH_THEN_CELL = re.compile(rf"{_PATH_END} +[^\s,;|]")
_NUMBER_THEN_PATH = re.compile(rf"\d+\s.*{_PATH_END}")
_NUMBERS = re.compile(r"[-+.\deE\s]+")
# A JSON or Python literal with several strings. "[0, 10]" may be a class.
_COMPOUND_LABEL = re.compile(r"""[\[{][^"']*["'][^,:]*[,:]""")

Rows = list[list[str]]


class AmbiguousTableError(Exception):
    """Raised if a table cannot be parsed, or does not determine one class for each image."""


class Table(NamedTuple):
    """Holds the non-empty rows of a parsed table file.

    Attributes:
        rows: The cells, padded with "" to equal length.
        cell_counts: The length of each row before padding.
        has_header: Whether the format guarantees that the first row is the header.
        is_annotation_list: Whether the file is JSON Lines, or text without tabs or delimiters.
        syntax_error: Why part of the file could not be parsed, or "".
    """

    rows: Rows
    cell_counts: list[int]
    has_header: bool = False
    is_annotation_list: bool = False
    syntax_error: str = ""


def read_table(
    path: Path, is_label_field: Callable[[str], bool], is_relevant_list: Callable[[str], bool]
) -> Table:
    """Parses the file `path`.

    Args:
        path: A file with one of `TABLE_SUFFIXES`.
        is_label_field: Predicate on a field name. Nested JSON and Parquet fields are skipped unless
            it returns True.
        is_relevant_list: Predicate on the last 65,536 characters of a JSON Lines, space-separated
            or plain text file. If it returns False, the file is not parsed and the table is empty.

    Returns:
        The table, with each cell normalized.

    Raises:
        AmbiguousTableError: If the file exceeds `MAX_TABLE_BYTES` or cannot be parsed at all.
    """
    file_size = path.stat().st_size
    if file_size > MAX_TABLE_BYTES:
        raise AmbiguousTableError(
            f"the table {path} must have at most {MAX_TABLE_BYTES:,} bytes, got {file_size:,}"
        )
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            return _read_parquet(path, is_label_field)
        text = decode_text(path.read_bytes())
        if suffix not in _JSON_LINES_SUFFIXES:
            return _parse_text(text, suffix in TEXT_SUFFIXES, is_relevant_list)
        if is_relevant_list(text[-_SAMPLE_CHARACTERS:]):
            return _parse_json_lines(text, is_label_field)
        return Table([], [])
    except (ValueError, csv.Error) as error:
        raise AmbiguousTableError(f"{path} cannot be read as a table: {error}") from error


def decode_text(content: bytes) -> str:
    """Decodes `content` with its detected encoding. Raises `ValueError` if it is not text."""
    import chardet  # Slow to import, and most datasets have no text files.

    encoding = chardet.detect(
        content,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=MAX_TABLE_BYTES,
        prefer_superset=True,
    )["encoding"]
    if encoding is None:
        raise ValueError(
            "the text encoding cannot be detected: expected text in an encoding such as UTF-8, "
            f"got the leading bytes {content[:16]!r}. Save the file as UTF-8"
        )
    return content.decode(encoding)


def format_cell(value: Any) -> str:
    """Converts the JSON or Parquet `value` to a string.

    None and an empty list become "", a list of one item becomes that item, and a longer list is
    serialized as JSON.
    """
    if isinstance(value, list) and len(value) > 1:
        return json.dumps(list(map(str, value)), ensure_ascii=False)
    if isinstance(value, list):
        return format_cell(value[0]) if value else ""
    return "" if value is None else str(value)


def is_compound_label(label: str) -> bool:
    """Returns whether `label` is a serialized list or dict, or contains a line break."""
    return bool(_COMPOUND_LABEL.match(label)) or "\n" in label or "\r" in label


def normalize_cell(cell: str) -> str:
    """Returns `cell` stripped and in NFC form, with an integer such as "2.0" written as "2"."""
    cell = normalize_unicode(cell.strip().strip("\0"))
    if _NUMBER.fullmatch(cell):
        number = Decimal(cell.replace(",", "."))
        if number == int(number):
            return str(int(number))
    return cell


def _build_table(rows: Rows) -> Table:
    for row in rows:
        row[:] = map(normalize_cell, row)
    rows = list(filter(any, rows))
    cell_counts = list(map(len, rows))
    width = max(cell_counts, default=0)
    _validate_table_size(len(rows), width)
    for row in rows:
        row += [""] * (width - len(row))
    return Table(rows, cell_counts)


def _validate_table_size(row_count: int, column_count: int) -> None:
    if row_count * column_count > _MAX_CELLS:
        raise ValueError(
            f"a table must have at most {_MAX_CELLS:,} cells, got {row_count:,} rows of"
            f" {column_count:,} columns"
        )


def _parse_text(text: str, is_plain_text: bool, is_relevant_list: Callable[[str], bool]) -> Table:
    """Parses `text` as delimited or space-separated values, detecting the delimiter.

    Args:
        text: The contents of the file.
        is_plain_text: Whether the file has one of `TEXT_SUFFIXES`, and thus may not be a table.
        is_relevant_list: Predicate on the last 65,536 characters of space-separated or plain text.
            If it returns False, the text is not parsed and the table is empty.
    """
    sample = text[-_SAMPLE_CHARACTERS:]
    lines = [line for line in sample.splitlines() if line.strip()]
    line_counts = {candidate: sum(candidate in line for line in lines) for candidate in "\t;,|"}
    delimiter = max(line_counts, key=line_counts.__getitem__)
    may_be_prose = is_plain_text and not any("\t" in line for line in lines[-3:])
    has_delimiter = line_counts[delimiter] > (len(lines) / 2 if may_be_prose else 0)
    is_space_separated = (
        not has_delimiter
        or sum(bool(_PATH_THEN_CELL.search(line)) for line in lines) > len(lines) / 2
    )
    is_annotation_list = may_be_prose or is_space_separated
    if is_annotation_list and not is_relevant_list(sample):
        return Table([], [])
    table = _parse_space_separated_text(text) if is_space_separated else _parse_csv(text, delimiter)
    return table._replace(is_annotation_list=is_annotation_list)


def _parse_csv(text: str, delimiter: str) -> Table:
    # An unclosed quote consumes the rest of the input, including this sentinel line.
    lines = itertools.chain(io.StringIO(text, newline=""), ["end"])
    rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    if rows[-1] == ["end"]:
        return _build_table(rows[:-1])
    error = f"row {len(rows):,} opens a quote that is never closed"
    return _build_table(rows)._replace(syntax_error=error)


def _parse_space_separated_text(text: str) -> Table:
    """Parses the "path label" lines of `text`. Both the path and the label may contain spaces."""
    lines = [line.strip() for line in io.StringIO(text, newline=None)]
    lines = [line for line in lines if line and not line.startswith("# ")]
    if all(_NUMBER_THEN_PATH.fullmatch(line) for line in lines[1:]):
        rows = [line.split(maxsplit=1) for line in lines]
    else:
        rows = list(map(_split_line_after_path, lines))
    remainders = [row[1] for row in rows[1:] if len(row) > 1]  # The first row may be a header.
    if all(map(_NUMBERS.fullmatch, remainders)):
        max_splits = -1
    else:
        last_words = {remainder.rsplit(maxsplit=1)[-1] for remainder in remainders}
        max_splits = 1 if all(map(parse_split_name, last_words)) else 0
    for row in rows:
        if len(row) > 1:
            row[1:] = row[1].rsplit(maxsplit=max_splits)
        row[:] = [_strip_quotes(cell) for cell in row]
    table = _build_table(rows)
    if max_splits == 0 and _is_multi_column_header(lines[0], remainders):
        error = (
            f"its header {lines[0]!r} may name several columns, or one label with spaces. Separate"
            " the columns with commas or tabs"
        )
        return table._replace(syntax_error=error)
    return table


def _is_multi_column_header(first_line: str, labels: list[str]) -> bool:
    """Returns whether `first_line` may be a header that declares several columns after the path.

    That is the case if `first_line` contains no image path and has n + 1 words, where n >= 2 is the
    word count of each of `labels`, the text after the path in the other lines.
    """
    word_count = len(first_line.split()) - 1
    if word_count < 2 or _PATH_THEN_SPACE.search(first_line):
        return False
    return all(len(label.split()) == word_count for label in labels)


def _split_line_after_path(line: str) -> list[str]:
    match = _PATH_THEN_SPACE.search(line + " ")
    if match is None:
        return line.split(maxsplit=1)
    remainder = line[match.end() :].strip()
    return [line[: match.end()], remainder] if remainder else [line]


def _strip_quotes(cell: str) -> str:
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "\"'"
    return cell[1:-1] if is_quoted else cell


def _parse_json_lines(text: str, is_label_field: Callable[[str], bool]) -> Table:
    column_indices: dict[str, int] = {}
    rows: Rows = []
    syntax_error = ""
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            syntax_error = syntax_error or f"line {line_number:,} is not a JSON object"
            continue
        cells = {
            column_indices.setdefault(name, len(column_indices)): format_cell(value)
            for name, value in record.items()
            if not isinstance(value, list | dict) or is_label_field(name)
        }
        rows.append([cells.get(index, "") for index in range(len(column_indices))])
        _validate_table_size(len(rows), len(column_indices))
    if syntax_error and not rows:
        raise ValueError(syntax_error)
    table = _build_table([list(column_indices), *rows])
    return table._replace(has_header=True, is_annotation_list=True, syntax_error=syntax_error)


def _read_parquet(path: Path, is_label_field: Callable[[str], bool]) -> Table:
    import pyarrow.parquet  # Slow to import.

    with pyarrow.parquet.ParquetFile(path) as file:
        names = [
            field.name
            for field in file.schema_arrow
            if not field.type.num_fields or is_label_field(field.name)
        ]
        _validate_table_size(file.metadata.num_rows, len(names))
        columns = [column.to_pylist() for column in file.read(names).columns]
    rows = [list(map(format_cell, row)) for row in zip(*columns, strict=True)]
    return _build_table([names, *rows])._replace(has_header=True)

"""Tests parsing table files in each format and encoding."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hopejax.data.formats.label_tables.parsing import decode_text
from hopejax.data.formats.locate import locate_dataset
from hopejax.errors import HopejaxError
from tests.helpers.datasets import write_files
from tests.helpers.label_tables import (
    CLASS_NAMES,
    IMAGE,
    ROWS,
    TRAIN_LABELS,
    create_flat_images,
    create_labeled_files,
    encode_json_lines,
    encode_table,
)


@pytest.mark.parametrize(
    "content",
    [
        encode_table(ROWS),
        encode_table(ROWS, header=None),
        encode_table(ROWS, header=("id", "breed")),
        encode_table(ROWS, delimiter=";", newline="\r\n", encoding="cp1252", preamble="sep=;\r\n"),
        encode_table(ROWS, delimiter="\t", encoding="utf-16"),
        encode_table(ROWS, newline="\r", encoding="utf-8-sig", preamble="Pets,2026\r,\r"),
        encode_table([*ROWS[:3], ["", ""], *ROWS[3:], ["gone.png", "café"], ROWS[0]]),
        encode_table([["gone.png", "café"], *ROWS]),
        encode_table([["-", "-"], *ROWS]),
        encode_table([[f" {file_name} ", f"{name} "] for file_name, name in ROWS], delimiter=";"),
        encode_table([[f"{int(file_name[:3])}.0", name] for file_name, name in ROWS]),
        encode_table([[f"C:\\pets\\TRAIN\\{file_name}", name] for file_name, name in ROWS]),
        encode_table(
            [[7 - index, file_name[:3], name] for index, (file_name, name) in enumerate(ROWS)],
            ("", "id", "y"),
        ),
        encode_table(
            [[index % 2, *row, index % 3] for index, row in enumerate(ROWS)],
            ("ClassId", "f", "Class", "x"),
        ),
    ],
    ids=range(14),
)
def test_read_table_with_any_spreadsheet_dialect_returns_same_labels(label_reader, content):
    submission = encode_table([[file_name, "café"] for file_name, _ in ROWS])
    files = {"train.csv": content, "sample_submission.csv": submission, "README.txt": b"a, b\n"}
    assert label_reader(create_flat_images("train", "test") | files) == [TRAIN_LABELS, None]


def test_normalize_cell_with_thousands_separator_keeps_value(label_reader):
    rows = [[file_name, ("1", "1,000")[index % 2]] for index, (file_name, _) in enumerate(ROWS)]
    train, _ = label_reader(create_flat_images("train") | {"train.csv": encode_table(rows)})
    assert set(train.values()) == {"1", "1,000"}


def test_normalize_cell_with_integer_variants_gives_numerically_sorted_classes(tmp_path):
    rows = [
        [file_name, (10, "2,0", "1.0E+01", "\uff12")[index % 4]]
        for index, (file_name, _) in enumerate(ROWS)
    ]
    dataset = locate_dataset(
        write_files(tmp_path, create_flat_images("train") | {"train.csv": encode_table(rows)}), ""
    )
    assert dataset.class_names == ("2", "10") and np.bincount(dataset.train.labels).tolist() == [
        4,
        4,
    ]


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        (["猫", "狗"], "utf-8"),
        (["é", "ü"], "utf-8"),
        (["Käse", "men\u2019s"], "cp1252"),
        (["кошка", "собака"], "cp1251"),
        (["ねこ", "いぬ"], "cp932"),
    ],
)
def test_read_table_in_any_encoding_keeps_class_names(label_reader, names, encoding):
    train, _ = label_reader(create_labeled_files(names * 10, encoding=encoding))
    assert set(train.values()) == set(names)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.text(st.characters(categories=["L"]), min_size=1), min_size=1))
def test_decode_text_with_utf8_round_trips(names):
    text = "".join(f"{index}.png,{name}\n" for index, name in enumerate(names))
    assert decode_text(text.encode()) == text


def test_decode_text_with_late_non_ascii_character_round_trips():
    text = "0.png,cat\n" * 30_000 + "1.png,猫\n"
    assert decode_text(text.encode()) == text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.txt", "".join(f"{file_name} {name}\n" for file_name, name in ROWS)),
        (
            "train.lst",
            "file label\r\n" + "".join(f" {file_name}   {name}\r\n" for file_name, name in ROWS),
        ),
        (
            "train.txt",
            "# id class\n" + "".join(f"{file_name[:3]} {name}\n" for file_name, name in ROWS),
        ),
        ("labels.txt", "".join(f"train/{file_name} {name} train\n" for file_name, name in ROWS)),
        ("train.csv", "".join(f'"{file_name}" "{name}"\n' for file_name, name in ROWS)),
        ("train.txt", encode_table(ROWS).decode()),
        (
            "train.jsonl",
            encode_json_lines({"file_name": path, "label": name} for path, name in ROWS).decode(),
        ),
        (
            "a.ndjson",
            encode_json_lines(
                {"labels": [name], "box": [1, 2], "f": path} for path, name in ROWS
            ).decode(),
        ),
        (
            "a.csv",
            encode_table(
                [[path, 1 - index % 2, index % 2] for index, (path, _) in enumerate(ROWS)],
                ("f", *CLASS_NAMES),
            ).decode(),
        ),
    ],
    ids=range(9),
)
def test_read_table_in_any_annotation_format_returns_same_labels(label_reader, name, content):
    assert label_reader(create_flat_images("train") | {name: content.encode()}) == [
        TRAIN_LABELS,
        None,
    ]


def test_read_table_with_spaces_in_paths_keeps_them(label_reader):
    expected = {f"images/my image {index}.png": str(index % 2) for index in range(4)}
    lines = "".join(f"{path} {label}\n" for path, label in expected.items())
    assert label_reader(dict.fromkeys(expected, IMAGE) | {"a.txt": lines.encode()}) == [
        expected,
        None,
    ]


def test_space_separated_list_with_several_text_columns_raises(tmp_path):
    rows = [[name, ("cat", "dog")[index % 2], 5] for index, (name, _) in enumerate(ROWS)]
    table = encode_table(rows, header=("file", "class", "age"), delimiter=" ")
    root = write_files(tmp_path, create_flat_images("images") | {"labels.txt": table})
    with pytest.raises(HopejaxError, match="'file class age' may name several columns"):
        locate_dataset(root, "", "")

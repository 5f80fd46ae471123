"""Tests the splits that lists of file names define."""

import pytest

from tests.helpers.datasets import create_class_files
from tests.helpers.label_tables import (
    ROWS,
    TRAIN_LABELS,
    create_flat_images,
    encode_table,
    get_directory_labels,
)


def test_apply_split_lists_with_ids_of_training_images_defines_no_split(label_reader):
    files = create_flat_images("train") | {
        "labels.csv": encode_table(ROWS),
        "test.csv": b"id\n000\n001\n",
    }
    assert label_reader(files) == [TRAIN_LABELS, None]


@pytest.mark.parametrize(
    ("train_list", "test_list"),
    [
        (b"cat/0\ncat/1\ndog/0\ndog/1\n", b"cat/2\ndog/2\n"),
        (b"", b"1 cat/2.png\n2 dog/2.png\n"),
    ],
)
def test_apply_split_lists_with_test_list_defines_test_split(label_reader, train_list, test_list):
    files = create_class_files("images/") | {
        "meta/train.txt": train_list,
        "meta/test.txt": test_list,
    }
    labels = {path: path[7:10] for path in create_class_files("images/")}
    test = {path: name for path, name in labels.items() if path.endswith("2.png")}
    assert label_reader(files) == [{path: labels[path] for path in labels.keys() - test}, test]
    assert label_reader(files, "+ignore_splits") == [labels, None]


@pytest.mark.parametrize(
    "lists",
    [
        {"test_errors.txt": b"cat/2.png\n"},
        {"train1.txt": b"cat/0\n", "test1.txt": b"cat/1\n", "train2.txt": b"cat/1\n"},
    ],
)
def test_apply_split_lists_with_unrelated_or_overlapping_lists_defines_no_split(
    label_reader, lists
):
    assert label_reader(create_class_files() | lists) == [
        get_directory_labels(create_class_files()),
        None,
    ]

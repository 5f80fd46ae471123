"""Tests selecting the label and split columns of a table."""

import numpy as np
import pytest

from hopejax.errors import HopejaxError
from tests.helpers.label_tables import (
    CLASS_NAMES,
    ROWS,
    TRAIN_LABELS,
    create_flat_images,
    create_labeled_files,
    encode_table,
)


@pytest.mark.parametrize(
    ("headings", "train_cells", "test_cells"),
    [
        (["is_valid"], ["False"], ["True"]),
        (["is_val"], ["NaN"], ["1.0"]),
        (["isTest"], ["no"], ["yes"]),
        (["is_training_image"], ["1"], ["0"]),
        (["train", "val"], ["TRUE", "FALSE"], ["FALSE", "TRUE"]),
    ],
)
def test_select_split_flags_with_boolean_columns_defines_splits(
    label_reader, headings, train_cells, test_cells
):
    rows = [row + train_cells for row in ROWS[:6]] + [row + test_cells for row in ROWS[6:]]
    files = create_flat_images("images") | {
        "labels.csv": encode_table(rows, ("file", "label", *headings))
    }
    train, test = (
        {f"images/{file_name}": name for file_name, name in part} for part in (ROWS[:6], ROWS[6:])
    )
    assert label_reader(files) == [train, test]
    assert label_reader(files, "label+ignore_splits") == [train | test, None]


def test_select_labels_with_single_column_named_like_split_selects_it(label_reader):
    train, test = label_reader(create_labeled_files([0, 1] * 4, header=("file", "is_valid")))
    assert (set(train.values()), test) == ({"0", "1"}, None)


@pytest.mark.parametrize(
    ("header", "classes"),
    [(("file", "bus", "train", "car", "Unlabeled"), ["bus", "train", "car"]), (None, list("0123"))],
)
def test_select_labels_with_one_hot_columns_uses_headings_as_classes(label_reader, header, classes):
    rows = [
        [file_name, *np.eye(8, 4, dtype=int)[index]] for index, (file_name, _) in enumerate(ROWS)
    ]
    train, test = label_reader(
        create_flat_images("train") | {"train.csv": encode_table(rows, header)}
    )
    assert (train, test) == (
        {f"train/{index:03}.png": name for index, name in enumerate(classes)},
        None,
    )


def test_select_labels_with_one_hot_and_category_columns_requires_labels_option(label_reader):
    rows = [
        [file_name, 1 - index % 2, index % 2, index // 4 + 5]
        for index, (file_name, _) in enumerate(ROWS)
    ]
    files = create_flat_images("train") | {
        "train.csv": encode_table(rows, ("file", *CLASS_NAMES, "site"))
    }
    with pytest.raises(HopejaxError, match="labels=NAME"):
        label_reader(files)
    assert label_reader(files, "one_hot") == [TRAIN_LABELS, None]


@pytest.mark.parametrize(
    ("heading", "values", "message"),
    [
        ("split", [0, 1, 2], "'split' of .* train, val or test"),
        ("set", ["train", "holdout"], "got 'holdout'"),
        ("is_valid", [1, 1, 0], "may mean validity"),
        ("is_test", [0, 1, "maybe"], "true or false, got 'maybe'"),
    ],
)
def test_validate_splits_with_invalid_split_column_raises(label_reader, heading, values, message):
    rows = [[*row, values[index % len(values)]] for index, row in enumerate(ROWS)]
    content = encode_table(rows, ("file", "label", heading))
    with pytest.raises(HopejaxError, match=message):
        label_reader(create_flat_images("images") | {"a.csv": content})

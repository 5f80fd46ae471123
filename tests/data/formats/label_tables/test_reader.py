"""Tests merging label tables, and choosing between them and class directories."""

import pyarrow.parquet
import pytest

from hopejax.errors import HopejaxError
from tests.helpers.datasets import create_class_files
from tests.helpers.label_tables import (
    CLASS_NAMES,
    IMAGE,
    ROWS,
    TRAIN_LABELS,
    create_flat_images,
    encode_table,
    get_directory_labels,
)


def test_read_tables_with_metadata_file_per_split_labels_both_splits(label_reader, tmp_path):
    (tmp_path / "test").mkdir()
    rows = [
        {"file_name": file_name, "label": CLASS_NAMES[0], "boxes": [1]} for file_name, _ in ROWS
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "test/metadata.parquet")
    train, test = label_reader(
        create_flat_images("train", "test") | {"train/metadata.csv": encode_table(ROWS)}
    )
    assert (train, test) == (
        TRAIN_LABELS,
        {f"test/{file_name}": CLASS_NAMES[0] for file_name, _ in ROWS},
    )


@pytest.mark.parametrize(
    "tables",
    [
        {"train.csv": encode_table(ROWS[:6]), "meta/valLabels.csv": encode_table(ROWS[6:])},
        {
            "all.tsv": encode_table(
                [
                    [*row, split]
                    for row, split in zip(ROWS, ["", *["train"] * 5, "Test", "test"], strict=True)
                ],
                ("file", "kind", "set"),
                "\t",
            )
        },
    ],
)
def test_read_tables_with_split_names_divides_one_directory(label_reader, tables):
    expected = [
        {f"images/{file_name}": name for file_name, name in rows} for rows in (ROWS[:6], ROWS[6:])
    ]
    assert label_reader(create_flat_images("images") | tables) == expected


def test_read_tables_with_only_validation_table_keeps_train_directories(label_reader):
    wordnet_ids = ("n01443537", "n01629819")
    rows = [
        [file_name, wordnet_ids[index % 2], 0, 0, 7, index]
        for index, (file_name, _) in enumerate(ROWS)
    ]
    files = create_flat_images(
        *(f"train/{name}/images" for name in wordnet_ids), "val/images", "test/images"
    )
    files["val/val_annotations.txt"] = encode_table(rows, None, "\t")
    files["words.txt"] = encode_table([[name, "a fish"] for name in wordnet_ids], None, "\t")
    train, test = label_reader(files)
    assert len(train) == 16 and test == {f"val/images/{row[0]}": row[1] for row in rows}


def test_read_tables_with_other_attribute_tables_ignores_them(label_reader):
    sex_table = encode_table(
        [[file_name, CLASS_NAMES[0]] for file_name, _ in ROWS], ("image", "sex")
    )
    files = create_flat_images("train", "test") | {
        "train.csv": encode_table(ROWS),
        "test.csv": sex_table,
        "more.csv": sex_table,
    }
    assert label_reader(files) == [TRAIN_LABELS, None]
    with pytest.raises(HopejaxError, match="NAME: 'breed', 'sex'"):
        label_reader(files | {"train.csv": encode_table(ROWS, ("image", "breed"))})


@pytest.mark.parametrize(
    "rows",
    [
        [[f"cat/{index}.png", f"caption {index}"] for index in range(3)],
        [[0, "cat"], [1, "dog"]],
        [[f"{name}/{index}.png", name.upper()] for name in ("cat", "dog") for index in range(3)],
    ],
)
def test_read_tables_with_redundant_table_keeps_directory_classes(label_reader, rows):
    header = ("file", "text" if "caption" in rows[0][1] else "label")
    train, _ = label_reader(create_class_files() | {"notes.csv": encode_table(rows, header)})
    assert train == get_directory_labels(create_class_files())


def test_read_tables_with_labels_option_selects_column_or_directories(label_reader):
    rows = [[name, "ab"[index % 2], index % 3] for index, name in enumerate(create_class_files())]
    files = create_class_files() | {"all.csv": encode_table(rows, ("file", "label", "age"))}
    with pytest.raises(HopejaxError, match=r"disagree.*labels=folders"):
        label_reader(files)
    assert label_reader(files, "Age")[0] == {name: str(age) for name, _, age in rows}
    assert label_reader(files, "folders")[0] == get_directory_labels(create_class_files())
    with pytest.raises(HopejaxError, match=r"no column 'aeg'.*'label', 'age'"):
        label_reader(files, "aeg")


def test_read_tables_with_train_list_overrides_directories(label_reader):
    images = create_class_files(classes=("camera_a", "camera_b"))
    expected = {path: str(index % 3) for index, path in enumerate(images)}
    lines = "".join(f"{path} {label}\n" for path, label in expected.items()).encode()
    assert label_reader(images | {"meta/train.txt": lines})[0] == expected
    assert label_reader(images | {"meta/train.txt": lines}, "folders")[0] == get_directory_labels(
        images
    )


def test_read_tables_with_conflicting_list_requires_labels_option(label_reader):
    expected = {"cat/0.png": "a", "cat/1.png": "b", "cat/2.png": "b"}
    files = create_class_files(count=9) | {"labels.txt": b"cat/0.png a\ncat/1.png b\ncat/2.png b\n"}
    with pytest.raises(HopejaxError, match=r"disagree.*labels=table"):
        label_reader(files)
    assert label_reader(files, "table")[0] == expected


@pytest.mark.parametrize("test_directory", ["val/{}/", "val/{}_"])
def test_read_tables_with_consistent_lists_keeps_directory_names(label_reader, test_directory):
    names = ("dog", "cat")
    expected = [
        {f"train/{name}/{index}.png": name for name in names for index in range(2)},
        {f"{test_directory.format(name)}9.png": name for name in names},
    ]
    files = {path: IMAGE for labels in expected for path in labels}
    for split, labels in zip(("train", "val"), expected, strict=True):
        lines = (f"{path} {names.index(name)}\n" for path, name in labels.items())
        files[f"meta/{split}.txt"] = "".join(lines).encode()
    assert label_reader(files) == expected


def test_read_tables_with_list_beside_table_uses_table_labels(label_reader):
    lines = "".join(
        f"{file_name} {index % 2}\n" for index, (file_name, _) in enumerate(ROWS)
    ).encode()
    files = create_flat_images("train") | {
        "labels.csv": encode_table(ROWS, ("id", "breed")),
        "train.txt": lines,
    }
    assert label_reader(files) == [TRAIN_LABELS, None]


def test_read_tables_with_prose_and_sidecar_files_ignores_them(label_reader):
    images = {f"{name}/{index}.png": IMAGE for index, name in enumerate(["cat", "dog"] * 3)}
    text_files = {
        "README.txt": b"Steps\n1 run\n2 run\nThen wait.\nThat is all.\n",
        "classes.txt": b"0 dog\n1 cat\n",
        "labels/3.txt": b"0 7 7\n1 7 7\n2 7 7\n",
    }
    assert label_reader(images | text_files) == [get_directory_labels(images), None]


def test_validate_labels_with_malformed_table_beside_directories_raises(label_reader):
    rows = "".join(f"{path},oak, {path[4]}\n" for path in create_class_files())
    with pytest.raises(HopejaxError, match="has 3 cells, expected 2"):
        label_reader(create_class_files() | {"labels.csv": f"file,label\n{rows}".encode()})


def test_read_tables_without_usable_table_reports_table_with_candidate_columns(label_reader):
    files = {
        "a.csv": encode_table([[file_name] for file_name, _ in ROWS], ("id",)),
        "b.csv": encode_table([[*row, 5] for row in ROWS], ("id", "dx", "age")),
    }
    with pytest.raises(HopejaxError, match=r"b\.csv has no unambiguous label column"):
        label_reader(create_flat_images("images") | files)

"""Tests resolving table cells to image files."""

import pytest

from hopejax.data.formats.label_tables.image_index import ImageIndex
from tests.helpers.datasets import create_class_files, write_files
from tests.helpers.label_tables import (
    CLASS_NAMES,
    IMAGE,
    ROWS,
    TRAIN_LABELS,
    create_flat_images,
    encode_table,
)


def test_image_index_with_class_named_train_assigns_no_split(label_reader):
    images = create_class_files(classes=("bus", "car", "train"))
    expected = {path: "ab"[index % 2] for index, path in enumerate(images)}
    files = images | {"all.csv": encode_table(list(expected.items()), ("file", "color"))}
    assert label_reader(files, "color") == [expected, None]


@pytest.mark.parametrize(
    "template",
    [
        "/data/upload/1/my%20image_{}.png",
        "/data/upload/1/0a1b2c3d-my%20image_{}.png",
        "/data/local-files/?d=pets%2Fimages%2Fmy+image_{}.png",
        "https://example.com/bucket/my%20image_{}.png?signature=a/b",
        "s3://bucket/raw/my image_{}.png",
        "D:\\export\\my image_{}.png",
        "old_name/my image_{}.png",
    ],
)
def test_image_index_with_paths_from_another_machine_matches_by_name(label_reader, template):
    rows = [[index, CLASS_NAMES[index % 2], template.format(index)] for index in range(4)]
    expected = {f"images/my image_{index}.png": CLASS_NAMES[index % 2] for index in range(4)}
    files = dict.fromkeys(expected, IMAGE) | {
        "a.csv": encode_table(rows, ("id", "choice", "image"))
    }
    assert label_reader(files, "choice") == [expected, None]


@pytest.mark.parametrize(
    "files",
    [
        {
            "train.csv": encode_table(
                [[f"/set/train/{path}", name] for path, name in ROWS] + [["/set/x/000.png", "c"]]
            )
        },
        {
            "train.csv": encode_table(ROWS),
            "test.csv": encode_table([[f"/set/test/{path}", name] for path, name in ROWS]),
        },
    ],
)
def test_find_moved_matches_with_deleted_file_matches_no_other_image(label_reader, files):
    assert label_reader(create_flat_images("train") | files) == [TRAIN_LABELS, None]


def test_find_matches_with_many_equal_names_finds_each_image(tmp_path):
    directories = ["", "a/", "a/b/", "a b/", "b/a/", "c/", "c/b/", "d/e/f/"]
    paths = [f"{directory}{name}.png" for directory in directories for name in "xy"]
    write_files(tmp_path, dict.fromkeys(paths, IMAGE))
    index = ImageIndex(tmp_path)
    assert [index.find_matches(path, "", None) for path in paths] == [[path] for path in paths]

"""Tests labeling images by the names of their directories."""

import os

import numpy as np
import pytest

from hopejax.data import open_dataset
from tests.helpers.datasets import assert_same_data, create_class_files, write_files
from tests.helpers.formats import create_directory_tree

TRAIN_FILES = create_class_files("train/")
TEST_FILES = create_class_files("test/", count=2, seed=1)
IMAGE = TRAIN_FILES["train/cat/0.png"]


def test_scan_with_hidden_and_system_files_ignores_them(dataset_factory):
    ignored_files = {
        f"{directory}{name}": IMAGE if name.endswith(".png") else b"\0\5\26\7"
        for directory in ("", "train/", "train/cat/", "test/")
        for name in (
            ".ipynb_checkpoints/0.png",
            "__MACOSX/0.png",
            "@eaDir/0.png/thumb.png",
            ".DS_Store",
            "._a.JPEG",
            "notes.txt",
            "Thumbs.db",
            "desktop.ini",
        )
    }
    dataset = dataset_factory(TRAIN_FILES | TEST_FILES | ignored_files)
    expected = dataset_factory(TRAIN_FILES | TEST_FILES)
    assert_same_data(dataset, expected)
    assert (dataset.fingerprint, dataset.notes) == (expected.fingerprint, ())


def test_scan_with_skipped_files_adds_notes(dataset_factory):
    skipped_files = {"train/ant/a.txt": b"", "train/loose.png": IMAGE, "train/cat/a.cr3": b"raw"}
    dataset = dataset_factory(
        TRAIN_FILES | TEST_FILES | skipped_files | create_class_files("val/", seed=2)
    )
    assert_same_data(dataset, dataset_factory(TRAIN_FILES | TEST_FILES))
    for name in ("ant'", "loose.png", "a.cr3", "'val'"):
        assert name in " ".join(dataset.notes)


def test_decode_class_name_with_legacy_encoding_escapes_bytes(dataset_factory):
    dataset = dataset_factory(create_class_files(classes=[os.fsdecode(b"caf\xe9"), "tea"]))
    assert [name.encode() for name in dataset.class_names] == [rb"caf\xe9", b"tea"]


def test_scan_with_nested_and_linked_images_assigns_top_level_class(tmp_path):
    write_files(tmp_path, TRAIN_FILES | TEST_FILES | {"elsewhere/more/0.png": IMAGE})
    (tmp_path / "train/dog/linked").symlink_to(tmp_path / "elsewhere")
    assert open_dataset(str(tmp_path), workers=0).train.labels.tolist() == [0, 0, 0, 1, 1, 1, 1]


@pytest.mark.parametrize("name", ["no_label", "Unlabeled", "not annotated"])
def test_scan_with_unlabeled_directory_skips_it(dataset_factory, name):
    files = TRAIN_FILES | TEST_FILES | create_directory_tree(f"train/{name}", f"test/{name}")
    dataset = dataset_factory(files)
    assert dataset.fingerprint == dataset_factory(TRAIN_FILES | TEST_FILES).fingerprint
    assert name in dataset.notes[0]
    assert name in dataset_factory(files, labels="folders").class_names


def test_scan_with_other_label_directories_keeps_no_label_class(dataset_factory):
    names = ("crooked_label", "good", "no_label")
    assert dataset_factory(create_directory_tree(*names)).class_names == names


def test_scan_with_subfolders_option_merges_classes_by_name(dataset_factory):
    dataset = dataset_factory(
        create_directory_tree("art/cat", "art/dog", "photo/cat"), labels="subfolders"
    )
    labels = [*dataset.train.labels, *dataset.test.labels]
    assert (dataset.class_names, np.bincount(labels).tolist()) == (("cat", "dog"), [4, 2])

"""Tests the detection of splits and wrapper directories."""

import pytest

from tests.helpers.datasets import assert_same_data, create_class_files

TRAIN_FILES = create_class_files("train/")
TEST_FILES = create_class_files("test/", count=2, seed=1)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Train/", "TEST/"),
        ("training/", "Validation/"),
        ("train/", "val/"),
        ("train/", "valid/"),
        ("training_set/", "test_set/"),
        ("Train Images/", "Testing Data/"),
        ("train_v2/", "test_v2/"),
        ("seg_train/seg_train/", "seg_test/seg_test/"),
        ("archive [1]/pets/train/", "archive [1]/pets/eval/"),
    ],
)
def test_find_train_directory_with_synonyms_and_wrappers_finds_splits(dataset_factory, train, test):
    dataset = dataset_factory(create_class_files(train) | create_class_files(test, count=2, seed=1))
    assert_same_data(dataset, dataset_factory(TRAIN_FILES | TEST_FILES))


def test_find_train_directory_with_class_named_train_keeps_class(dataset_factory):
    names = ("bus", "steam train", "test", "train")
    assert dataset_factory(create_class_files(classes=names)).class_names == names


def test_find_content_root_with_annotation_directories_selects_images(dataset_factory):
    annotation_files = {"meta/train.txt": b"cat/0", "boxes/cat/0.xml": b"", "README": b"Pets"}
    assert_same_data(
        dataset_factory(create_class_files("images/") | annotation_files),
        dataset_factory(create_class_files()),
    )

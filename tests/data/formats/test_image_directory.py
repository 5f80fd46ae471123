"""Tests opening a directory of image files."""

import unicodedata

import numpy as np
import pytest

from hopejax.data import ArraySplit, StreamedSplit
from hopejax.errors import HopejaxError
from tests.helpers.datasets import (
    assert_same_data,
    create_class_files,
    create_smooth_image,
    read_full_batch,
)

TRAIN_FILES = create_class_files("train/")
TEST_FILES = create_class_files("test/", count=2, seed=1)
IMAGE = TRAIN_FILES["train/cat/0.png"]


def test_open_image_directory_with_splits_returns_images_and_labels(dataset_factory):
    dataset = dataset_factory(TRAIN_FILES | TEST_FILES)
    assert (dataset.class_names, dataset.image_shape, dataset.notes) == (
        ("cat", "dog"),
        (32, 32, 3),
        (),
    )
    assert dataset.train.labels.tolist() == [0, 0, 0, 1, 1, 1]
    assert dataset.test.labels.tolist() == [0, 0, 1, 1]
    np.testing.assert_array_equal(dataset.train.images[4], create_smooth_image((0, 1, 1), 32, 32))


def test_open_image_directory_with_changed_data_changes_fingerprint(dataset_factory):
    datasets = [
        dataset_factory(TRAIN_FILES | TEST_FILES),
        dataset_factory(TRAIN_FILES | TEST_FILES | {"train/dog/9.png": IMAGE}),
        dataset_factory(create_class_files("train/", seed=5) | TEST_FILES),
        dataset_factory(
            TRAIN_FILES
            | {name.replace("dog/0", "cat/9"): image for name, image in TEST_FILES.items()}
        ),
        dataset_factory(TRAIN_FILES | TEST_FILES, validation=0.3),
    ]
    assert len({dataset.fingerprint for dataset in datasets}) == len(datasets)


def test_open_test_split_with_missing_class_keeps_train_labels(dataset_factory):
    dataset = dataset_factory(TRAIN_FILES | create_class_files("test/", ["dog"], seed=1))
    assert dataset.test.labels.tolist() == [1, 1, 1]


def test_open_test_split_with_other_case_or_normal_form_matches_classes(dataset_factory):
    names = ["café", "кошка", "猫"]
    variants = [unicodedata.normalize("NFD", "café"), "Кошка", "猫"]
    dataset = dataset_factory(
        create_class_files("train/", names, 1) | create_class_files("test/", variants, 1, 1)
    )
    assert dataset.class_names == tuple(names)
    assert_same_data(
        dataset,
        dataset_factory(
            create_class_files("train/", names, 1) | create_class_files("test/", names, 1, 1)
        ),
    )


@pytest.mark.parametrize(
    ("prefix", "unlabeled_path"),
    [("", ""), ("train/", "test/0.png"), ("train/", "test/images/0.png")],
)
def test_open_image_directory_without_test_labels_holds_out_fraction(
    dataset_factory, prefix, unlabeled_path
):
    dataset = dataset_factory(
        create_class_files(prefix, count=20) | ({unlabeled_path: IMAGE} if unlabeled_path else {})
    )
    assert 1 <= len(dataset.test) <= 10
    assert len({image.tobytes() for image in [*dataset.train.images, *dataset.test.images]}) == 40
    assert f"{len(dataset.test)} of the 40 training images are held out" in dataset.notes[-1]


def test_open_image_directory_with_large_holdout_keeps_one_image_per_class(dataset_factory):
    # With the same seed, the ant would duplicate a cat, which would then also stay in training.
    dataset = dataset_factory(
        create_class_files(classes=["ant"], count=1, seed=1) | create_class_files(),
        validation=0.9999,
    )
    assert dataset.train.labels.tolist() == [0, 1, 2]


def test_open_image_directory_over_memory_budget_streams_same_images(dataset_factory, monkeypatch):
    in_memory = dataset_factory(TRAIN_FILES | TEST_FILES, image_size=20, validation=0.3)
    monkeypatch.setattr("hopejax.data.dataset.MEMORY_BUDGET", 1000)
    streamed = dataset_factory(TRAIN_FILES | TEST_FILES, image_size=20, validation=0.3)
    assert isinstance(in_memory.train, ArraySplit) and isinstance(streamed.train, StreamedSplit)
    assert_same_data(in_memory, streamed)
    assert (
        read_full_batch(streamed.train, crop_seed=(1, 2), workers=0).images
        == in_memory.train.images
    ).all()


def test_open_image_directory_with_unreadable_files_logs_and_skips_them(dataset_factory, caplog):
    dataset = dataset_factory(
        TRAIN_FILES | TEST_FILES | {"train/cat/00.png": b"", "test/dog/half.png": IMAGE[:200]}
    )
    assert "00.png: the file is empty" in caplog.text and "half.png" in caplog.text
    assert_same_data(dataset, dataset_factory(TRAIN_FILES | TEST_FILES))


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a.txt": b""}, {}, "two class directories with images, got none"),
        ({"train/0.png": IMAGE, "test/0.png": IMAGE}, {}, "train must have at least two class"),
        (create_class_files(classes=["cat"]), {}, "two class directories with images, got 'cat'"),
        (create_class_files(count=1), {}, "no class has more than one image"),
        (
            TRAIN_FILES | create_class_files("test/", ["cat", "cow"]),
            {},
            "no training images: 'cow'",
        ),
        (TRAIN_FILES | create_class_files(), {}, "'cat', 'dog' are both in"),
        (TRAIN_FILES | create_class_files("train2/"), {}, "one training split, got 2"),
        (create_class_files(classes=["é", "e\u0301"]), {}, "one directory per class, got two"),
        (dict.fromkeys(TRAIN_FILES, b"") | TEST_FILES, {}, "too many images are unreadable"),
        (TRAIN_FILES, {"validation": 10}, r"validation must be in \[0, 1\), got 10"),
        (TRAIN_FILES, {"image_size": 0}, "image_size must be >= 1, got 0"),
        (TRAIN_FILES, {"resize_size": 16}, ">= image_size=32, got 16"),
    ],
)
def test_open_image_directory_with_invalid_input_raises_with_cause(
    dataset_factory, files, options, message
):
    with pytest.raises(HopejaxError, match=message):
        dataset_factory(files, **options)

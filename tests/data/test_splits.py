"""Tests that batches depend only on the indices and the crop seed."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from hopejax.data import ArraySplit, StreamedSplit, from_arrays, open_dataset, read_image
from hopejax.data.decoding.preprocess import Preprocessor
from hopejax.data.image_keys import read_keys
from hopejax.data.sources import ArraySource
from hopejax.errors import HopejaxError
from tests.helpers.datasets import (
    assert_same_batches,
    create_class_files,
    read_full_batch,
    write_files,
)

pytestmark = pytest.mark.slow

FILES = create_class_files("train/", count=10) | create_class_files("test/", count=1, seed=1)


def open_streamed_split(root, files=FILES):
    return open_dataset(write_files(root, files), image_size=24, resize_size=32).train


class CoordinateSource:
    """Stores each pixel's coordinates. Every `corrupt_interval`-th record is an empty file."""

    labels = None
    image = np.indices((16, 20), np.uint8)[[0, 1, 1]].transpose(1, 2, 0)

    def __init__(self, corrupt_interval=0):
        self.corrupt_interval = corrupt_interval

    def __len__(self):
        return 100_000

    def read_record(self, index):
        if self.corrupt_interval and index % self.corrupt_interval == 0:
            return b"", index
        return self.image, index

    def describe_record(self, index):
        return f"record {index}"


def create_coordinate_split(corrupt_interval=0):
    return StreamedSplit(CoordinateSource(corrupt_interval), Preprocessor((14, 14, 3), 16))


@pytest.mark.parametrize("resize_size", [0, 32])
def test_batches_padding_is_zero_and_invalid(tmp_path, resize_size):
    split = open_dataset(write_files(tmp_path, FILES), resize_size=resize_size).train
    first, padding = split.batches(np.array([[19, -1, 0], [-1, -1, -1]]))
    assert (first.labels.tolist(), first.valid.tolist()) == ([1, 0, 0], [True, False, True])
    assert [field.dtype for field in first] == [np.uint8, np.int32, bool]
    np.testing.assert_array_equal(first.images[0], Image.open(tmp_path / "train/dog/9.png"))
    assert not first.images[1].any() and not any(field.any() for field in padding)


@pytest.mark.parametrize("workers", [1, None])
def test_batches_with_workers_equal_in_process_batches(tmp_path, workers):
    """Reads more batches than there are buffer slots, with two tasks per batch."""
    split = open_streamed_split(tmp_path, FILES | {"train/cat/3.png": b""})
    indices = np.random.default_rng(0).integers(-1, 20, (20, 71))
    indices[2:][indices[2:] == 3] = 4
    options = {"training": True, "crop_seed": (1, 2)}
    expected = list(split.batches(indices, workers=0, **options))
    assert_same_batches(list(split.batches(indices, workers=workers, **options)), expected)


def test_batches_crops_and_fallbacks_match_earlier_versions():
    (batch,) = create_coordinate_split(corrupt_interval=7).batches(
        np.arange(6, 11)[None], training=True, crop_seed=(1, 2)
    )
    assert batch.labels.tolist() == [6, 96784, 8, 9, 10]
    assert batch.images[:, 0, 0, :2].tolist() == [[0, 0], [2, 14], [0, 4], [1, 18], [1, 5]]


def test_batches_random_crop_depends_only_on_seed_and_index(tmp_path):
    split = open_streamed_split(tmp_path)
    all_images = read_full_batch(split, crop_seed=(1, 2)).images
    (subset,) = split.batches(np.array([[17, 4]]), crop_seed=(np.int64(1), 2))
    np.testing.assert_array_equal(subset.images, all_images[[17, 4]])
    next_epoch = read_full_batch(split, crop_seed=(1, 3)).images
    assert (next_epoch != all_images).any(axis=(1, 2, 3)).sum() >= 18


def test_batches_random_crops_and_flips_are_uniform():
    (batch,) = create_coordinate_split().batches(np.arange(2100)[None], crop_seed=(0, 0), workers=0)
    top = batch.images[:, 0, 0, 0]
    first = batch.images[:, 0, 0, 1]
    last = batch.images[:, 0, -1, 1]
    _, counts = np.unique([top, np.minimum(first, last), first > last], axis=1, return_counts=True)
    assert len(counts) == 3 * 7 * 2 and counts.min() > 25 and counts.max() < 80


def test_batches_resized_crops_vary_in_size_and_depend_only_on_seed_and_index():
    split = create_coordinate_split()
    options = {"crop_seed": (0, 0), "min_crop_scale": 0.5, "workers": 0}
    (batch,) = split.batches(np.arange(200)[None], **options)
    extents = np.ptp(batch.images[..., :2], axis=(1, 2)) + 1.0
    scales = extents.prod(axis=1) / (16 * 20)
    assert 0.45 < scales.min() < 0.55 and scales.max() > 0.9
    is_flipped = batch.images[:, 0, 0, 1] > batch.images[:, 0, -1, 1]
    assert is_flipped.mean() == pytest.approx(0.5, abs=0.1)
    (subset,) = split.batches(np.array([[17, 4]]), **options)
    np.testing.assert_array_equal(subset.images, batch.images[[17, 4]])
    with pytest.raises(HopejaxError, match=r"min_crop_scale must be in \(0, 1\], got 0"):
        next(split.batches(np.array([[0]]), min_crop_scale=0))


def test_batches_center_crop_equals_read_image(tmp_path):
    evaluated = read_full_batch(open_streamed_split(tmp_path)).images[0]
    path = tmp_path / "train/cat/0.png"
    np.testing.assert_array_equal(evaluated, np.asarray(Image.open(path))[4:28, 4:28])
    np.testing.assert_array_equal(evaluated, read_image(path, (24, 24, 3), 32))


def test_batches_unreadable_image_is_logged_once_and_replaced_in_training(tmp_path, caplog):
    split = open_streamed_split(tmp_path)
    (tmp_path / "train/cat/3.png").unlink()
    evaluated = read_full_batch(split)
    training_batch = read_full_batch(split, training=True)
    assert np.flatnonzero(~evaluated.valid).tolist() == [3] and training_batch.valid.all()
    (fallback_index,) = np.flatnonzero(
        (evaluated.images == training_batch.images[3]).all(axis=(1, 2, 3))
    )
    assert fallback_index != 3 and training_batch.labels[3] == evaluated.labels[fallback_index]
    assert caplog.messages == [f"Skipping {tmp_path}/train/cat/3.png: No such file or directory"]


@pytest.mark.parametrize("training", [False, True])
def test_batches_unreadable_fraction_raises_only_above_limit(training):
    indices = np.arange(1000).reshape(20, 50)
    assert (
        len(list(create_coordinate_split(corrupt_interval=50).batches(indices, training=training)))
        == 20
    )
    with pytest.raises(HopejaxError, match=r"too many.*record 0: the file is empty"):
        list(create_coordinate_split(corrupt_interval=5).batches(indices, training=training))


def test_batches_in_new_process_imports_no_jax_or_tensorflow(tmp_path):
    script = """
import sys, numpy as np
from hopejax.data import open_dataset
next(open_dataset(sys.argv[1], resize_size=40).train.batches(np.array([[0, 1]])))
assert not {"jax", "tensorflow", "tensorflow_datasets"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, write_files(tmp_path, FILES)], check=True)


def hash_pixels(images, labels):
    return read_keys(ArraySource(images, labels), range(len(labels)))


def test_pixel_records_of_array_dataset_reuses_source_records():
    images = np.random.default_rng(0).integers(0, 256, (20, 4, 4, 3), np.uint8)
    images[0] = 0
    split = from_arrays((images, np.arange(20) % 2)).train
    assert split.pixel_records is split.records
    np.testing.assert_array_equal(split.pixel_records, hash_pixels(split.images, split.labels))


def test_pixel_records_of_image_files_hashes_decoded_pixels(tmp_path):
    split = open_dataset(write_files(tmp_path, FILES), image_size=8, workers=0).train
    np.testing.assert_array_equal(split.pixel_records, hash_pixels(split.images, split.labels))
    assert not np.isin(split.pixel_records["content"], split.keys).any()


def test_pixel_records_with_only_a_blank_image_unchanged_hashes_all_images():
    labels = np.zeros(2, np.int32)
    stored = np.stack([np.zeros((4, 9, 1), np.uint8), np.eye(4, 9, dtype=np.uint8)[..., None]])
    resized = np.stack([np.zeros((6, 6, 1), np.uint8), np.eye(6, dtype=np.uint8)[..., None]])
    split = ArraySplit(resized, labels, hash_pixels(stored, labels))
    np.testing.assert_array_equal(split.pixel_records, hash_pixels(resized, labels))

"""Tests resolving dataset names, and finding ImageNet in each format."""

import numpy as np
import pytest

from hopejax.data import open_dataset
from hopejax.data.formats import record_files, tar_archives
from hopejax.data.formats.locate import BUNDLED_FILE, locate_dataset
from hopejax.data.formats.tar_archives import TRAIN_TAR, VALIDATION_TAR
from hopejax.errors import HopejaxError
from tests.helpers.datasets import (
    assert_same_data,
    create_class_files,
    read_full_batch,
    write_files,
)
from tests.helpers.formats import create_webdataset_shard
from tests.helpers.imagenet import (
    FORMAT_WRITERS,
    LABELS,
    open_imagenet,
    write_class_directories,
    write_tars,
    write_webdataset,
)


@pytest.fixture(scope="module")
def reference_imagenet(tmp_path_factory):
    directory = tmp_path_factory.mktemp("imagenet")
    write_class_directories(directory)
    return open_imagenet(directory)


@pytest.mark.parametrize("name", ["cifar-10", "", "no/such/directory"])
def test_locate_dataset_with_unknown_name_lists_builtin_datasets(name):
    with pytest.raises(HopejaxError, match="cifar10, cifar100, imagenet2012"):
        open_dataset(name)


def test_bundled_dataset_with_validation_holds_out_fixed_subset():
    def sort_records(*splits):
        pairs = (pair for split in splits for pair in zip(split.images, split.labels, strict=True))
        return sorted((image.tobytes(), label) for image, label in pairs)

    full_dataset = open_dataset("fashion_mnist_subset", image_size=28)
    dataset = open_dataset("fashion_mnist_subset", image_size=28, validation=0.1)
    assert_same_data(dataset, open_dataset("fashion_mnist_subset", image_size=28, validation=0.1))
    assert sort_records(dataset.train, dataset.test) == sort_records(full_dataset.train)
    assert np.bincount(dataset.test.labels).tolist() == [65] * 10
    assert "Using a validation split" in dataset.notes[0]


def test_bundled_dataset_by_name_has_balanced_fashion_mnist_images():
    dataset = open_dataset("fashion_mnist_subset", image_size=28)
    assert dataset.image_shape == (28, 28, 1) and dataset.class_names[9] == "Ankle boot"
    assert np.bincount(dataset.train.labels).tolist() == [650] * 10
    assert np.bincount(dataset.test.labels).tolist() == [100] * 10
    # 0.286 is the mean of all of Fashion-MNIST.
    assert dataset.train.images.mean() / 255 == pytest.approx(0.286, abs=0.005)
    assert sum(path.stat().st_size for path in BUNDLED_FILE.parent.iterdir()) < 3_000_000


@pytest.mark.parametrize("file_format", FORMAT_WRITERS)
def test_locate_imagenet_in_any_format_returns_same_images_and_labels(
    tmp_path, file_format, reference_imagenet
):
    FORMAT_WRITERS[file_format](tmp_path)
    dataset = open_imagenet(tmp_path, workers=None)  # The source must be picklable.
    assert read_full_batch(dataset.train).labels.tolist() == [65, 65, 230, 230, 970, 970]
    assert read_full_batch(dataset.test).labels.tolist() == [65, 230, 970]
    assert_same_data(dataset, reference_imagenet)
    path_dataset = open_dataset(str(tmp_path), workers=0)
    assert [path_dataset.class_names[label] for label in path_dataset.test.labels] == list(LABELS)


def test_locate_imagenet_in_hub_directory_finds_webdataset(tmp_path):
    write_webdataset(tmp_path / "imagenet-1k-wds")
    batch = read_full_batch(open_imagenet(tmp_path).test, workers=0)
    assert batch.labels.tolist() == [65, 230, 970]


def test_locate_imagenet_with_missing_archives_raises_with_path(tmp_path):
    expected = f"{TRAIN_TAR} and {VALIDATION_TAR} .* {tmp_path}/downloads/manual"
    with pytest.raises(HopejaxError, match=expected):
        open_imagenet(tmp_path)
    write_tars(tmp_path)
    (tmp_path / VALIDATION_TAR).unlink()
    with pytest.raises(HopejaxError, match=f"{tmp_path / VALIDATION_TAR} is missing"):
        open_imagenet(tmp_path)


@pytest.mark.parametrize(
    ("file_format", "pattern"),
    [
        ("tars", "*train.tar"),
        ("tfrecord", "*train*1-of-*"),
        ("array_record", "*train*1-of-*"),
        ("webdataset", "*train-0001.tar"),
    ],
)
def test_locate_imagenet_with_file_truncated_after_indexing_raises(tmp_path, file_format, pattern):
    FORMAT_WRITERS[file_format](tmp_path)
    open_imagenet(tmp_path)
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(HopejaxError, match=f"{path} is .*truncated"):
        open_imagenet(tmp_path)


@pytest.mark.parametrize("file_format", ["tars", "tfrecord"])
def test_locate_imagenet_on_second_call_reuses_index(tmp_path, file_format, monkeypatch):
    FORMAT_WRITERS[file_format](tmp_path)
    first = open_imagenet(tmp_path)
    monkeypatch.delattr(record_files, "_scan_record_offsets")
    monkeypatch.delattr(tar_archives, "iterate_members")
    assert_same_data(open_imagenet(tmp_path), first)


def test_locate_dataset_with_archive_beside_class_directories_ignores_archive(tmp_path):
    write_files(tmp_path, create_class_files() | {"backup.tar": create_webdataset_shard([0, 1])})
    assert locate_dataset(str(tmp_path), "").class_names == ("cat", "dog")

"""Tests reading datasets that TFDS has prepared."""

import pytest

from hopejax.data import open_dataset
from hopejax.errors import HopejaxError
from tests.helpers.datasets import create_smooth_image, encode_image, write_files, write_tfds
from tests.helpers.imagenet import open_imagenet, write_tfds_records


def test_open_prepared_dataset_with_missing_shard_raises(tmp_path):
    next(write_tfds_records(tmp_path).glob("*train*")).unlink()
    with pytest.raises(HopejaxError, match="2 train shards, got 1"):
        open_imagenet(tmp_path)


def test_find_prepared_dataset_with_several_versions_selects_newest_complete(tmp_path):
    images = [(encode_image(create_smooth_image(index)), index % 2) for index in range(10)]
    directory = write_tfds(tmp_path, "beans", "tfrecord", ["well", "very ill"], {"train": images})
    for version in ("1.0.0", "incomplete.X_9.0.0"):
        write_files(directory.parent, {f"{version}/dataset_info.json": b"{}"})
    dataset = open_dataset("beans", data_dir=str(tmp_path), workers=0)
    assert (dataset.class_names, len(dataset.train) + len(dataset.test)) == (
        ("well", "very ill"),
        10,
    )


@pytest.mark.parametrize("name", ["beans", "beans:5.1.0", "beans/small"])
def test_open_prepared_dataset_with_config_and_withheld_labels_uses_val_split(tmp_path, name):
    images = [(encode_image(create_smooth_image(index)), index % 2) for index in range(12)]
    splits = {"train": images[:10], "validation": [(b"", -1)] * 2, "val": images[10:]}
    write_tfds(tmp_path / "beans", "small", "tfrecord", ["a", "b"], splits)
    write_files(tmp_path, {"beans/.config/metadata.json": b'{"default_config_name": "small"}'})
    dataset = open_dataset(name, data_dir=str(tmp_path), workers=0)
    assert (len(dataset.train), len(dataset.test), dataset.notes) == (
        10,
        2,
        ("Testing on the val split.",),
    )

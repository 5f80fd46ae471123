"""Tests opening Hugging Face's Parquet datasets."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet
import pytest

from hopejax.data import StreamedSplit, open_dataset
from hopejax.data.cache import get_cache_directory
from hopejax.data.decoding.preprocess import Preprocessor
from hopejax.data.formats.locate import locate_dataset
from hopejax.errors import HopejaxError
from tests.helpers.datasets import read_full_batch, write_files
from tests.helpers.formats import PARQUET_RECORDS, read_train_records, write_parquet_dataset
from tests.helpers.paths import FIXTURES_DIRECTORY


def write_text_table(path):
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"]}), path)


def write_image_table(path, images, **label_columns):
    features = {name: {"_type": "ClassLabel", "names": list("abc")} for name in label_columns}
    info = {"info": {"features": features | {"img": {"_type": "Image"}}}}
    table = pyarrow.table(
        {"img": images, **label_columns}, metadata={"huggingface": json.dumps(info)}
    )
    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(table, path)


def test_open_shards_with_datasets_library_output_returns_images():
    """The fixture, written by datasets 5.2.0, has three single-color images."""
    dataset = open_dataset(
        str(FIXTURES_DIRECTORY / "data/hub"), image_size=2, validation=0.3, workers=0
    )
    assert dataset.class_names == ("red", "blue")
    for split in (dataset.train, dataset.test):
        expected = np.uint8([[255, 0, 0], [0, 0, 255]])[split.labels]
        np.testing.assert_array_equal(split.images[:, 0, 0], expected)
    assert len(dataset.train) + len(dataset.test) == 3


def test_open_shards_with_null_image_logs_row(tmp_path, caplog):
    write_parquet_dataset(tmp_path, [*PARQUET_RECORDS[:3], (None, 0)], compression="none")
    split = StreamedSplit(locate_dataset(str(tmp_path), "").train, Preprocessor((32, 32, 3)))
    assert read_full_batch(split, workers=0).valid.tolist() == [1, 1, 1, 0]
    assert f"row 2 of {tmp_path}/data/train-00001-of-00002.parquet" in caplog.text


@pytest.mark.parametrize(
    ("corrupt_fn", "message"),
    [
        (Path.unlink, "must have 2 consecutively numbered shards .* got 1"),
        (lambda path: shutil.copy(path, path.with_stem(f"{path.stem}-0a1b")), "got 3 files"),
        (
            lambda path: path.write_bytes(path.read_bytes()[:-50]),
            "00001-of-00002.parquet is corrupt",
        ),
        (lambda path: path.write_text("version git-lfs\n"), "not yet downloaded"),
        (write_text_table, "must have one column with Hugging Face's Image feature"),
    ],
)
def test_open_shards_with_missing_or_invalid_shard_raises(tmp_path, corrupt_fn, message):
    corrupt_fn(write_parquet_dataset(tmp_path) / "data/train-00001-of-00002.parquet")
    with pytest.raises(HopejaxError, match=message):
        open_dataset(str(tmp_path))


def test_open_shards_with_label_out_of_range_raises(tmp_path):
    with pytest.raises(HopejaxError, match=r"in \[0, 2\), got 2"):
        open_dataset(
            str(write_parquet_dataset(tmp_path, [*PARQUET_RECORDS, (PARQUET_RECORDS[0][0], 2)]))
        )


@pytest.mark.parametrize("label", [-1, None])
def test_open_shards_with_unlabeled_rows_skips_them(tmp_path, label):
    write_parquet_dataset(
        tmp_path, [*PARQUET_RECORDS[:3], (b"unlabeled", label), *PARQUET_RECORDS[3:]]
    )
    assert read_train_records(tmp_path) == PARQUET_RECORDS
    assert locate_dataset(str(tmp_path), "").notes == ("Ignoring 1 rows that have no label.",)


def test_find_image_shards_in_config_directory_requires_unique_match(tmp_path):
    (write_parquet_dataset(tmp_path) / "data").rename(tmp_path / "plain_text")
    assert read_train_records(tmp_path) == PARQUET_RECORDS
    shutil.copytree(tmp_path / "plain_text", tmp_path / "cropped")
    with pytest.raises(HopejaxError, match=r"2 Parquet datasets.*cropped.*plain_text"):
        read_train_records(tmp_path)


def test_open_shards_with_labels_option_selects_class_label_column(tmp_path):
    images = [{"bytes": b"%d" % index, "path": ""} for index in range(3)]
    path = tmp_path / "data/train-00000-of-00001.parquet"
    write_image_table(path, images, fine_label=[0, 1, 2], coarse_label=[1, 1, 0])
    assert read_train_records(tmp_path, "coarse_label") == [(b"0", 1), (b"1", 1), (b"2", 0)]
    assert read_train_records(tmp_path, "fine_label") == [(b"0", 0), (b"1", 1), (b"2", 2)]
    for labels in ("", "typo"):
        with pytest.raises(HopejaxError, match="labels=NAME: 'fine_label', 'coarse_label'"):
            read_train_records(tmp_path, labels)


def test_open_shards_with_image_paths_reads_files(tmp_path):
    write_files(tmp_path, {"images/0.png": b"first", "other/2.png": b"third"})
    images = [
        {"bytes": None, "path": "images/0.png"},
        {"bytes": b"second", "path": "1.png"},
        {"bytes": None, "path": str(tmp_path / "other/2.png")},
    ]
    write_image_table(tmp_path / "set/train.parquet", images, label=[2, 0, 1])
    assert read_train_records(tmp_path / "set") == [(b"first", 2), (b"second", 0), (b"third", 1)]
    source = locate_dataset(str(tmp_path / "set"), "").train
    metadata = source.get_record_metadata()
    assert metadata.sizes.tolist() == [5, 6, 5]
    assert str(tmp_path / "other/2.png") in source.describe_record(2)
    (tmp_path / "other/2.png").write_bytes(b"edited")
    assert source.get_record_metadata().stamp != metadata.stamp


def test_open_shards_with_insufficient_disk_space_raises_before_extraction(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(HopejaxError, match="Set XDG_CACHE_HOME"):
        open_dataset(str(write_parquet_dataset(tmp_path)))
    assert not list(get_cache_directory().rglob("*.images"))

"""Tests indexing and extracting the images of Parquet shards."""

import pytest

from hopejax.data.cache import get_cache_directory
from hopejax.data.formats import parquet_shard
from tests.helpers.formats import PARQUET_RECORDS, read_train_records, write_parquet_dataset


@pytest.mark.parametrize("use_dictionary", [False, True])
@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
def test_load_image_spans_with_any_encoding_extracts_only_compressed_shards(
    tmp_path, compression, use_dictionary
):
    records = [*PARQUET_RECORDS[:5], PARQUET_RECORDS[4], *PARQUET_RECORDS[5:]]
    write_parquet_dataset(tmp_path, records, compression=compression, use_dictionary=use_dictionary)
    assert read_train_records(tmp_path) == records
    extracted_files = list(get_cache_directory().rglob("*.images"))
    assert len(extracted_files) == (0 if compression == "none" else 4)
    for path in extracted_files:  # Any part of the cache can be deleted.
        path.unlink()
    assert read_train_records(tmp_path) == records


def test_load_image_spans_on_second_call_reads_no_images(tmp_path, monkeypatch):
    read_train_records(write_parquet_dataset(tmp_path))
    monkeypatch.delattr(parquet_shard, "_iterate_images")
    assert read_train_records(tmp_path) == PARQUET_RECORDS


def test_load_image_spans_with_compressed_shard_reads_once_and_rebuilds_index(
    tmp_path, monkeypatch
):
    read_paths = []
    iterate_images = parquet_shard._iterate_images

    def record_read(shard):
        read_paths.append(shard.path)
        return iterate_images(shard)

    monkeypatch.setattr(parquet_shard, "_iterate_images", record_read)
    assert read_train_records(write_parquet_dataset(tmp_path)) == PARQUET_RECORDS
    assert len(read_paths) == len(set(read_paths)) == 4
    for index_path in get_cache_directory().rglob("*.npz"):
        index_path.unlink()
    assert read_train_records(tmp_path) == PARQUET_RECORDS

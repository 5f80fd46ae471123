"""Tests reading TFRecord and ArrayRecord files."""

import sys

import pytest

from hopejax.errors import HopejaxError
from tests.helpers.datasets import read_full_batch
from tests.helpers.imagenet import open_imagenet, write_tfds_records


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_read_record_with_corrupt_record_skips_only_that_image(tmp_path, file_format, caplog):
    shard = next(write_tfds_records(tmp_path, file_format).glob("*train*1-of-*"))
    content = bytearray(shard.read_bytes())
    start = content.index(b"\xff\xd8") if file_format == "tfrecord" else 400
    content[start : start + 8] = bytes(8)
    shard.write_bytes(content)
    assert read_full_batch(open_imagenet(tmp_path).train).valid.tolist() == [1, 0, 1, 1, 1, 1]
    assert f"record 0 of {shard}" in caplog.text


def test_read_record_with_changed_label_fails_checksum(tmp_path, caplog):
    shard = next(write_tfds_records(tmp_path).glob("*train*0-of-*"))
    shard.write_bytes(shard.read_bytes().replace(b"\x1a\x03\x0a\x01\x41", b"\x1a\x03\x0a\x01\x42"))
    assert read_full_batch(open_imagenet(tmp_path).train, workers=0).valid.tolist() == [
        0,
        1,
        1,
        1,
        1,
        1,
    ]
    assert "checksum" in caplog.text


def test_array_record_shards_without_package_raises(tmp_path, monkeypatch):
    write_tfds_records(tmp_path, "array_record")
    monkeypatch.setitem(sys.modules, "array_record.python.array_record_module", None)
    with pytest.raises(HopejaxError, match="requires the package array_record"):
        open_imagenet(tmp_path)

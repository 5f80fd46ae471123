"""Tests indexing the samples and labels of WebDataset shards."""

from hopejax.data.formats import webdataset_index
from hopejax.data.formats.locate import locate_dataset
from tests.helpers.datasets import write_files
from tests.helpers.formats import create_webdataset_shard, read_webdataset_classes


def test_load_index_with_labels_option_reads_json_field(tmp_path):
    write_files(tmp_path, {"0.tar": create_webdataset_shard([5, 5, 6])})
    assert read_webdataset_classes(tmp_path) == [{0: "5", 1: "5", 2: "6"}]
    assert read_webdataset_classes(tmp_path, "parity") == [{0: "even", 1: "odd", 2: "even"}]


def test_load_index_until_shard_changes_uses_cache(tmp_path, monkeypatch):
    write_files(tmp_path, {"0.tar": create_webdataset_shard([0, 1])})
    stamp = locate_dataset(str(tmp_path), "").train.get_record_metadata().stamp
    with monkeypatch.context() as patch:
        patch.delattr(webdataset_index, "iterate_members")
        assert locate_dataset(str(tmp_path), "").train.get_record_metadata().stamp == stamp
    write_files(tmp_path, {"0.tar": create_webdataset_shard([1, 0] * 4)})
    assert read_webdataset_classes(tmp_path)[0][0] == "1"
    assert locate_dataset(str(tmp_path), "").train.get_record_metadata().stamp != stamp

"""Tests opening WebDataset shards."""

import json

import pytest

from hopejax.data import open_dataset
from hopejax.data.formats.locate import locate_dataset
from hopejax.errors import HopejaxError
from tests.helpers.datasets import (
    assert_same_data,
    create_class_files,
    create_tar_archive,
    write_files,
)
from tests.helpers.formats import create_webdataset_shard, read_webdataset_classes
from tests.helpers.imagenet import open_imagenet, write_webdataset

SHARD = create_webdataset_shard([0, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix": "pets"}, "WordNet IDs, got '230'"),
        ({"label_offset": 1}, "has the WordNet ID n01751748"),
        ({"label_offset": 30}, r"indices in \[0, 1000\).*'1000'"),
    ],
)
def test_open_shards_with_non_imagenet_labels_raises(tmp_path, options, message):
    write_webdataset(tmp_path, **options)
    with pytest.raises(HopejaxError, match=message):
        open_imagenet(tmp_path)


def test_open_shards_with_missing_listed_shard_raises(tmp_path):
    write_webdataset(tmp_path)
    (tmp_path / "imagenet1k-train-0001.tar").unlink()
    with pytest.raises(HopejaxError, match=r"missing the shards 'imagenet1k-train-0001\.tar'"):
        open_imagenet(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ("pets-train-0000.tar", "pets-train-0001.tar", "pets-validation-00.tar"),
        ("train/0.tar", "train/1.tar", "test/0.tar"),
        ("data/shard_1.tar", "data/shard_2.tar", "data/val.tar"),
    ],
)
def test_find_shards_in_any_layout_returns_images_and_labels(tmp_path, names):
    shards = (
        create_webdataset_shard([10, 2]),
        create_webdataset_shard([2, None, -1], 2),
        create_webdataset_shard([10], 5),
    )
    write_files(tmp_path, dict(zip(names, shards, strict=True)))
    assert read_webdataset_classes(tmp_path) == [{0: "10", 1: "2", 2: "2"}, {5: "10"}]
    assert locate_dataset(str(tmp_path), "").class_names == ("2", "10")


def test_open_shards_with_class_name_file_matches_class_directories(tmp_path):
    for split, seed in (("train", 0), ("test", 1)):
        images = create_class_files(seed=seed)
        labels = {f"{path[:-4]}.cls": b"%d" % path.startswith("dog") for path in images}
        write_files(tmp_path / "shards", {f"{split}.tar": create_tar_archive(images | labels)})
        write_files(tmp_path / "files" / split, images)
    (tmp_path / "shards/classnames.txt").write_text("cat\ndog\n")
    assert_same_data(
        open_dataset(str(tmp_path / "shards"), workers=0),
        open_dataset(str(tmp_path / "files"), workers=0),
    )


def test_open_shards_with_alt_label_in_info_file_reads_json_field(tmp_path):
    split = {"filenames": ["0.tar"], "shard_lengths": [2], "alt_label": "parity"}
    info = json.dumps({"splits": {"train": split}}).encode()
    write_files(tmp_path, {"0.tar": create_webdataset_shard([5, 6]), "_info.json": info})
    assert read_webdataset_classes(tmp_path) == [{0: "even", 1: "odd"}]


def test_open_shards_with_withheld_test_labels_has_no_test_split(tmp_path):
    write_files(
        tmp_path,
        {
            "train.tar": create_webdataset_shard([-1, 1]),
            "test.tar": create_webdataset_shard([-1], 2),
        },
    )
    assert read_webdataset_classes(tmp_path) == [{0: "-1", 1: "1"}]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a-0.tar": SHARD, "a-2.tar": SHARD}, "shard 1 of .* is missing"),
        ({"a-0-of-2.tar": SHARD}, "shard 1 of .* is missing"),
        ({"a-train-0.tar": SHARD, "b-train-0.tar": SHARD}, "one name prefix"),
        ({"a-0.tar": SHARD, "a-1.tar": SHARD[:2048]}, r"a-1\.tar is truncated"),
        (
            {"a.tar.gz": create_webdataset_shard([0, 1], mode="w:gz")},
            "not an uncompressed tar file",
        ),
        ({"train.tar": SHARD, "val.tar": create_webdataset_shard([2])}, "no training images: '2'"),
        ({"val.tar": SHARD}, "must have train shards"),
        ({"a.tar": create_webdataset_shard([None, None])}, "at least two classes, got none"),
        ({"a.tar": SHARD, "classnames.txt": b"cat\n"}, r"indices in \[0, 1\)"),
        (
            {"a.tar": create_tar_archive({"s.jpg": b"", "s.png": b"", "s.cls": b"0"})},
            "must have one image",
        ),
        ({"a.tar": create_tar_archive({"s.jpg": b"", "s.json": b"{"})}, r"label of 's\.jpg'"),
    ],
    ids=range(11),
)
def test_open_shards_with_invalid_shards_raises_with_cause(tmp_path, files, message):
    with pytest.raises(HopejaxError, match=message):
        locate_dataset(write_files(tmp_path, files), "")

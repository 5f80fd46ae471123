"""Tests finding and parsing CIFAR."""

import importlib.resources
import os
from pathlib import Path

import pytest
from PIL import Image

from hopejax.data import open_dataset
from hopejax.data.formats.cifar import CIFAR_SPECS
from hopejax.errors import HopejaxError
from tests.helpers.datasets import create_tar_archive, encode_image, write_files, write_tfds
from tests.helpers.formats import (
    CIFAR_ARCHIVE,
    CIFAR_ARCHIVE_NAME,
    CIFAR_FILES,
    CIFAR_IMAGES,
    CIFAR_RECORDS,
    assert_is_cifar_sample,
)

pytestmark = pytest.mark.usefixtures("cifar_server")

OFFICIAL_SPECS = dict(CIFAR_SPECS)


def test_cifar_specs_urls_and_checksums_match_tfds():
    for name, spec in OFFICIAL_SPECS.items():
        path = importlib.resources.files("tensorflow_datasets") / f"url_checksums/{name}.txt"
        fields = path.read_text().split()
        assert fields[:3] == [spec.url, str(spec.size), spec.sha256]


@pytest.mark.parametrize("subdirectory", ["", "cifar-10-batches-bin"])
def test_detect_cifar_with_extracted_directory_accepts_only_binary_version(tmp_path, subdirectory):
    assert_is_cifar_sample(
        open_dataset(f"{write_files(tmp_path / 'a', CIFAR_FILES)}/{subdirectory}")
    )
    with pytest.raises(HopejaxError, match="Python version"):
        open_dataset(write_files(tmp_path / "b", {"cifar-10-batches-py/data_batch_1": b"x"}))


@pytest.mark.parametrize(
    ("content", "data_dir"),
    [
        ({CIFAR_ARCHIVE_NAME: CIFAR_ARCHIVE}, ""),
        ({"renamed.tgz": CIFAR_ARCHIVE}, "renamed.tgz"),
        ({f"downloads/manual/{CIFAR_ARCHIVE_NAME}": CIFAR_ARCHIVE}, ""),
        ({"cifar-10-binary.tar": create_tar_archive(CIFAR_FILES)}, ""),
        (CIFAR_FILES, ""),
        (CIFAR_FILES, "cifar-10-batches-bin"),
    ],
)
def test_open_cifar_with_local_copy_skips_download(tmp_path, content, data_dir):
    write_files(tmp_path, content)
    assert_is_cifar_sample(open_dataset("cifar10", data_dir=str(tmp_path / data_dir)))


def test_open_cifar_with_tfds_copy_decodes_it(tmp_path):
    records = [
        (encode_image(Image.fromarray(image)), index % 3)
        for index, image in enumerate(CIFAR_IMAGES)
    ]
    splits = {"train": records[:10], "test": records[10:]}
    write_tfds(tmp_path, "cifar10", "tfrecord", ["plane", "car", "bird"], splits)
    assert_is_cifar_sample(open_dataset("cifar10", data_dir=str(tmp_path)))


def test_open_cifar_with_cifar100_uses_fine_labels(tmp_path):
    records = [b"\x13" + record for record in CIFAR_RECORDS]
    content = {
        "cifar-100-binary/train.bin": b"".join(records[:10]),
        "cifar-100-binary/test.bin": b"".join(records[10:]),
        "cifar-100-binary/fine_label_names.txt": b"plane\r\ncar\r\nbird\r\n",
    }
    write_files(tmp_path, {"cifar-100-binary.tar.gz": create_tar_archive(content, "w:gz")})
    assert_is_cifar_sample(open_dataset(str(tmp_path / "cifar-100-binary.tar.gz")))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (CIFAR_ARCHIVE_NAME, b"<html></html>", "not a tar archive"),
        (CIFAR_ARCHIVE_NAME, CIFAR_ARCHIVE[: len(CIFAR_ARCHIVE) // 2], "truncated"),
        (CIFAR_ARCHIVE_NAME, CIFAR_ARCHIVE[:-8] + bytes(8), "corrupt"),
        (CIFAR_ARCHIVE_NAME, create_tar_archive({"other.txt": b"x"}), "missing data_batch_1.bin"),
        (
            CIFAR_ARCHIVE_NAME,
            create_tar_archive(CIFAR_FILES | {"test_batch.bin": b"x"}),
            "test_batch.bin .* truncated",
        ),
        (
            CIFAR_ARCHIVE_NAME,
            create_tar_archive({"cifar-10-batches-py/data_batch_1": b"x"}),
            "Python version",
        ),
        ("cifar-10-python.tar.gz", b"x", "Python version"),
    ],
    ids=range(7),
)
def test_open_cifar_with_invalid_archive_raises_with_cause(tmp_path, name, content, message):
    with pytest.raises(HopejaxError, match=message):
        open_dataset("cifar10", data_dir=write_files(tmp_path, {name: content}))


def test_open_cifar_with_corrupt_or_unwritable_cache_returns_same_data(
    tmp_path, monkeypatch, caplog
):
    data_dir = write_files(tmp_path, {CIFAR_ARCHIVE_NAME: CIFAR_ARCHIVE})
    open_dataset("cifar10", data_dir=data_dir)
    (cache_file,) = Path(os.environ["XDG_CACHE_HOME"]).rglob("*.npz")
    cache_file.write_bytes(cache_file.read_bytes().replace(CIFAR_IMAGES[3].tobytes(), bytes(3072)))
    assert_is_cifar_sample(open_dataset("cifar10", data_dir=data_dir))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / CIFAR_ARCHIVE_NAME))
    assert_is_cifar_sample(open_dataset("cifar10", data_dir=data_dir))
    assert "Cannot write" in caplog.text

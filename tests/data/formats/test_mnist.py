"""Tests finding and downloading MNIST. Downloads use a loopback server."""

import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest

from hopejax.data import open_dataset
from hopejax.data.formats import (
    mnist,
)
from hopejax.errors import HopejaxError
from tests.helpers.datasets import (
    write_files,
)
from tests.helpers.formats import (
    IDX_IMAGES,
    create_idx_files,
)

GZIPPED_FILES = create_idx_files("{}-{}-idx{}-ubyte.gz", gzip.compress)


@pytest.fixture(autouse=True)
def mirror_directory(tmp_path, monkeypatch):
    """An empty directory that is served in place of the mirror, and is the working directory."""
    directory = tmp_path / "mirror"
    directory.mkdir()
    monkeypatch.chdir(directory)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    sizes_and_checksums = {
        name: (len(content), hashlib.sha256(content).hexdigest())
        for name, content in GZIPPED_FILES.items()
    }
    assert sizes_and_checksums.keys() == mnist._SIZES_AND_CHECKSUMS.keys()
    monkeypatch.setattr(mnist, "_SIZES_AND_CHECKSUMS", sizes_and_checksums)
    monkeypatch.setattr(mnist, "_TRAIN_CLASS_SIZES", [2, 2, 2])
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setattr(mnist, "_MIRROR_URL", f"http://127.0.0.1:{server.server_port}/")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield directory
        server.shutdown()


def assert_opens_sample(data_dir):
    dataset = open_dataset("mnist", data_dir=str(data_dir), image_size=4, workers=0)
    images = np.concatenate([dataset.train.images, dataset.test.images])
    np.testing.assert_array_equal(images[..., 0], IDX_IMAGES)


def test_open_mnist_after_failed_download_fetches_only_missing_files(tmp_path, mirror_directory):
    *first_names, last_name = mnist._SIZES_AND_CHECKSUMS
    write_files(mirror_directory, {name: GZIPPED_FILES[name] for name in first_names})
    with pytest.raises(HopejaxError, match=f"cannot download .*{last_name}"):
        assert_opens_sample(tmp_path / "data")
    for name in first_names:
        (mirror_directory / name).unlink()
    write_files(mirror_directory, {last_name: GZIPPED_FILES[last_name]})
    assert_opens_sample(tmp_path / "data")


@pytest.mark.parametrize("subdirectory", ["", "mnist", "MNIST/raw"])
def test_open_mnist_with_existing_files_skips_download(tmp_path, subdirectory):
    write_files(
        tmp_path / "data" / subdirectory,
        create_idx_files() | (GZIPPED_FILES if "raw" in subdirectory else {}),
    )
    write_files(tmp_path / "data/FashionMNIST/raw", GZIPPED_FILES)
    assert_opens_sample(tmp_path / "data")


def test_open_mnist_with_other_class_sizes_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(mnist, "_TRAIN_CLASS_SIZES", [1, 3, 2])
    write_files(tmp_path / "data", GZIPPED_FILES)
    with pytest.raises(HopejaxError, match="not MNIST: expected the class sizes"):
        assert_opens_sample(tmp_path / "data")


def test_open_dataset_with_directory_named_mnist_opens_it_as_path(tmp_path, mirror_directory):
    write_files(mirror_directory / "mnist", GZIPPED_FILES)
    assert_opens_sample(tmp_path / "missing")

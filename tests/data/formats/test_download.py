"""Tests downloads of CIFAR from a loopback server."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from hopejax.data import open_dataset
from hopejax.data.formats import download
from hopejax.errors import HopejaxError
from tests.helpers.datasets import write_files
from tests.helpers.formats import CIFAR_ARCHIVE, CIFAR_ARCHIVE_NAME, assert_is_cifar_sample


def test_download_file_with_concurrent_callers_sends_one_request(cifar_server):
    cifar_server.response = (200, "application/x-gzip", CIFAR_ARCHIVE)
    with ThreadPoolExecutor(4) as pool:
        for dataset in pool.map(open_dataset, ["cifar10"] * 4):
            assert_is_cifar_sample(dataset)
    assert cifar_server.request_count == 1


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        ((200, "text/html", b"<html>Please sign in</html>"), "content type text/html"),
        ((200, "application/x-gzip", CIFAR_ARCHIVE[:1000]), "bytes, got 1,000"),
        ((200, "application/x-gzip", CIFAR_ARCHIVE[::-1]), "expected the SHA-256 checksum"),
        ((503, "text/plain", b""), "503"),
    ],
)
def test_download_file_with_invalid_response_raises_and_writes_no_file(
    cifar_server, tmp_path, response, reason
):
    cifar_server.response = response
    with pytest.raises(HopejaxError, match=f"{reason}.*{tmp_path}/downloads/{CIFAR_ARCHIVE_NAME}"):
        open_dataset("cifar10", data_dir=str(tmp_path))
    assert not (tmp_path / "downloads" / CIFAR_ARCHIVE_NAME).exists()
    cifar_server.response = (200, "application/x-gzip", CIFAR_ARCHIVE)
    assert_is_cifar_sample(open_dataset("cifar10", data_dir=str(tmp_path)))


def test_download_file_with_dropped_connections_resumes(cifar_server, tmp_path):
    write_files(tmp_path, {f"downloads/{CIFAR_ARCHIVE_NAME}.partial": CIFAR_ARCHIVE[:5000]})
    cifar_server.response = (206, "application/x-gzip", CIFAR_ARCHIVE)
    assert_is_cifar_sample(open_dataset("cifar10", data_dir=str(tmp_path)))
    assert cifar_server.request_count == math.ceil((len(CIFAR_ARCHIVE) - 5000) / 10_000)
    assert cifar_server.request_count > len(download._RETRY_DELAYS_SECONDS) + 1

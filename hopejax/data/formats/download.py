"""Downloads a file with a known checksum, with retries that resume from the last byte."""

import hashlib
import http.client
import logging
import time
import urllib.error
import urllib.request
from pathlib import Path

from tqdm import tqdm

from hopejax.data.cache import lock_cache_entry
from hopejax.errors import HopejaxError

_TIMEOUT_SECONDS = 30
_RETRY_DELAYS_SECONDS = (1, 3, 10, 30)  # The sequence restarts after any progress.
_RETRYABLE_STATUS_CODES = (408, 429, 500, 502, 503, 504)
_NETWORK_ERRORS = (ConnectionError, TimeoutError, urllib.error.URLError, http.client.HTTPException)
_CHUNK_BYTES = 2**16

logger = logging.getLogger("hopejax")


def download_file(url: str, size: int, sha256: str, target_path: Path) -> None:
    """Downloads `url` to `target_path`, unless that file exists.

    Args:
        url: The file's URL.
        size: The expected size in bytes.
        sha256: The expected checksum, in hexadecimal.
        target_path: The output file. It is created atomically, after the checksum is verified.

    Raises:
        HopejaxError: If the download fails or the checksum differs.
    """
    partial_path = target_path.with_name(f"{target_path.name}.partial")
    try:
        with lock_cache_entry(target_path):
            if target_path.exists():  # Another process downloaded it while this one waited.
                return
            _download_file_with_retries(url, size, partial_path)
            with partial_path.open("rb") as file:
                actual_sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            if actual_sha256 != sha256:
                partial_path.unlink()
                raise ValueError(f"expected the SHA-256 checksum {sha256}, got {actual_sha256}")
            partial_path.replace(target_path)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise HopejaxError(
            f"cannot download {url}: {error}. Retry, or download it manually to {target_path}"
        ) from error


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _download_file_with_retries(url: str, size: int, path: Path) -> None:
    retry_count = 0
    max_downloaded_bytes = _get_file_size(path)
    while _get_file_size(path) < size:
        try:
            _download_remaining_bytes(url, size, path)
        except _NETWORK_ERRORS as error:
            if _get_file_size(path) > max_downloaded_bytes:
                retry_count = 0
                max_downloaded_bytes = _get_file_size(path)
            if isinstance(error, urllib.error.HTTPError):
                is_retryable = error.code in _RETRYABLE_STATUS_CODES
            else:  # Without a response or a downloaded byte, there is most likely no network.
                is_retryable = max_downloaded_bytes > 0
            if not is_retryable or retry_count == len(_RETRY_DELAYS_SECONDS):
                raise
            delay = _RETRY_DELAYS_SECONDS[retry_count]
            retry_count += 1
            logger.info("The download of %s failed (%s). Retrying in %d s.", url, error, delay)
            time.sleep(delay)


def _download_remaining_bytes(url: str, size: int, path: Path) -> None:
    """Resumes the download of `url` into the partial file `path`, up to a total of `size` bytes.

    The download restarts from byte 0 if the server ignores the Range header.

    Raises:
        ConnectionError: If `path` has fewer than `size` bytes afterwards.
        ValueError: If the response is an HTML page.
    """
    request = urllib.request.Request(url, headers={"Range": f"bytes={_get_file_size(path)}-"})
    with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
        if response.headers.get_content_type() == "text/html":
            raise ValueError("expected an archive, got a response of content type text/html")
        is_resumed = response.status == http.HTTPStatus.PARTIAL_CONTENT
        with (
            path.open("ab" if is_resumed else "wb") as file,
            tqdm(
                desc=path.stem,
                total=size,
                initial=file.tell(),
                unit="B",
                unit_scale=True,
                disable=None,
            ) as progress_bar,
        ):
            while file.tell() <= size:
                chunk = response.read1(_CHUNK_BYTES)
                if not chunk:
                    break
                progress_bar.update(file.write(chunk))
    if _get_file_size(path) < size:
        raise ConnectionError(f"expected {size:,} bytes, got {_get_file_size(path):,}")

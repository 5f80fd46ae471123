"""Provides random access to the records in TFRecord and ArrayRecord files."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from hopejax.data.cache import Arrays, load_or_build_arrays
from hopejax.data.formats.indexing import INDEX_THREAD_COUNT
from hopejax.data.sources import read_file
from hopejax.errors import HopejaxError

# A TFRecord consists of the length (8 bytes), its CRC (4), the data, and its CRC (4).
_HEADER_BYTES = 12
_FOOTER_BYTES = 4
_MAX_OPEN_FILES = 128  # ImageNet's 1,024 shards would exhaust the default file descriptor limit.


class TFRecordShards:
    """Reads records from TFRecord files. The format has no index, so one is built and cached.

    Args:
        shard_paths: The files of one split.
        record_counts: The expected number of records in each file.

    Raises:
        HopejaxError: If a file is truncated, or its record count differs from `record_counts`.
    """

    def __init__(self, shard_paths: list[Path], record_counts: list[int]) -> None:
        def build_index() -> Arrays:
            with ThreadPoolExecutor(INDEX_THREAD_COUNT) as pool:
                shard_offsets = list(pool.map(_scan_record_offsets, shard_paths, record_counts))
            return {"bounds": np.concatenate(shard_offsets)}

        offsets = load_or_build_arrays("tfrecord", shard_paths, build_index)["bounds"]
        self._offsets = np.split(offsets, np.cumsum(np.add(record_counts, 1)))
        self._shard_paths = shard_paths

    def read_record(self, shard_index: int, position: int) -> bytes:
        """Returns the record at `position` in the shard `shard_index`.

        Raises:
            OSError: If the record does not match its checksum.
        """
        start, stop = self._offsets[shard_index][position : position + 2].tolist()
        start += _HEADER_BYTES
        record = read_file(self._shard_paths[shard_index], start, stop - start)
        data = record[:-_FOOTER_BYTES]
        expected_crc = int.from_bytes(record[-_FOOTER_BYTES:], "little")
        actual_crc = compute_masked_crc(data)
        if actual_crc != expected_crc:
            raise OSError(f"expected the record checksum {expected_crc:#x}, got {actual_crc:#x}")
        return data

    def get_record_sizes(self) -> np.ndarray:
        """Returns the size of each record in bytes, including its header and footer."""
        return np.concatenate([np.diff(offsets) for offsets in self._offsets])


class ArrayRecordShards:
    """Reads records from ArrayRecord files.

    Args:
        shard_paths: The files of one split.
        record_counts: The expected number of records in each file.

    Raises:
        HopejaxError: If a file is corrupt, or the package array_record is not installed.
    """

    def __init__(self, shard_paths: list[Path], record_counts: list[int]) -> None:
        self._shards = [
            (path, record_count, path.stat().st_mtime_ns)
            for path, record_count in zip(shard_paths, record_counts, strict=True)
        ]
        for shard in self._shards:
            _open_array_record(*shard)

    def read_record(self, shard_index: int, position: int) -> bytes:
        """Returns the record at `position` in the shard `shard_index`."""
        reader, lock = _open_array_record(*self._shards[shard_index])
        with lock:
            try:
                return reader.read([position])[0]
            except RuntimeError:
                _open_array_record.cache_clear()  # A reader does not recover from an error.
                raise

    def get_record_sizes(self) -> np.ndarray:
        """Estimates each record's size in bytes as its file's size divided by the record count."""
        shard_sizes = [
            np.full(record_count, path.stat().st_size // max(record_count, 1))
            for path, record_count, _ in self._shards
        ]
        return np.concatenate(shard_sizes)


def compute_masked_crc(data: bytes) -> int:
    """Computes the masked CRC-32C checksum of `data`, as TFRecord files store it."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


@functools.lru_cache(_MAX_OPEN_FILES)
def _open_array_record(path: Path, record_count: int, _mtime_ns: int) -> tuple[Any, threading.Lock]:
    """Opens the ArrayRecord file `path`, and checks that it has `record_count` records.

    `_mtime_ns` is only part of the cache key, so that a modified file is reopened.

    Returns:
        The reader, and the lock to hold while reading from it.
    """
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ImportError:
        raise HopejaxError(
            f"reading {path} requires the package array_record, which is not installed. Run pip "
            "install array_record on Linux, or prepare the dataset with file_format=tfrecord"
        ) from None

    options = "readahead_buffer_size:0,max_parallelism:0"
    reader = ArrayRecordReader(str(path), options, file_reader_buffer_size=2**15)
    if not reader.ok():
        raise _create_corrupt_shard_error(path, record_count, "an unreadable ArrayRecord file")
    if reader.num_records() != record_count:
        raise _create_corrupt_shard_error(path, record_count, f"{reader.num_records():,}")
    return reader, threading.Lock()


def _scan_record_offsets(path: Path, record_count: int) -> np.ndarray:
    """Scans the TFRecord file `path` for the byte offsets of its `record_count` records.

    Returns:
        An array (record_count + 1,), whose last entry is the file size.
    """
    offsets = [0]
    file_size = path.stat().st_size
    with path.open("rb", buffering=0) as file:
        while offsets[-1] < file_size and len(offsets) <= record_count:
            file.seek(offsets[-1])
            data_size = int.from_bytes(file.read(8), "little")
            offsets.append(offsets[-1] + _HEADER_BYTES + data_size + _FOOTER_BYTES)
    if offsets[-1] != file_size or len(offsets) != record_count + 1:
        actual = f"{len(offsets) - 1:,} that end at byte {offsets[-1]:,} of {file_size:,}"
        raise _create_corrupt_shard_error(path, record_count, actual)
    return np.array(offsets)


def _create_corrupt_shard_error(path: Path, record_count: int, actual: str) -> HopejaxError:
    return HopejaxError(
        f"{path} is corrupt or truncated: expected {record_count:,} records, got {actual}"
    )

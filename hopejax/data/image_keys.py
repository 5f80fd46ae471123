"""Computes image keys: 64-bit hashes of the pixels, independent of file format and metadata."""

import functools
import hashlib
import math
from collections.abc import Iterable

import numpy as np
from tqdm import tqdm

from hopejax.data.cache import load_or_build_arrays
from hopejax.data.decoding.images import decode_stored_pixels
from hopejax.data.loader import shared_memory
from hopejax.data.loader.workers import get_parallel_map, handle_worker_crash
from hopejax.data.sources import ArraySource, FileSource, RecordMetadata, Source

UNREADABLE = 0  # The key of a record that cannot be read or decoded.
NO_KEYS = np.zeros(0, np.uint64)
RECORD_DTYPE = np.dtype(
    [
        ("content", "<u8"),  # Hash of the stored pixels.
        ("bytes", "<u8"),  # Hash of the stored bytes, as run formats 3 to 7 record it.
        ("display", "<u8"),  # Hash of the orientation and color profile. 0 if there are none.
        ("label", "<i4"),  # -1 if the record cannot be read.
    ]
)

# Within both limits, decoding in this process is faster than starting worker processes.
_MAX_UNCACHED_BYTES = 2**22
_MAX_UNCACHED_RECORDS = 1000
_MIN_FILES_FOR_PARALLEL_STAT = 200_000
_MAX_RECORDS_PER_TASK = 256
_MAX_BYTES_PER_TASK = 2**23


def compute_content_key(pixels: np.ndarray) -> int:
    """Computes the 64-bit hash of `pixels` (H, W, C).

    A grayscale image has the same hash with one channel as with three equal channels.
    """
    return _hash_bytes(_drop_equal_channels(pixels).tobytes())


def read_keys(source: Source, indices: Iterable[int]) -> np.ndarray:
    """Returns the hashes and labels of the images of `source` at `indices`, as `RECORD_DTYPE`."""
    return np.array([_read_record_keys(source, index) for index in indices], RECORD_DTYPE)


def read_all_keys(source: Source, workers: int | None) -> np.ndarray:
    """Returns the hashes and the label of every image in `source`.

    Unless `source` is small or in memory, the result is cached on disk until one of its files
    changes.

    Args:
        source: The records.
        workers: Number of decoding processes. None is one per core, and 0 uses this process.

    Returns:
        An (N,) array of `RECORD_DTYPE`.

    Raises:
        WorkerCrashedError: If a worker process crashes or is killed.
    """
    if isinstance(source, ArraySource):
        return read_keys(source, range(len(source)))
    metadata = read_record_metadata(source, workers)
    if metadata.sizes.sum() <= _MAX_UNCACHED_BYTES and len(source) <= _MAX_UNCACHED_RECORDS:
        return read_keys(source, range(len(source)))

    def compute_records() -> dict[str, np.ndarray]:
        return {"records": _read_keys_in_workers(source, float(metadata.sizes.mean()), workers)}

    cache_name = f"content-keys-{hashlib.sha256(metadata.stamp).hexdigest()[:16]}"
    records = load_or_build_arrays(cache_name, [], compute_records)["records"]
    # Retry the failures, whose cause may be temporary: a network outage or a missing HEIC decoder.
    failed_indices = np.flatnonzero(records["content"] == UNREADABLE)
    records[failed_indices] = read_keys(source, failed_indices.tolist())
    if source.labels is not None:  # A label table can change while the images stay the same.
        records["label"] = np.where(records["bytes"] == UNREADABLE, -1, source.labels)
    return records


def match_records(records: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Returns a Boolean mask of the `records` whose pixel hash or file hash is in `keys`.

    `records` is an array of `RECORD_DTYPE`, and `keys` is a uint64 array.
    """
    keys = keys[keys != UNREADABLE]
    return np.isin(records["content"], keys) | np.isin(records["bytes"], keys)


def read_record_metadata(source: Source, workers: int | None) -> RecordMetadata:
    """Returns the record metadata of `source`, using `workers` processes if it has many files."""
    if isinstance(source, FileSource) and len(source) > _MIN_FILES_FOR_PARALLEL_STAT:
        with handle_worker_crash(workers, lambda: source.describe_record(0)):
            return source.get_record_metadata(get_parallel_map(workers))
    return source.get_record_metadata()


def _read_keys_in_workers(source: Source, mean_size: float, workers: int | None) -> np.ndarray:
    task_size = min(_MAX_RECORDS_PER_TASK, math.ceil(_MAX_BYTES_PER_TASK / max(mean_size, 1)))
    indices = range(len(source))
    tasks = [indices[start : start + task_size] for start in indices[::task_size]]
    map_fn = get_parallel_map(workers)
    if map_fn is map:
        read_fn = functools.partial(read_keys, source)
    else:
        shared_source = shared_memory.SharedObject(source)
        read_fn = functools.partial(_read_shared_keys, shared_source.handle)
    records = np.empty(len(source), RECORD_DTYPE)
    completed_count = 0
    with (
        tqdm(
            desc="Identifying images", total=len(source), unit="image", delay=2, disable=None
        ) as progress_bar,
        handle_worker_crash(workers, lambda: source.describe_record(completed_count)),
    ):
        for chunk in map_fn(read_fn, tasks):
            records[completed_count : completed_count + len(chunk)] = chunk
            completed_count += len(chunk)
            progress_bar.update(len(chunk))
    return records


def _read_shared_keys(handle: shared_memory.ObjectHandle, indices: range) -> np.ndarray:
    return read_keys(shared_memory.load_object(handle), indices)


def _read_record_keys(source: Source, index: int) -> tuple[int, int, int, int]:
    """Computes the hashes of the image of `source` at `index`.

    Returns:
        The fields of `RECORD_DTYPE`: the hashes of the pixels, of the file bytes, and of the
        orientation and color profile, followed by the label.
    """
    # The loader reports read and decoding failures when it reaches the record.
    try:
        image, label = source.read_record(index)
    except (OSError, ValueError):
        return UNREADABLE, UNREADABLE, 0, -1
    if isinstance(image, np.ndarray):
        byte_key = _hash_bytes(image.tobytes())
        is_canonical = _drop_equal_channels(image) is image
        content_key = byte_key if is_canonical else compute_content_key(image)
        return content_key, byte_key, 0, label
    try:
        pixels, display_metadata = decode_stored_pixels(image)
    except Exception:  # Decoders raise nearly every type of error on corrupt files.
        return UNREADABLE, _hash_bytes(image), 0, label
    display_key = _hash_bytes(display_metadata) if display_metadata else 0
    return compute_content_key(pixels), _hash_bytes(image), display_key, label


def _drop_equal_channels(pixels: np.ndarray) -> np.ndarray:
    """Returns one channel of `pixels` if its three channels are equal, and otherwise `pixels`."""
    # One pixel rules out nearly all color images.
    if pixels.shape[2] != 3 or pixels[0, 0, 0] != pixels[0, 0, 2]:
        return pixels
    red, green, blue = np.moveaxis(pixels, 2, 0)
    is_gray = np.array_equal(red, blue) and np.array_equal(red, green)
    return pixels[..., :1] if is_gray else pixels


def _hash_bytes(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")

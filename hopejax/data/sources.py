"""Defines the `Source` protocol for random access to stored images, and its basic types."""

import array
import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

MAX_FILE_BYTES = 2**30
_MAX_EXAMPLE_COUNT = 3
# In order of preference. Datasets with a validation split, such as ImageNet, often withhold their
# test labels.
EVALUATION_SPLIT_NAMES = ("validation", "valid", "val", "test")


class RecordMetadata(NamedTuple):
    """Metadata of a source's records, which is available without reading them.

    Attributes:
        sizes: (N,) record sizes in bytes.
        names: Null-terminated base names of the files, concatenated. Empty if they are unknown.
        stamp: A cache key that changes when a file is modified. It depends on the file paths.
    """

    sizes: np.ndarray
    names: bytes
    stamp: bytes


def compute_file_stamp(paths: Iterable[str | Path]) -> bytes:
    """Returns a cache key made of the path, size and timestamps of each file in `paths`."""
    entries = []
    for path in paths:
        stat = os.stat(path)  # noqa: PTH116
        entries.append((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return ascii(entries).encode()


class Source(Protocol):
    """Provides random access to the records of one split. It is pickled for worker processes."""

    @property
    def labels(self) -> np.ndarray | None:
        """The int32 (N,) class indices, or None if they are only stored inside the records."""

    def __len__(self) -> int: ...

    def read_record(self, index: int) -> tuple[bytes | np.ndarray, int]:
        """Returns the image at `index`, as file bytes or uint8 (H, W, C) pixels, and its label."""

    def describe_record(self, index: int) -> str:
        """Returns the location of the record at `index`, for messages."""

    def get_record_metadata(self) -> RecordMetadata:
        """Returns the metadata of all records, without reading them."""


@dataclass(frozen=True)
class RawDataset:
    """A dataset as stored, before resizing and before any images are held out.

    Attributes:
        train: The training records.
        test: The test records, or None if there is no labelled test split.
        class_names: Class names, indexed by label.
        notes: One-line messages on how the data was read.
        channels: Number of channels of the decoded images.
        is_fixed: Whether this is a benchmark with constant contents, such as CIFAR. If so, images
            are held out by index, and training images that duplicate test images are kept.
        is_partial_imagenet: Whether this is a partial copy of ImageNet, for which run formats 3 to
            7 did not remove test images from the training split.
    """

    train: Source
    test: Source | None
    class_names: tuple[str, ...]
    notes: tuple[str, ...] = ()
    channels: int = 3
    is_fixed: bool = False
    is_partial_imagenet: bool = False


@dataclass(frozen=True)
class ArraySource:
    """A source of decoded uint8 (N, H, W, C) `images` in memory, with their `labels`."""

    images: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def read_record(self, index: int) -> tuple[np.ndarray, int]:
        """Returns the pixels and the label of the image at `index`."""
        return self.images[index], int(self.labels[index])

    def describe_record(self, index: int) -> str:
        """Returns the string "image {index}", which identifies the image in error messages."""
        return f"image {index}"

    def get_record_metadata(self) -> RecordMetadata:
        """Returns the size of each image in bytes, with empty `names` and `stamp` fields."""
        return RecordMetadata(np.full(len(self), self.images[0].size), b"", b"")


class PackedNames:
    """Stores file names in one uint8 array, which uses a third of the memory of a list of strings.

    Args:
        packed: The concatenated null-terminated names, in the file system encoding.
    """

    def __init__(self, packed: np.ndarray) -> None:
        self.packed = packed
        self._separator_offsets = np.concatenate([[-1], np.flatnonzero(packed == 0)])

    @classmethod
    def from_strings(cls, names: Iterable[str]) -> "PackedNames":
        """Creates an instance that contains `names`, in the file system encoding."""
        packed = bytearray()
        for name in names:
            packed += os.fsencode(name) + b"\0"
        return cls(np.frombuffer(packed, np.uint8))

    def __getitem__(self, index: int) -> str:
        start, stop = self._separator_offsets[index : index + 2]
        return os.fsdecode(self.packed[start + 1 : stop].tobytes())

    def iterate_chunks(self, chunk_size: int = 2**13) -> Iterator[bytes]:
        """Yields byte strings of up to `chunk_size` names, separated by null bytes."""
        for start in range(0, len(self._separator_offsets) - 1, chunk_size):
            offsets = self._separator_offsets[start : start + chunk_size + 1]
            yield self.packed[offsets[0] + 1 : offsets[-1]].tobytes()


@dataclass(frozen=True)
class FileSource:
    """A source of image files.

    Attributes:
        root: The directory that `names` are relative to.
        names: The relative path of each file.
        labels: The int32 class indices (N,).
    """

    root: Path
    names: PackedNames
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def read_record(self, index: int) -> tuple[bytes, int]:
        """Returns the contents and the label of the file at `index`."""
        return read_file(self.describe_record(index)), int(self.labels[index])

    def describe_record(self, index: int) -> str:
        """Returns the path of the file at `index`."""
        return f"{self.root}{os.sep}{self.names[index]}"

    def get_record_metadata(self, map_fn: Callable[..., Iterable[Any]] = map) -> RecordMetadata:
        """Returns the metadata of all files. `map_fn` can run the `stat` calls in parallel."""
        stat_fn = functools.partial(_stat_files, self.root)
        sizes, names, stamps = zip(*map_fn(stat_fn, self.names.iterate_chunks()), strict=True)
        return RecordMetadata(np.concatenate(sizes), b"".join(names), b"".join(stamps))


def _stat_files(root: Path, packed_names: bytes) -> RecordMetadata:
    """Calls `stat` on each null-separated path in `packed_names`, relative to `root`.

    Returns:
        The metadata of the files. A file for which `stat` fails has size 0.
    """
    stat_fields = array.array("q")
    root_descriptor = os.open(root, os.O_RDONLY)
    try:
        for name in packed_names.split(b"\0"):
            try:
                stat = os.stat(name, dir_fd=root_descriptor)
                stat_fields.extend((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
            except OSError:  # The loader reports the file when it fails to read it.
                stat_fields.extend((0, 0, 0))
    finally:
        os.close(root_descriptor)
    stamp = hashlib.sha256(os.fsencode(root) + packed_names + stat_fields.tobytes()).digest()
    return RecordMetadata(np.array(stat_fields[::3]), strip_directories(packed_names), stamp)


def strip_directories(packed_names: bytes) -> bytes:
    """Returns the null-terminated base names of the null-separated paths in `packed_names`."""
    base_names = [name.rpartition(b"/")[2] for name in packed_names.split(b"\0")]
    return b"\0".join(base_names) + b"\0"


@dataclass(frozen=True)
class SourceSubset:
    """A view of the records of `source` at `indices`."""

    source: Source
    indices: np.ndarray

    @property
    def labels(self) -> np.ndarray | None:
        """The class indices of the selected records, or None if `source` has none."""
        return None if self.source.labels is None else self.source.labels[self.indices]

    def __len__(self) -> int:
        return len(self.indices)

    def read_record(self, index: int) -> tuple[bytes | np.ndarray, int]:
        """Returns the image and the label at `index` of the subset."""
        return self.source.read_record(int(self.indices[index]))

    def describe_record(self, index: int) -> str:
        """Returns the location of the record at `index` of the subset."""
        return self.source.describe_record(int(self.indices[index]))

    def get_record_metadata(self) -> RecordMetadata:
        """Returns the metadata of the selected records, without file names."""
        sizes, _, stamp = self.source.get_record_metadata()
        return RecordMetadata(sizes[self.indices], b"", stamp + self.indices.tobytes())


def select_records(source: Source, indices: np.ndarray) -> Source:
    """Returns a source with only the records of `source` at `indices`."""
    if isinstance(source, ArraySource):
        return ArraySource(source.images[indices], source.labels[indices])
    return SourceSubset(source, indices)


def read_file(path: str | Path, start: int = 0, size: int | None = None) -> bytes:
    """Reads an entire file, or a byte range of an archive.

    Args:
        path: The file.
        start: Offset of the first byte.
        size: Number of bytes to read. None reads to the end of the file.

    Returns:
        Up to `size` bytes from the offset `start`.

    Raises:
        ValueError: If the number of bytes to read exceeds `MAX_FILE_BYTES`.
    """
    # Creating a Path for each record would be slow.
    with open(path, "rb") as file:  # noqa: PTH123
        if size is None:
            size = os.fstat(file.fileno()).st_size
        if size > MAX_FILE_BYTES:
            raise ValueError(f"the file size must be at most 1 GiB, got {size:,} bytes")
        file.seek(start)
        return file.read(size)


def format_examples(names: Sequence[object]) -> str:
    """Formats `names` for a message, listing at most three, as in "'a', 'b', 'c' and 2 more"."""
    examples = ", ".join(repr(str(name)) for name in names[:_MAX_EXAMPLE_COUNT])
    remaining_count = len(names) - _MAX_EXAMPLE_COUNT
    return f"{examples} and {remaining_count} more" if remaining_count > 0 else examples

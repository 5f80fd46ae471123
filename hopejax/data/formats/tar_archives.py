"""Reads images from tar files, such as the original ImageNet archives, without extracting them."""

import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from hopejax.data.cache import Arrays, load_or_build_arrays
from hopejax.data.formats import imagenet
from hopejax.data.formats.image_files import has_image_suffix, is_hidden_or_system
from hopejax.data.formats.indexing import INDEX_THREAD_COUNT
from hopejax.data.sources import (
    PackedNames,
    RawDataset,
    RecordMetadata,
    compute_file_stamp,
    read_file,
    strip_directories,
)
from hopejax.errors import HopejaxError

TRAIN_TAR = "ILSVRC2012_img_train.tar"
VALIDATION_TAR = "ILSVRC2012_img_val.tar"
_BLOCK_BYTES = 512
_MAX_EXTENDED_HEADER_BYTES = 2**16
_PAX_PATH = re.compile(rb"(?:^|\n)\d+ path=([^\n]*)")


class TarMember(NamedTuple):
    """A regular file in a tar archive.

    Attributes:
        name: The path in the archive.
        offset: The byte offset of the file's data.
        size: The size of the data in bytes.
    """

    name: str
    offset: int
    size: int


@dataclass(frozen=True)
class TarSource:
    """A `Source` of images that are members of uncompressed tar files.

    Attributes:
        paths: The tar files.
        path_indices: The index of each image's tar file (N,).
        names: The images' member names.
        spans: The offset and size of each image in bytes (N, 2).
        labels: The class indices (N,).
    """

    paths: list[Path]
    path_indices: np.ndarray
    names: PackedNames
    spans: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def read_record(self, index: int) -> tuple[bytes, int]:
        """Returns the encoded image and the label of the record at `index`."""
        offset, size = self.spans[index].tolist()
        path = self.paths[self.path_indices[index]]
        return read_file(path, offset, size), int(self.labels[index])

    def describe_record(self, index: int) -> str:
        """Returns the member name and the tar file of the record at `index`, for messages."""
        return f"{self.names[index]} in {self.paths[self.path_indices[index]]}"

    def get_record_metadata(self) -> RecordMetadata:
        """Returns the record sizes, base names and a cache key, without reading any record."""
        stamp = compute_file_stamp(self.paths) + self.path_indices.tobytes() + self.spans.tobytes()
        base_names = b"".join(map(strip_directories, self.names.iterate_chunks()))
        return RecordMetadata(self.spans[:, 1], base_names, stamp)


def open_train_tar(path: Path) -> RawDataset:
    """Opens ImageNet's training archive `path`, which contains one tar file per class."""
    _validate_archive_exists(path)
    index = load_or_build_arrays("tar", [path], lambda: _index_class_archives(path))
    class_names = tuple(index["classes"].tolist())
    labels = np.repeat(np.arange(len(class_names), dtype=np.int32), index["counts"])
    source = _create_source(path, PackedNames(index["names"]), index["spans"], labels)
    return RawDataset(source, None, class_names)


def open_validation_tar(path: Path, class_names: tuple[str, ...]) -> TarSource:
    """Opens ImageNet's validation archive `path`, keeping the images of the given `class_names`."""
    _validate_archive_exists(path)
    index = load_or_build_arrays("tar", [path], lambda: _index_images(path))
    packed_names = PackedNames(index["names"])
    file_names = [packed_names[position] for position in range(len(index["spans"]))]
    positions, labels = imagenet.label_validation_images(file_names, class_names, path)
    selected_names = PackedNames.from_strings(file_names[position] for position in positions)
    return _create_source(path, selected_names, index["spans"][positions], labels)


def iterate_members(path: Path, nested_archive: TarMember | None = None) -> Iterator[TarMember]:
    """Yields the regular, non-hidden files in the uncompressed tar file `path`.

    It parses the headers directly, because `tarfile` takes over a minute for ImageNet's 1.3 million
    files.

    Args:
        path: The tar file.
        nested_archive: If given, a member of `path` that is a tar file to list instead.

    Raises:
        HopejaxError: If the archive is truncated, corrupt or compressed.
    """
    _, position, archive_size = nested_archive or TarMember("", 0, path.stat().st_size)
    end = position + archive_size
    long_name = b""
    with path.open("rb", buffering=0) as file:
        while position + _BLOCK_BYTES <= end:
            file.seek(position)
            header = file.read(_BLOCK_BYTES)
            if header == bytes(_BLOCK_BYTES):  # The end-of-archive marker.
                return
            size_digits = header[124:136].strip(b"\0 ")
            if not size_digits or size_digits.strip(b"01234567"):
                break
            size = int(size_digits, 8)
            member_type = header[156:157]
            if member_type in (b"L", b"x"):  # A GNU or PAX extended header for the next member.
                content = file.read(min(size, _MAX_EXTENDED_HEADER_BYTES))
                long_name = content if member_type == b"L" else b"".join(_PAX_PATH.findall(content))
            else:
                name = os.fsdecode(long_name.partition(b"\0")[0] or _parse_name(header))
                long_name = b""
                is_regular_file = member_type in (b"0", b"\0")
                if is_regular_file and not is_hidden_or_system(name.rpartition("/")[2]):
                    yield TarMember(name, position + _BLOCK_BYTES, size)
            position += _BLOCK_BYTES + size + -size % _BLOCK_BYTES
    is_truncated = position + _BLOCK_BYTES > end
    actual = f"an archive that ends at byte {end:,}" if is_truncated else "an invalid size field"
    raise HopejaxError(
        f"{path} is truncated, corrupt or not an uncompressed tar file: expected a header at byte "
        f"{position:,}, got {actual}"
    )


def _parse_name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":  # The directory is in a separate field.
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _create_source(
    path: Path, names: PackedNames, spans: np.ndarray, labels: np.ndarray
) -> TarSource:
    path_indices = np.zeros(len(labels), np.uint8)
    return TarSource([path], path_indices, names, spans, labels)


def _validate_archive_exists(path: Path) -> None:
    if not path.is_file():
        raise HopejaxError(
            f"the ImageNet archive {path} is missing: expected a regular file at that path. "
            "Download it from https://image-net.org"
        )


def _index_class_archives(path: Path) -> Arrays:
    """Indexes the images in the nested tar files of `path`, each of which is one class."""
    class_archives = {
        PurePosixPath(member.name).stem: member
        for member in iterate_members(path)
        if member.name.endswith(".tar")
    }
    if not class_archives:
        raise HopejaxError(
            f"{path} must contain one tar file per class, such as n01440764.tar, got none"
        )
    class_names = sorted(class_archives)
    with ThreadPoolExecutor(INDEX_THREAD_COUNT) as pool:
        indexes = list(
            pool.map(lambda name: _index_images(path, class_archives[name]), class_names)
        )
    return {
        "classes": np.array(class_names),
        "counts": np.array([len(index["spans"]) for index in indexes]),
        "names": np.concatenate([index["names"] for index in indexes]),
        "spans": np.concatenate([index["spans"] for index in indexes]),
    }


def _index_images(path: Path, nested_archive: TarMember | None = None) -> Arrays:
    members = iterate_members(path, nested_archive)
    images = sorted(member for member in members if has_image_suffix(member.name))
    if not images:
        location = f"{nested_archive.name} in {path}" if nested_archive else path
        raise HopejaxError(f"{location} must contain image files, got none")
    return {
        "names": PackedNames.from_strings(image.name for image in images).packed,
        "spans": np.array([(image.offset, image.size) for image in images]),
    }

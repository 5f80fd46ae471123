"""Reads the IDX file format of MNIST, Fashion-MNIST, KMNIST and EMNIST."""

import gzip
import math
import re
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hopejax.data.sources import MAX_FILE_BYTES, ArraySource, RawDataset, format_examples
from hopejax.errors import HopejaxError

_FILE_NAME = re.compile(
    r"(?P<prefix>[^.]*?)(?P<split>train|t10k|test)-(?P<content>images|labels)"
    r"[-.]idx[13]-ubyte(\.gz)?"
)
_UINT8_MAGIC_NUMBER = 0x800  # The lowest byte is the number of axes.


class IdxKey(NamedTuple):
    """Identifies an IDX file by its dataset, its split and its content.

    Attributes:
        pattern: A glob pattern that matches all files of the dataset.
        split: "train" or "test".
        content: "images" or "labels".
    """

    pattern: str
    split: str
    content: str


def find_idx_files(directory: Path, nested: bool = True) -> dict[IdxKey, Path]:
    """Returns the IDX files in `directory` and in its `raw` subdirectory.

    Args:
        directory: The directory to search.
        nested: Whether to also search `*MNIST/raw`, where torchvision stores its downloads.
    """
    prefixes = ["", "raw/", "*MNIST/raw/"] if nested else ["", "raw/"]
    paths = sorted(path for prefix in prefixes for path in directory.glob(f"{prefix}*-ubyte*"))
    files: dict[IdxKey, Path] = {}
    for path in filter(Path.is_file, paths):
        match = _FILE_NAME.fullmatch(path.name)
        if match:
            key = IdxKey(
                pattern=str(path.parent / f"{match['prefix']}*"),
                split="train" if match["split"] == "train" else "test",
                content=match["content"],
            )
            files.setdefault(key, path)
    return files


def open_idx_files(files: dict[IdxKey, Path]) -> RawDataset:
    """Reads a dataset into memory, with the distinct label values as its class names.

    Args:
        files: A non-empty result of `find_idx_files`.

    Raises:
        HopejaxError: If `files` belong to several datasets, or if one is missing or corrupt.
    """
    patterns = sorted({key.pattern for key in files})
    if len(patterns) > 1:
        raise HopejaxError(
            f"expected the IDX files of one dataset, got {len(patterns)} file name patterns: "
            f"{format_examples(patterns)}. Move each dataset to a separate directory"
        )
    splits = ["train", "test"] if any(key.split == "test" for key in files) else ["train"]
    arrays = {split: _read_split(files, patterns[0], split) for split in splits}
    label_values = np.unique(np.concatenate([labels for _, labels in arrays.values()]))
    sources = {
        split: ArraySource(images, np.searchsorted(label_values, labels).astype(np.int32))
        for split, (images, labels) in arrays.items()
    }
    class_names = tuple(map(str, label_values))
    return RawDataset(sources["train"], sources.get("test"), class_names, channels=1)


def _read_split(
    files: dict[IdxKey, Path], pattern: str, split: str
) -> tuple[np.ndarray, np.ndarray]:
    """Reads the images (N, H, W, 1) and the labels (N,) of `split`.

    `files` is the result of `find_idx_files`, and `pattern` is the glob pattern of one dataset's
    files.
    """
    images_key = IdxKey(pattern, split, "images")
    labels_key = IdxKey(pattern, split, "labels")
    for key in (images_key, labels_key):
        if key not in files:
            raise HopejaxError(
                f"{pattern} is missing the IDX file of the {split} {key.content}: expected one "
                "file of images and one of labels per split, got only "
                f"{format_examples([path.name for path in files.values()])}"
            )
    images = _read_array(files[images_key], ndim=3)
    labels = _read_array(files[labels_key], ndim=1)
    if len(images) != len(labels):
        raise HopejaxError(
            f"the {split} split of {pattern} must have one label per image, got {len(images)}"
            f" images and {len(labels)} labels"
        )
    if Path(pattern).name.startswith("emnist"):  # EMNIST stores its images in column-major order.
        images = np.ascontiguousarray(images.swapaxes(1, 2))
    return images[..., None], labels


def _read_array(path: Path, ndim: int) -> np.ndarray:
    expected_magic_number = _UINT8_MAGIC_NUMBER + ndim
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic_number, *shape = np.frombuffer(file.read(4 + 4 * ndim), ">u4").tolist()
            size = math.prod(shape)
            if magic_number != expected_magic_number or not 0 < size <= MAX_FILE_BYTES:
                raise ValueError(
                    f"expected the magic number {expected_magic_number:#x} and an array size in "
                    f"[1, {MAX_FILE_BYTES:,}], got magic number {magic_number:#x} and size {size:,}"
                )
            # The extra byte makes the reshape fail if the file is too long.
            return np.frombuffer(bytearray(file.read(size + 1)), np.uint8).reshape(shape)
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise HopejaxError(f"{path} is corrupt, truncated or not an IDX file: {error}") from error

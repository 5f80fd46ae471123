"""Resolves a dataset name or path, detects its format, and opens it."""

import io
import lzma
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from hopejax.data.formats import cifar, idx, imagenet, mnist, parquet, tfds, webdataset
from hopejax.data.formats.directory_tree import find_train_directory
from hopejax.data.formats.image_directory import open_image_directory, open_test_split
from hopejax.data.formats.image_files import list_subdirectories
from hopejax.data.formats.label_options import FOLDERS, LabelOptions, parse_label_options
from hopejax.data.formats.tar_archives import (
    TRAIN_TAR,
    VALIDATION_TAR,
    open_train_tar,
    open_validation_tar,
)
from hopejax.data.sources import RawDataset
from hopejax.errors import HopejaxError
from hopejax.support.disk import expand_local_path

BUNDLED_FILE = Path(__file__).parent / "fashion_mnist" / "subset.npz.xz"
IMAGENET = "imagenet2012"
_BUNDLED_DATASET = "fashion_mnist_subset"
# These names never refer to a directory in the working directory.
_RESERVED_NAMES = (_BUNDLED_DATASET, *cifar.CIFAR_SPECS, IMAGENET)
BUILTIN_DATASETS = (*_RESERVED_NAMES, mnist.NAME)

_DEFAULT_DATA_DIR = "~/tensorflow_datasets"
_HUB_DIRECTORIES = ("imagenet-1k", "imagenet-1k-wds")
_KAGGLE_DIRECTORIES = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC")
_IMAGENET_DIRECTORIES = ("", IMAGENET, "imagenet", *_HUB_DIRECTORIES, *_KAGGLE_DIRECTORIES)


def locate_dataset(name: str, data_dir: str, labels: str = "") -> RawDataset:
    """Finds the dataset `name` and opens it as it is stored, without preprocessing.

    Args:
        name: One of `BUILTIN_DATASETS`, the name of a dataset prepared by TFDS, or a path.
        data_dir: The directory of the named datasets. With "", it is $TFDS_DATA_DIR or
            ~/tensorflow_datasets.
        labels: Where to read the labels from, such as "folders" or a column name. "" detects it.
            See `parse_label_options`.

    Returns:
        The training split, and the test split if one has labels.

    Raises:
        HopejaxError: If the dataset is missing, unreadable or ambiguous.
    """
    data_dir = data_dir or os.environ.get("TFDS_DATA_DIR") or _DEFAULT_DATA_DIR
    try:
        path = get_dataset_path(name)
        if path:
            return _open_path(path, labels)
        return _open_named_dataset(name, expand_local_path(data_dir).absolute())
    except OSError as error:
        raise HopejaxError(f"cannot read the dataset {name!r}: {error}") from error


def get_dataset_path(name: str) -> Path | None:
    """Returns the dataset `name` as an absolute path, or None if no such path exists.

    The result is also None for `_RESERVED_NAMES`, such as "cifar10", even if that path exists.
    """
    if name in ("", *_RESERVED_NAMES):
        return None
    path = expand_local_path(name)
    return path.absolute() if path.exists() else None


def _open_named_dataset(name: str, data_dir: Path) -> RawDataset:
    if name == _BUNDLED_DATASET:
        with np.load(io.BytesIO(lzma.decompress(BUNDLED_FILE.read_bytes()))) as arrays:
            return cifar.create_benchmark_dataset(dict(arrays))
    if name in cifar.CIFAR_SPECS:
        return cifar.open_cifar(name, data_dir)
    if name == mnist.NAME:
        return mnist.open_mnist(data_dir)
    if name == IMAGENET:
        return _open_imagenet(data_dir)
    tfds_directory = tfds.find_prepared_dataset(data_dir, name) if name else None
    if tfds_directory:
        return tfds.open_prepared_dataset(tfds_directory)
    raise HopejaxError(
        f"dataset must be an existing path, a dataset prepared by TFDS in {data_dir}, or one of"
        f" {', '.join(BUILTIN_DATASETS)}, got {name!r}"
    )


def _open_path(path: Path, labels: str) -> RawDataset:
    if labels not in ("", FOLDERS) and path.is_dir():
        return _open_files_or_shards(path, labels)
    has_train_directory = path.is_dir() and find_train_directory(path) is not None
    cifar_name = None if has_train_directory else cifar.detect_cifar(path)
    if cifar_name:
        return cifar.open_cifar(cifar_name, path)
    if not path.is_dir():
        raise HopejaxError(
            f"dataset must be a directory or a CIFAR archive, got the file {path}. If it is an"
            " archive of images, extract it first"
        )
    tfds_directory = tfds.find_newest_version(path) or tfds.find_newest_version(path / IMAGENET)
    if tfds_directory:
        return tfds.open_prepared_dataset(tfds_directory)
    if not has_train_directory:
        parquet_shards = parquet.find_shards(path)
        if parquet_shards:
            return parquet.open_shards(parquet_shards)
        idx_files = idx.find_idx_files(path)
        if idx_files:
            return idx.open_idx_files(idx_files)
    if _has_imagenet_tars(path):
        return _open_imagenet_tars(path)
    for subdirectory in _KAGGLE_DIRECTORIES:
        if (path / subdirectory).is_dir():
            return _open_files_or_shards(path / subdirectory, labels)
    return _open_files_or_shards(path, labels)


def _open_files_or_shards(directory: Path, labels: str) -> RawDataset:
    """Opens `directory` as labeled image files, or falls back to Parquet or WebDataset shards.

    `labels` selects where the labels are read from. See `parse_label_options`.
    """
    try:
        return open_image_directory(directory, labels)
    except HopejaxError:
        parquet_shards = parquet.find_image_shards(directory)
        tar_shards = webdataset.find_shards(directory)
        options = parse_label_options("" if labels == FOLDERS else labels)
        if parquet_shards:
            return parquet.open_shards(parquet_shards, options.source)
        if tar_shards:
            return webdataset.open_shards(tar_shards, options)
        raise


def _open_imagenet(data_dir: Path) -> RawDataset:
    """Opens the first copy of ImageNet under `data_dir`, in any supported format."""
    tfds_directory = tfds.find_prepared_dataset(data_dir, IMAGENET)
    if tfds_directory:
        return tfds.open_prepared_dataset(tfds_directory)
    manual_directory = data_dir / "downloads" / "manual"
    candidates = [data_dir / name for name in _IMAGENET_DIRECTORIES]
    for directory in filter(Path.is_dir, [*candidates, manual_directory]):
        if _has_imagenet_tars(directory):
            return imagenet.apply_official_labels(_open_imagenet_tars(directory))
        if _has_extracted_train_split(directory):
            return imagenet.apply_official_labels(open_image_directory(directory))
        parquet_shards = parquet.find_shards(directory)
        if parquet_shards:
            return imagenet.apply_official_labels(parquet.open_shards(parquet_shards))
    # `data_dir` itself is last, because it may contain the shards of other datasets.
    for directory in filter(Path.is_dir, reversed(candidates)):
        tar_shards = webdataset.find_shards(directory, nested=directory != data_dir)
        if tar_shards:
            dataset = webdataset.open_shards(tar_shards, LabelOptions())
            return imagenet.apply_official_labels(dataset)
    raise HopejaxError(
        f"ImageNet was not found in data_dir={data_dir}. Download {TRAIN_TAR} and {VALIDATION_TAR}"
        f" from https://image-net.org into {manual_directory}, or set data_dir to a directory"
        " with these archives, train and val directories, Parquet or WebDataset shards, or a copy"
        " prepared by TFDS"
    )


def _has_imagenet_tars(directory: Path) -> bool:
    return (directory / TRAIN_TAR).exists() or (directory / VALIDATION_TAR).exists()


def _has_extracted_train_split(directory: Path) -> bool:
    if find_train_directory(directory):
        return True
    subdirectories = list_subdirectories(directory)
    return bool(subdirectories) and imagenet.are_wordnet_ids(subdirectories)


def _open_imagenet_tars(directory: Path) -> RawDataset:
    """Opens each ImageNet split in `directory` from its extracted files or from its archive."""
    train_tar = directory / TRAIN_TAR
    validation_tar = directory / VALIDATION_TAR
    if _has_extracted_train_split(directory):
        dataset = open_image_directory(directory)
        if not validation_tar.exists():
            return dataset
    else:
        dataset = open_train_tar(train_tar)
        if not validation_tar.exists():
            notes: list[str] = []
            test = open_test_split(directory, train_tar, dataset.class_names, notes)
            dataset = replace(dataset, test=test, notes=tuple(notes))
    if dataset.test is not None:
        return dataset
    return replace(dataset, test=open_validation_tar(validation_tar, dataset.class_names))

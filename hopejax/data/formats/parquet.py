"""Opens Hugging Face's Parquet image datasets, such as data/train-00000-of-00294.parquet."""

import itertools
import logging
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hopejax.data.formats.image_files import list_subdirectories
from hopejax.data.formats.indexing import index_shards
from hopejax.data.formats.parquet_shard import (
    ParquetShard,
    has_image_column,
    iterate_image_field,
    load_image_spans,
    read_shard_metadata,
)
from hopejax.data.sources import (
    EVALUATION_SPLIT_NAMES,
    FileSource,
    PackedNames,
    RawDataset,
    RecordMetadata,
    compute_file_stamp,
    format_examples,
    read_file,
)
from hopejax.errors import HopejaxError

_SHARD_NAME = re.compile(
    r"(?P<split>[^.].*)-(?P<index>\d{5})-of-(?P<count>\d{5})(?:-\w+)?\.parquet"
)
_THREAD_COUNT = 4
_SHARD_INDEX, _ROW_INDEX, _OFFSET, _SIZE = range(4)  # The columns of `ParquetSource.locations`.

logger = logging.getLogger("hopejax")


@dataclass(frozen=True)
class ParquetSource:
    """A `Source` of the labeled rows in one split's Parquet shards.

    Attributes:
        shard_paths: The Parquet files.
        data_paths: For each shard, the file that its images are read from.
        locations: Each record's shard index, row index, byte offset and byte size (N, 4).
        labels: The class indices (N,).
        external_source: The image files of the rows that store only a path, if there are any.
        external_indices: The sorted record indices of those rows.
    """

    shard_paths: list[str]
    data_paths: list[str]
    locations: np.ndarray
    labels: np.ndarray
    external_source: FileSource | None
    external_indices: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def read_record(self, index: int) -> tuple[bytes, int]:
        """Returns the encoded image and the label of the record at `index`."""
        position = self._find_external_position(index)
        if self.external_source and position is not None:
            image, _ = self.external_source.read_record(position)
        else:
            shard_index, _, offset, size = self.locations[index].tolist()
            image = read_file(self.data_paths[shard_index], offset, size)
        return image, int(self.labels[index])

    def describe_record(self, index: int) -> str:
        """Returns the row and the shard of the record at `index`, for messages."""
        shard_index, row_index, _, _ = self.locations[index].tolist()
        row = f"row {row_index} of {self.shard_paths[shard_index]}"
        position = self._find_external_position(index)
        if self.external_source and position is not None:
            return f"{self.external_source.describe_record(position)} ({row})"
        return row

    def get_record_metadata(self) -> RecordMetadata:
        """Returns the record sizes and a cache key for the shards, without reading any record."""
        sizes = self.locations[:, _SIZE].copy()
        stamp = compute_file_stamp(self.shard_paths) + self.locations.tobytes()
        if self.external_source:
            external_metadata = self.external_source.get_record_metadata()
            sizes[self.external_indices] = external_metadata.sizes
            stamp += external_metadata.stamp
        return RecordMetadata(sizes, b"", stamp)

    def _find_external_position(self, index: int) -> int | None:
        """Returns the position of the record `index` in `self.external_source`.

        The result is None if the image bytes are stored in the Parquet file instead of a separate
        file.
        """
        position = int(self.external_indices.searchsorted(index))
        return position if index in self.external_indices[position : position + 1] else None


def find_shards(directory: Path) -> dict[str, list[Path]]:
    """Returns the files named like train-00000-of-00294.parquet, as a dict by split name.

    It searches `directory` and its `data` subdirectory.
    """
    split_paths: dict[str, list[Path]] = {}
    for path in sorted([*directory.glob("*.parquet"), *directory.glob("data/*.parquet")]):
        match = _SHARD_NAME.fullmatch(path.name)
        if match:
            split_paths.setdefault(match["split"], []).append(path)
    return split_paths


def find_image_shards(directory: Path) -> dict[str, list[Path]]:
    """Returns the Parquet files with images in `directory` or in one subdirectory, by split.

    Unlike `find_shards`, it accepts unsharded files such as train.parquet, and reads the schemas.

    Raises:
        HopejaxError: If several subdirectories have training shards.
    """
    subdirectories = [directory / name for name in list_subdirectories(directory)]
    datasets = {}
    for candidate in (directory, *subdirectories):
        unsharded_paths = {path.stem: [path] for path in candidate.glob("*.parquet")}
        split_paths = find_shards(candidate) or unsharded_paths
        if "train" in split_paths and _is_image_shard_candidate(split_paths["train"][0]):
            if candidate == directory:
                return split_paths
            datasets[candidate] = split_paths
    if len(datasets) > 1:
        raise HopejaxError(
            f"{directory} contains {len(datasets)} Parquet datasets, expected one. Set dataset to"
            f" one of {format_examples(list(datasets))}"
        )
    return next(iter(datasets.values()), {})


def open_shards(split_paths: dict[str, list[Path]], label_column: str = "") -> RawDataset:
    """Opens Parquet shards. The first call indexes them, and extracts the compressed ones.

    Args:
        split_paths: The shards of each split.
        label_column: The name of the `ClassLabel` column, or "" if there is only one.

    Returns:
        The labeled rows of the training split, and of the first evaluation split that has any.

    Raises:
        HopejaxError: If a shard is missing or corrupt, a label is invalid, or the cache's disk is
            too small for the extracted images.
    """
    if "train" not in split_paths:
        directory = next(iter(split_paths.values()))[0].parent
        raise HopejaxError(
            f"{directory} must have train shards, got only {format_examples(list(split_paths))}"
        )
    train_shards = _read_split_metadata(split_paths["train"], label_column)
    test_shards: list[ParquetShard] = []
    notes = []
    for split in EVALUATION_SPLIT_NAMES:
        if split not in split_paths:
            continue
        shards = _read_split_metadata(split_paths[split], label_column)
        if _has_labels(shards):
            test_shards = shards
            if split != "test":
                notes.append(f"Testing on the {split} split.")
            break

    all_shards = train_shards + test_shards
    _validate_labels(all_shards)
    if not _has_labels(train_shards):
        raise HopejaxError(
            f"the train shards in {train_shards[0].path.parent} must have labeled rows, got none "
            f"in {len(train_shards)} shards. Label the rows with class indices >= 0"
        )
    unlabeled_count = sum((shard.labels < 0).sum() for shard in all_shards)
    if unlabeled_count:
        notes.append(f"Ignoring {unlabeled_count:,} rows that have no label.")
    _prepare_extraction([shard for shard in all_shards if not shard.data_path.exists()])
    return RawDataset(
        train=_create_source(train_shards),
        test=_create_source(test_shards) if test_shards else None,
        class_names=train_shards[0].class_names,
        notes=tuple(notes),
    )


def _is_image_shard_candidate(path: Path) -> bool:
    try:
        return has_image_column(path)
    except (ValueError, OSError):  # `read_shard_metadata` reports a truncated shard.
        return bool(_SHARD_NAME.fullmatch(path.name))


def _has_labels(shards: list[ParquetShard]) -> bool:
    return any((shard.labels >= 0).any() for shard in shards)


def _read_split_metadata(paths: list[Path], label_column: str) -> list[ParquetShard]:
    """Reads the metadata and the `label_column` of the shards at `paths`, which form one split.

    Raises:
        HopejaxError: If a shard is missing from the numbered sequence, or is corrupt.
    """
    matches = filter(None, (_SHARD_NAME.fullmatch(path.name) for path in paths))
    numbering = [(int(match["index"]), int(match["count"])) for match in matches]
    expected_count = numbering[0][1] if numbering else 0
    if numbering != [(index, expected_count) for index in range(expected_count)]:
        raise HopejaxError(
            f"{paths[0].parent} must have {expected_count} consecutively numbered shards in this "
            f"split, got {len(paths)} files: {format_examples([path.name for path in paths])}. "
            "Complete the download, or remove the shards of other versions"
        )
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        return list(pool.map(lambda path: read_shard_metadata(path, label_column), paths))


def _validate_labels(shards: list[ParquetShard]) -> None:
    class_names = shards[0].class_names
    for shard in shards:
        if shard.class_names != class_names:
            raise HopejaxError(
                f"{shard.path} must have the class names of {shards[0].path}"
                f" ({format_examples(class_names)}), got {format_examples(shard.class_names)}"
            )
        invalid_labels = shard.labels[(shard.labels < -1) | (shard.labels >= len(class_names))]
        if invalid_labels.size:
            raise HopejaxError(
                f"the labels in {shard.path} must be -1 or in [0, {len(class_names)}), got"
                f" {invalid_labels[0]}"
            )


def _prepare_extraction(shards: list[ParquetShard]) -> None:
    """Creates the cache directory, and checks that it has space for the images of `shards`."""
    if not shards:
        return
    cache_directory = shards[0].data_path.parent
    cache_directory.mkdir(parents=True, exist_ok=True)
    required_bytes = sum(shard.image_bytes for shard in shards)
    free_bytes = shutil.disk_usage(cache_directory).free
    if required_bytes > free_bytes:
        raise HopejaxError(
            f"extracting the compressed Parquet shards requires {required_bytes / 1e9:.1f} GB, but"
            f" {cache_directory} has {free_bytes / 1e9:.1f} GB free. Set XDG_CACHE_HOME to a"
            " directory on a larger disk"
        )
    logger.info(
        "Extracting %.1f GB of images into %s. Later runs reuse them.",
        required_bytes / 1e9,
        cache_directory,
    )


def _create_source(shards: list[ParquetShard]) -> ParquetSource:
    shard_spans = index_shards(load_image_spans, shards, _THREAD_COUNT)
    shard_locations = [
        np.column_stack([np.full(len(spans), shard_index), np.arange(len(spans)), spans])
        for shard_index, spans in enumerate(shard_spans)
    ]
    labels = np.concatenate([shard.labels for shard in shards])
    is_labeled = labels >= 0
    locations = np.concatenate(shard_locations)[is_labeled]
    labels = labels[is_labeled]

    external_paths = _find_external_images(shards, locations)
    external_indices = np.array(list(external_paths), np.int64)
    external_source = None
    if external_paths:
        root = Path(os.path.commonpath(list({path.parent for path in external_paths.values()})))
        names = PackedNames.from_strings(
            str(path.relative_to(root)) for path in external_paths.values()
        )
        external_source = FileSource(root, names, labels[external_indices])
    return ParquetSource(
        shard_paths=[str(shard.path) for shard in shards],
        data_paths=[str(shard.data_path) for shard in shards],
        locations=locations,
        labels=labels,
        external_source=external_source,
        external_indices=external_indices,
    )


def _find_external_images(shards: list[ParquetShard], locations: np.ndarray) -> dict[int, Path]:
    """Finds the image files of the rows in `shards` that store a path instead of image bytes.

    Args:
        shards: The shards of one split.
        locations: Each record's shard index, row index, byte offset and byte size (N, 4).

    Returns:
        The image paths by record index.
    """
    image_paths = {}
    empty_indices = np.flatnonzero(locations[:, _SIZE] == 0).tolist()
    groups = itertools.groupby(empty_indices, key=lambda index: locations[index, _SHARD_INDEX])
    for shard_index, indices in groups:
        shard = shards[shard_index]
        row_paths = list(iterate_image_field(shard, "path"))
        paths = {index: row_paths[locations[index, _ROW_INDEX]] for index in indices}
        paths = {index: path for index, path in paths.items() if path}
        base_directory = _find_base_directory(shard.path, list(paths.values()))
        image_paths.update({index: base_directory / path for index, path in paths.items()})
    return image_paths


def _find_base_directory(shard_path: Path, image_paths: list[str]) -> Path:
    """Finds the base directory of the relative `image_paths` in the shard at `shard_path`.

    It tries the three nearest ancestors of `shard_path`, then the working directory. If none
    contains any of the images, it returns the directory of `shard_path`.
    """
    # `datasets` stores paths unchanged, so they are relative to its working directory.
    candidates = [*shard_path.absolute().parents[:3], Path.cwd()]
    for image_path in image_paths:
        for candidate in candidates:
            if (candidate / image_path).is_file():
                return candidate
    return candidates[0]

"""Reads datasets that tensorflow-datasets (TFDS) has prepared, offline and without TensorFlow."""

import json
import re
from pathlib import Path

import numpy as np

from hopejax.data.formats.record_files import ArrayRecordShards, TFRecordShards
from hopejax.data.sources import (
    EVALUATION_SPLIT_NAMES,
    RawDataset,
    RecordMetadata,
    compute_file_stamp,
    format_examples,
)
from hopejax.errors import HopejaxError

INFO_FILE = "dataset_info.json"
_SHARD_READERS: dict[str, type[TFRecordShards | ArrayRecordShards]] = {
    "tfrecord": TFRecordShards,
    "array_record": ArrayRecordShards,
}
_VERSION = re.compile(r"\d+\.\d+\.\d+")


class ExampleSource:
    """Reads the `image` and `label` features from the tf.train.Example records of one split.

    Args:
        shard_paths: The split's files.
        record_counts: The number of records in each file.
        file_format: "tfrecord" or "array_record".
        num_classes: The number of classes, which bounds the labels.
    """

    labels = None  # A label is known only after its record is read.

    def __init__(
        self, shard_paths: list[Path], record_counts: list[int], file_format: str, num_classes: int
    ) -> None:
        self._shard_paths = shard_paths
        self._shard_starts = np.cumsum([0, *record_counts])
        self._reader = _SHARD_READERS[file_format](shard_paths, record_counts)
        self._num_classes = num_classes

    def __len__(self) -> int:
        return int(self._shard_starts[-1])

    def read_record(self, index: int) -> tuple[bytes, int]:
        """Returns the encoded image and the label of the record at `index`."""
        image, label = self._parse_record(index)
        if not 0 <= label < self._num_classes:
            raise ValueError(f"the label must be in [0, {self._num_classes}), got {label}")
        return image, label

    def describe_record(self, index: int) -> str:
        """Returns the position and the shard of the record at `index`, for messages."""
        shard_index, position = self._locate_record(index)
        return f"record {position} of {self._shard_paths[shard_index]}"

    def get_record_metadata(self) -> RecordMetadata:
        """Returns the record sizes and a cache key for the shards, without reading any record."""
        return RecordMetadata(
            self._reader.get_record_sizes(), b"", compute_file_stamp(self._shard_paths)
        )

    def is_unlabeled(self) -> bool:
        """Returns whether the first, middle and last records have a negative (missing) label."""
        sample_indices = (0, len(self) // 2, len(self) - 1)
        try:
            return all(self._parse_record(index)[1] < 0 for index in sample_indices)
        except (OSError, ValueError):  # A corrupt record is reported when it is decoded.
            return False

    def _parse_record(self, index: int) -> tuple[bytes, int]:
        from google.protobuf.message import DecodeError
        from tensorflow_datasets.proto import tf_example_pb2

        try:
            record = self._reader.read_record(*self._locate_record(index))
            features = tf_example_pb2.Example.FromString(record).features.feature
            (image,) = features["image"].bytes_list.value
            (label,) = features["label"].int64_list.value
        except (DecodeError, ValueError, RuntimeError) as error:
            raise ValueError(
                "the record is not a tf.train.Example with one 'image' and one 'label': parsing "
                f"record {index} raised {type(error).__name__}: {error}"
            ) from error
        return image, label

    def _locate_record(self, index: int) -> tuple[int, int]:
        """Returns the shard of the record at `index`, and its position in that shard."""
        shard_index = int(self._shard_starts.searchsorted(index, "right")) - 1
        return shard_index, index - int(self._shard_starts[shard_index])


def find_prepared_dataset(data_dir: Path, name: str) -> Path | None:
    """Returns the version directory of the dataset `name`, or None if it is not prepared.

    Args:
        data_dir: TFDS's data directory, or the directory of the dataset itself.
        name: "NAME", optionally followed by "/CONFIG" and ":VERSION".
    """
    base_name, _, version = name.partition(":")
    for directory in (data_dir / base_name, _get_default_config_directory(data_dir / base_name)):
        version_directory = find_newest_version(directory / version)
        if version_directory:
            return version_directory
    version_directory = find_newest_version(data_dir)
    if version_directory and _read_json(version_directory / INFO_FILE).get("name") == name:
        return version_directory
    return None


def find_newest_version(directory: Path) -> Path | None:
    """Returns the directory of the newest prepared version of the TFDS dataset in `directory`.

    The result is `directory` itself if it contains `INFO_FILE`, and None if no version does.
    """
    if (directory / INFO_FILE).is_file():
        return directory
    info_paths = _get_default_config_directory(directory).glob(f"*.*.*/{INFO_FILE}")
    versions = [path.parent for path in info_paths if _VERSION.fullmatch(path.parent.name)]
    return max(versions, key=lambda path: list(map(int, path.name.split("."))), default=None)


def open_prepared_dataset(directory: Path) -> RawDataset:
    """Opens the dataset in the version directory `directory`.

    Returns:
        The training split, and the first evaluation split that has labels.

    Raises:
        HopejaxError: If the format is unsupported, or a feature, split or shard is missing.
    """
    info = _read_json(directory / INFO_FILE)
    file_format = info.get("fileFormat", "tfrecord")
    if file_format not in _SHARD_READERS:
        raise HopejaxError(
            f"the file format of {directory} must be tfrecord or array_record, got {file_format!r}"
        )
    record_counts = {
        split["name"]: [int(count) for count in split.get("shardLengths", [])]
        for split in info.get("splits", [])
    }
    if not any(record_counts.get("train", [])):
        split_sizes = {split: sum(counts) for split, counts in record_counts.items()}
        raise HopejaxError(
            f"{directory} must have a non-empty train split, got the split sizes {split_sizes}"
        )
    class_names = _read_class_names(directory)

    def open_split(split: str) -> ExampleSource:
        shard_paths = sorted(directory.glob(f"*-{split}.{file_format}-*[0-9]"))
        expected_count = len(record_counts[split])
        if len(shard_paths) != expected_count:
            raise HopejaxError(
                f"{directory} must have {expected_count} {split} shards, got {len(shard_paths)}"
            )
        return ExampleSource(shard_paths, record_counts[split], file_format, len(class_names))

    train = open_split("train")
    for split in EVALUATION_SPLIT_NAMES:
        if not any(record_counts.get(split, [])):
            continue
        test = open_split(split)
        if not test.is_unlabeled():
            notes = () if split == "test" else (f"Testing on the {split} split.",)
            return RawDataset(train, test, class_names, notes)
    return RawDataset(train, None, class_names)


def _get_default_config_directory(directory: Path) -> Path:
    """Returns the subdirectory of TFDS's default config, or `directory` if it has no configs."""
    metadata_path = directory / ".config" / "metadata.json"
    if not metadata_path.is_file():
        return directory
    return directory / _read_json(metadata_path).get("default_config_name", "")


def _read_class_names(directory: Path) -> tuple[str, ...]:
    names_path = directory / "label.labels.txt"
    if names_path.is_file():
        lines = names_path.read_text("utf-8-sig", "replace").splitlines()
        class_names = tuple(line.strip() for line in lines if line.strip())
        if class_names:
            return class_names
    features = _read_json(directory / "features.json").get("featuresDict", {}).get("features", {})
    num_classes = int(features.get("label", {}).get("classLabel", {}).get("numClasses", 0))
    if not num_classes or "image" not in features:
        raise HopejaxError(
            f"{directory} must have an 'image' feature and a 'label' feature of type ClassLabel "
            f"with at least 1 class, got the features {format_examples(list(features)) or 'none'} "
            f"and {num_classes} classes"
        )
    return tuple(map(str, range(num_classes)))


def _read_json(path: Path) -> dict:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise HopejaxError(f"{path} is not valid JSON: {error}") from error

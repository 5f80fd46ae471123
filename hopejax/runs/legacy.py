"""Upgrades run directories of formats 1 to 10, so that other modules need not handle them.

Stored files are upgraded in memory when they are loaded, and on disk when the run resumes. A run
keeps its split, whose policies are in `data/legacy_split.py`. docs/runs.md lists the formats.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from hopejax.config.fields import STORED_DEFAULTS, FieldRole, get_fields_with_role
from hopejax.data import Dataset
from hopejax.data.dataset import iterate_successful_results
from hopejax.data.fingerprint import is_same_data
from hopejax.data.formats.locate import IMAGENET, get_dataset_path, locate_dataset
from hopejax.data.image_keys import match_records, read_all_keys
from hopejax.data.legacy_split import CURRENT_POLICY, POSITION_POLICY, get_split_policy
from hopejax.data.sources import RawDataset
from hopejax.errors import HopejaxError
from hopejax.factory import get_worker_count, open_configured_dataset
from hopejax.runs.metadata import ImageKeys, RunMetadata
from hopejax.runs.metrics import MAX_COSINE_PREFIX
from hopejax.support.disk import expand_local_path

# The data fields that do not specify a location, such as `image_size`.
DATA_OPTION_FIELDS = frozenset(get_fields_with_role(FieldRole.DATA)).difference(
    get_fields_with_role(FieldRole.LOCATION)
)
_METADATA_DEFAULTS: dict[str, Any] = {
    "start_weights": "",
    "network": {},
    "conversion": None,
    "pretrained": None,
    "custom_parts": None,
}


def upgrade_metadata(document: dict[str, Any]) -> dict[str, Any]:
    """Returns `document`, a parsed config.json, with defaults for keys that old formats lack."""
    return _METADATA_DEFAULTS | document | {"config": STORED_DEFAULTS | document["config"]}


def upgrade_metrics(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the metrics `record` with "largest_cosine/" of formats 6 to 10 as "max_cosine/"."""
    return {name.replace("largest_cosine/", MAX_COSINE_PREFIX): record[name] for name in record}


def upgrade_key_arrays(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Returns `arrays`, read from image_keys.npz, with `has_content_keys` defaulting to False."""
    return {"has_content_keys": False, **arrays}


def needs_key_upgrade(keys: ImageKeys | None) -> bool:
    """Returns whether the image hashes `keys` are None, or hash file bytes instead of pixels."""
    return keys is None or not keys.has_content_keys


def upgrade_image_keys(
    keys: ImageKeys | None, metadata: RunMetadata, run_paths: Sequence[str], dataset_name: str
) -> ImageKeys | None:
    """Computes the pixel hashes of a legacy run's images by reading its dataset from disk.

    Args:
        keys: The run's stored hashes of file bytes, or None if it has none.
        metadata: The run's metadata.
        run_paths: Candidate paths of the run's dataset.
        dataset_name: Name or path of a dataset to try last, in case the run's dataset was moved.

    Returns:
        The image hashes, or None if `keys` is None and no candidate has the run's fingerprint.
    """
    if keys and not len(keys.tested_on):
        run_paths = []  # The run was converted from a checkpoint, whose dataset is unknown.
    is_run_dataset = list(run_paths) == [dataset_name]
    for name in dict.fromkeys([*run_paths, dataset_name]):
        # Opening a named dataset that the user did not request could start a download.
        if not (get_dataset_path(name) or name == IMAGENET or is_run_dataset):
            continue
        with contextlib.suppress(HopejaxError):
            if keys:
                keys = _add_content_keys(keys, metadata, name)
                continue
            dataset = reopen_run_dataset(metadata, name)
            if dataset:
                return ImageKeys.create(dataset)
    return keys


def get_comparable_test_keys(keys: ImageKeys, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Selects hashes of the same type from a run's test keys and from a dataset's records.

    Args:
        keys: The run's stored image keys.
        records: The hash records of the images to compare with.

    Returns:
        The run's test keys and the keys of `records`. Both are pixel hashes if
        `keys.has_content_keys` is set, and otherwise hashes of file bytes.
    """
    if keys.has_content_keys:
        return keys.tested_on, records["content"]
    # A run converted from an earlier format also has the keys that `upgrade_image_keys` added.
    added_keys = np.setdiff1d(records["content"], records["bytes"])
    return keys.tested_on[~np.isin(keys.tested_on, added_keys)], records["bytes"]


def has_unfiltered_test_split(metadata: RunMetadata, dataset: Dataset) -> bool:
    """Returns whether the run of `metadata` has a legacy format that did not hash `dataset`.

    Without image hashes, the run could not exclude test images that its initial weights were
    trained on. It must therefore be resumed with the complete test split.
    """
    image_count = len(dataset.train) + len(dataset.test)
    return not get_split_policy(metadata.data_fingerprint).should_store_image_keys(image_count)


def may_overlap_training_data(
    metadata: RunMetadata,
    history: list[dict[str, Any]],
    dataset_name: str,
    class_names: Sequence[str],
    image_count: int,
) -> bool:
    """Returns whether a dataset may overlap the training data of a run without image hashes.

    The result is True if the dataset has the run's dataset path, or if it has more than half of the
    run's classes and more than half as many images as the run trained on.

    Args:
        metadata: The run's metadata.
        history: The run's metrics records.
        dataset_name: Name or path of the dataset.
        class_names: The dataset's class names.
        image_count: Number of images in the dataset.
    """
    path = get_dataset_path(dataset_name)
    if path:
        # Before format 3, the path was stored as the user typed it, so it may be relative.
        stored_path = expand_local_path(metadata.config.dataset)
        suffix = tuple(part for part in stored_path.parts if part != "..")
        if suffix and path.resolve().parts[-len(suffix) :] == suffix:
            return True
        if stored_path.exists() and path.samefile(stored_path):
            return True
    steps_per_epoch = history[0]["step"] // history[0]["epoch"] if history else 0
    shared_class_count = len(set(class_names) & set(metadata.class_names))
    has_most_classes = 2 * shared_class_count > len(metadata.class_names)
    return has_most_classes and 2 * image_count > steps_per_epoch * metadata.config.batch_size


def locate_run_dataset(metadata: RunMetadata, name: str, data_dir: str) -> list[RawDataset]:
    """Opens the dataset `name` with each `labels` value that a stored run may have used.

    Older run formats interpreted `config.labels` differently, so several values can apply.

    Args:
        metadata: The run's metadata.
        name: Name or path of the dataset.
        data_dir: Directory of the named datasets.

    Returns:
        At least one dataset. Those with the run's class names come first.

    Raises:
        HopejaxError: If the dataset cannot be read with any of the options.
    """
    policy = get_split_policy(metadata.data_fingerprint)
    candidates = iterate_successful_results(
        lambda labels: locate_dataset(name, data_dir, labels),
        policy.list_label_options(name, metadata.config.labels),
    )
    return sorted(candidates, key=lambda candidate: candidate.class_names != metadata.class_names)


def reopen_run_dataset(metadata: RunMetadata, name: str, **overrides: Any) -> Dataset | None:
    """Opens the dataset `name` with the options and the train/test split of a stored run.

    Args:
        metadata: The run's metadata.
        name: Name or path of the dataset.
        **overrides: Values that replace the data fields of the run's config.

    Returns:
        The dataset, or None if its fingerprint differs from the run's.
    """
    dataset = open_configured_dataset(
        metadata.config, dataset=name, run_fingerprint=metadata.data_fingerprint, **overrides
    )
    return dataset if is_same_data(dataset.fingerprint, metadata.data_fingerprint) else None


def apply_run_split(dataset: Dataset, run_fingerprint: str) -> Dataset:
    """Reopens `dataset` with the train/test split algorithm of a stored run, if it differs.

    Args:
        dataset: An open dataset. It is returned unchanged if it does not support reopening.
        run_fingerprint: The run's dataset fingerprint, which identifies its split policy, or "" to
            keep the current split.
    """
    if not run_fingerprint or not dataset.reopen:
        return dataset
    if is_same_data(run_fingerprint, dataset.fingerprint):
        return dataset
    if get_split_policy(run_fingerprint) is get_split_policy(dataset.fingerprint):
        return dataset
    return dataset.reopen(run_fingerprint)


def apply_source_split(dataset: Dataset, source: RunMetadata) -> Dataset:
    """Reopens `dataset` with the train/test split of `source`, if that run used the same data.

    With a different split, most test images would be training images of `source`.

    Args:
        dataset: The new run's dataset. It is returned unchanged if its test split is not held out
            of its training data, or if its data differs from the source run's.
        source: Metadata of the run in `config.init_from`.
    """
    if not dataset.is_held_out or source.class_names != dataset.class_names:
        return dataset
    try:
        candidate = apply_run_split(dataset, source.data_fingerprint)
    except HopejaxError:  # The source's format could not read this layout, such as a label table.
        return dataset
    return candidate if is_same_data(candidate.fingerprint, source.data_fingerprint) else dataset


def has_same_data_options(config: ConfigDict, metadata: RunMetadata) -> bool:
    """Returns whether `config` and `metadata.config` agree on all `DATA_OPTION_FIELDS`.

    Before run format 4, config.json stored these fields from the config even if the `Dataset`
    argument was opened with different values. Resuming such a run requires the stored values.
    """
    return all(metadata.config[name] == config[name] for name in DATA_OPTION_FIELDS)


def get_fields_added_after_run(metadata: RunMetadata) -> set[str]:
    """Returns the config fields that did not exist in the run format of `metadata`.

    These fields are not compared when the run resumes.
    """
    if get_split_policy(metadata.data_fingerprint) is POSITION_POLICY:
        return {"white_level"}
    return set()


def get_size_dependent_fields(metadata: RunMetadata) -> dict[str, Any]:
    """Returns `batch_size` and `epochs` from `metadata` if its run has a legacy train/test split.

    Fine-tuning derives both from the number of training images, which the current split algorithm
    would change. The result is empty for a run that uses the current algorithm.
    """
    if get_split_policy(metadata.data_fingerprint) is CURRENT_POLICY:
        return {}
    return {name: metadata.config[name] for name in ("batch_size", "epochs")}


def _add_content_keys(keys: ImageKeys, metadata: RunMetadata, name: str) -> ImageKeys:
    """Adds the pixel hash of each image whose file hash is in `keys`, and returns the result.

    Args:
        keys: A legacy run's hashes of file bytes.
        metadata: The run's metadata, which has the options for reading the dataset.
        name: Name or path of the dataset that contains the images.
    """
    raw_dataset = locate_run_dataset(metadata, name, metadata.config.data_dir)[0]
    sources = [source for source in (raw_dataset.train, raw_dataset.test) if source is not None]
    workers = get_worker_count(metadata.config)
    records = np.concatenate([read_all_keys(source, workers) for source in sources])

    def extend_keys(run_keys: np.ndarray) -> np.ndarray:
        return np.union1d(run_keys, records["content"][match_records(records, run_keys)])

    return keys._replace(
        trained_on=extend_keys(keys.trained_on), tested_on=extend_keys(keys.tested_on)
    )


def upgrade_checkpoint_arrays(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the checkpoint `arrays` of a training run with the keys of the current format."""
    if "epoch_loss_sum" in arrays:  # Before format 11, a partial epoch's error count is unknown.
        error_count = np.iinfo(np.int32).min if arrays["epoch_loss_sum"] else 0
        arrays = {"epoch_error_count": np.array(error_count, np.int32), **arrays}
    renamed_paths = {"optimizer/penalty/count": "optimizer/penalty/beta_step"}
    return {renamed_paths.get(path, path): array for path, array in arrays.items()}

"""Opens the dataset of a run, and removes test images that its initial weights were trained on."""

import dataclasses
import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from hopejax.data import ArraySplit, Dataset, Split
from hopejax.data.fingerprint import is_same_data
from hopejax.data.image_keys import match_records
from hopejax.data.splits import SplitSubset
from hopejax.errors import HopejaxError
from hopejax.factory import merge_dataset_fields, open_configured_dataset
from hopejax.runs import legacy
from hopejax.runs.directory import RunDirectory
from hopejax.runs.metadata import ImageKeys, WarmStartInfo
from hopejax.runs.provenance import StoredRun
from hopejax.runs.restore import compute_run_digest, compute_weights_digest, restore_weights
from hopejax.runs.resume import MUTABLE_FIELDS
from hopejax.support.text import escape_control_characters
from hopejax.training.distributed import DeviceMesh

_MAX_LOGGED_CLASSES = 20

logger = logging.getLogger("hopejax")


class RunData(NamedTuple):
    """Holds the config, dataset and warm-start metadata that `prepare_run_data` returns.

    Attributes:
        config: The config, with data fields that describe `dataset`.
        dataset: The dataset, without the test images that the initial weights were trained on.
        start: The metadata inherited from `config.init_from`. It is set on host 0 only.
    """

    config: ConfigDict
    dataset: Dataset
    start: WarmStartInfo


class _RelatedRuns(NamedTuple):
    """Holds the run that is being resumed and the run that supplies the initial weights.

    Only host 0 reads run directories, so both fields are None on the other hosts.

    Attributes:
        resumed: The run in the workdir, if it has a checkpoint.
        source: The run in `config.init_from`, if that is set.
    """

    resumed: StoredRun | None = None
    source: StoredRun | None = None


def prepare_run_data(
    config: ConfigDict, dataset: Dataset | None, mesh: DeviceMesh, workdir: str | Path | None
) -> RunData:
    """Opens the dataset of a new or resumed run.

    Test images that the initial weights in `config.init_from` were trained on are removed. This is
    a collective operation: all hosts must call it. Only host 0 reads run directories.

    Args:
        config: A validated config.
        dataset: The dataset to use, or None to open the one that `config` describes.
        mesh: The devices and hosts of the run.
        workdir: The run directory, or None to ignore any stored run.

    Returns:
        The resolved config, the dataset and the warm-start metadata.

    Raises:
        HopejaxError: If the dataset cannot be opened, if the hosts have different configs or
            datasets, or if the initial weights may have been trained on all test images.
    """
    runs = _find_related_runs(config, workdir) if mesh.is_leader else _RelatedRuns()
    config, dataset = _open_run_dataset(config, dataset, runs, mesh)
    _validate_hosts_match(config, dataset, mesh)
    start, test_mask = _resolve_warm_start(config, dataset, runs)
    dataset = _filter_test_split(dataset, mesh.broadcast(test_mask), config.init_from)
    for note in (*dataset.notes, _format_class_counts(dataset)):
        logger.info("%s", escape_control_characters(note))
    return RunData(config, dataset, start)


def select_labelled_subset(train: Split, count: int, seed: int) -> Split:
    """Returns a random subset of `count` images of `train`, stratified by class.

    The classes get equal image counts as far as their sizes allow. If the labels of `train` are not
    known in advance, the subset is sampled uniformly.

    Args:
        train: The training split.
        count: Number of images to select. 0 selects all.
        seed: Random seed.

    Raises:
        HopejaxError: If `count` exceeds the size of `train`.
    """
    if count > len(train):
        raise HopejaxError(
            f"config.labelled_images must be <= the number of training images ({len(train):,}), "
            f"got {count:,}."
        )
    if not count:
        return train
    order = np.random.RandomState(seed).permutation(len(train))
    if train.known_labels is not None:
        ranks = _compute_ranks_within_class(train.known_labels[order])
        order = order[np.argsort(ranks, kind="stable")]
    mask = np.isin(np.arange(len(train)), order[:count])
    if isinstance(train, ArraySplit):  # Only an `ArraySplit` can be kept in device memory.
        return ArraySplit(train.images[mask], train.labels[mask])
    return SplitSubset(train, mask)


def _find_related_runs(config: ConfigDict, workdir: str | Path | None) -> _RelatedRuns:
    resumed = None
    if workdir is not None:
        directory = RunDirectory(workdir)
        if directory.checkpoints.all_steps():
            resumed = StoredRun(directory)
    source = StoredRun(RunDirectory(config.init_from)) if config.init_from else None
    return _RelatedRuns(resumed, source)


def _open_run_dataset(
    config: ConfigDict, dataset: Dataset | None, runs: _RelatedRuns, mesh: DeviceMesh
) -> tuple[ConfigDict, Dataset]:
    """Opens the dataset with the train/test split of the resumed run or of `config.init_from`.

    Args:
        config: A validated config.
        dataset: The dataset to use, or None to open the one that `config` describes.
        runs: The resumed run and the run in `config.init_from`, as read by host 0.
        mesh: The device mesh, used to broadcast host 0's dataset fingerprint.

    Returns:
        `config` with data fields that describe the dataset, and the dataset.
    """
    resumed = runs.resumed.metadata if runs.resumed else None
    (run_fingerprint,) = mesh.broadcast_strings([resumed.data_fingerprint if resumed else ""])
    if dataset is None:
        dataset = open_configured_dataset(config, run_fingerprint=run_fingerprint)
    else:
        origin = dataset.origin
        if mesh.reduce_any(resumed is not None and legacy.has_same_data_options(config, resumed)):
            origin = origin | {name: config[name] for name in legacy.DATA_OPTION_FIELDS}
        config = merge_dataset_fields(config, origin)
        dataset = legacy.apply_run_split(dataset, run_fingerprint)

    if runs.source and not resumed:
        dataset = legacy.apply_source_split(dataset, runs.source.metadata)
    # Only host 0 can read the source run, so the other hosts adopt its split policy.
    (leader_fingerprint,) = mesh.broadcast_strings([dataset.fingerprint])
    return config, legacy.apply_run_split(dataset, leader_fingerprint)


def _validate_hosts_match(config: ConfigDict, dataset: Dataset, mesh: DeviceMesh) -> None:
    """Raises `HopejaxError` if `config` or `dataset` differs between the hosts of `mesh`.

    Config fields that do not affect the computation, such as paths, may differ.
    """
    fields = {name: value for name, value in config.items() if name not in MUTABLE_FIELDS}
    # These two may change on resuming, but determine when collective operations happen.
    intervals = (config.eval_every, config.dynamics_every)
    if not mesh.is_equal_across_hosts((dataset.fingerprint, intervals, fields)):
        raise HopejaxError(
            "Config or dataset mismatch between hosts: expected the same config fields and "
            f"dataset fingerprint on all hosts (this host has {dataset.fingerprint}). Start every "
            "host with the same --config flags and dataset."
        )


def _resolve_warm_start(
    config: ConfigDict, dataset: Dataset, runs: _RelatedRuns
) -> tuple[WarmStartInfo, np.ndarray]:
    """Reads the metadata of the initial weights, and masks test images they were trained on.

    Args:
        config: A validated config.
        dataset: The run's dataset.
        runs: The resumed run and the run in `config.init_from`.

    Returns:
        The metadata inherited from `runs.source`, and a boolean mask over `dataset.test` that is
        False for the images that the initial weights were trained on.
    """
    resumed, source = runs
    records = dataset.test.records
    test_mask = np.ones(len(dataset.test), bool)
    if source is None:
        return WarmStartInfo(), test_mask

    if resumed and _has_fixed_test_split(resumed, dataset):
        keys = resumed.stored_keys
        has_same_data = is_same_data(resumed.metadata.data_fingerprint, dataset.fingerprint)
        if keys and has_same_data and records is not None:
            is_trained_on = match_records(records, keys.trained_on)
            test_mask = match_records(records, keys.tested_on) | ~is_trained_on
        # The source need not exist any more, and `init_from` may be the workdir itself.
        is_workdir = source.directory.path == resumed.directory.path
        weights_digest = "" if is_workdir else compute_run_digest(source.directory.path)
        return WarmStartInfo(weights_digest), test_mask

    start = _load_warm_start_info(source, config, dataset)
    if records is not None:
        test_mask = ~match_records(records, start.trained_on)
    return start, test_mask


def _has_fixed_test_split(resumed: StoredRun, dataset: Dataset) -> bool:
    """Returns whether the test images of `resumed` are known without reading `config.init_from`.

    The result is True if `resumed` stores the hashes of its images, if `dataset` has no image
    hashes to filter by, or if `resumed` has a legacy format that excluded no test images.
    """
    return (
        resumed.stored_keys is not None
        or dataset.test.records is None
        or legacy.has_unfiltered_test_split(resumed.metadata, dataset)
    )


def _load_warm_start_info(source: StoredRun, config: ConfigDict, dataset: Dataset) -> WarmStartInfo:
    """Loads the weights digest, pretrained checkpoint and training image hashes of a source run.

    Args:
        source: The run in `config.init_from`.
        config: The new run's config.
        dataset: The new run's dataset.

    Raises:
        HopejaxError: If `source` has no image hashes, and may have trained on `dataset.test`.
    """
    metadata = source.metadata
    predictor, checkpoint = restore_weights(source.directory)
    start = WarmStartInfo(compute_weights_digest(predictor), pretrained=metadata.pretrained)
    if not source.stored_keys and is_same_data(metadata.data_fingerprint, dataset.fingerprint):
        keys = ImageKeys.create(dataset)
    else:
        keys = source.load_image_keys(config.dataset)
    if keys:
        return start._replace(trained_on=keys.trained_on)
    if dataset.is_held_out and legacy.may_overlap_training_data(
        metadata,
        checkpoint.history,
        dataset_name=config.dataset,
        class_names=dataset.class_names,
        image_count=len(dataset.train) + len(dataset.test),
    ):
        raise HopejaxError(
            "Cannot rule out test data leakage: the run in config.init_from="
            f"{source.directory.path} has no record of its training images, which may include "
            f"those held out of config.dataset={config.dataset}. Add a test split to the dataset, "
            "with images that the run did not train on."
        )
    return start


def _filter_test_split(dataset: Dataset, test_mask: np.ndarray, init_from: str) -> Dataset:
    """Returns `dataset` with only the test images for which `test_mask` is True.

    `init_from` is the path of the run that trained on the other test images. It is named in the
    dataset's notes, and in the `HopejaxError` that is raised if no test image remains.
    """
    if test_mask.all():
        return dataset
    if not test_mask.any():
        raise HopejaxError(
            f"The run in config.init_from={init_from} has trained on all {len(test_mask):,} test "
            "images, but evaluation requires at least 1 unseen image. Add a test split to the "
            "dataset, with images that the run did not train on."
        )
    leaked_count = (~test_mask).sum()
    note = f"Excluding {leaked_count:,} test images that the run in {init_from} has trained on."
    test = SplitSubset(dataset.test, test_mask)
    return dataclasses.replace(dataset, test=test, notes=(*dataset.notes, note))


def _compute_ranks_within_class(labels: np.ndarray) -> np.ndarray:
    """Returns for each of `labels` the number of equal labels that precede it."""
    order = np.argsort(labels, kind="stable")
    sorted_labels = labels[order]
    ranks = np.empty(len(labels), int)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(sorted_labels, sorted_labels)
    return ranks


def _format_class_counts(dataset: Dataset) -> str:
    """Formats up to `_MAX_LOGGED_CLASSES` classes of `dataset`, with image counts if known."""
    names = dataset.class_names
    train_labels = dataset.train.known_labels
    test_labels = dataset.test.known_labels
    heading = "Classes"
    entries = list(names)
    size_range = ""
    if train_labels is not None and test_labels is not None:
        train_counts = np.bincount(train_labels, minlength=len(names))
        test_counts = np.bincount(test_labels, minlength=len(names))
        heading = "Classes (training + test images)"
        entries = [
            f"{name} ({train_count:,} + {test_count:,})"
            for name, train_count, test_count in zip(names, train_counts, test_counts, strict=True)
        ]
        size_range = f", each with {train_counts.min():,} to {train_counts.max():,} training images"
    message = f"{heading}: {', '.join(entries[:_MAX_LOGGED_CLASSES])}"
    if len(names) > _MAX_LOGGED_CLASSES:
        message += f" and {len(names) - _MAX_LOGGED_CLASSES:,} more{size_range}"
    return message

"""Evaluates a trained model on its run's test images, or on another dataset."""

import logging
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hopejax.data import Dataset, Split, StreamedSplit
from hopejax.data.dataset import ARRAY_DATASET_NAME, iterate_successful_results
from hopejax.data.decoding.preprocess import Preprocessor
from hopejax.data.formats.locate import locate_dataset
from hopejax.data.image_keys import match_records, read_all_keys
from hopejax.data.sources import Source, select_records
from hopejax.data.splits import SplitSubset
from hopejax.errors import HopejaxError
from hopejax.factory import get_preprocessing_options, get_worker_count
from hopejax.inference.adaptation import AdaptedSplit, can_convert_channels, match_classes
from hopejax.inference.model import TrainedModel
from hopejax.inference.statistics import ClassMetrics, compute_class_metrics, compute_error_interval
from hopejax.runs import legacy
from hopejax.runs.metrics import list_top_confusions
from hopejax.runs.provenance import StoredRun, find_candidate_paths
from hopejax.support.text import escape_control_characters
from hopejax.training.distributed import DeviceMesh
from hopejax.training.evaluation import Evaluator

logger = logging.getLogger("hopejax")


class Evaluation(NamedTuple):
    """The result of `evaluate`.

    Attributes:
        images: A description of the images that were evaluated.
        scored: Number of images that were evaluated.
        unreadable: Number of unreadable images, which the metrics exclude.
        error: Top-1 error, in percent.
        top5_error: Top-5 error, in percent.
        loss: Mean cross-entropy.
        confusions: (true class, predicted class, count) of the most frequent errors, in order.
        error_interval: The bounds of the 95% Wilson score interval of `error`, in percent.
        classes: The precision and recall of each class that has images or predictions, in the order
            of the model's classes.
    """

    images: str
    scored: int
    unreadable: int
    error: float
    top5_error: float
    loss: float
    confusions: list[tuple[str, str, int]]
    error_interval: tuple[float, float]
    classes: list[ClassMetrics]


class _EvaluationData(NamedTuple):
    """Holds the split to evaluate, its class names, and a description for the user."""

    split: Split
    class_names: tuple[str, ...]
    description: str


def evaluate(
    model: TrainedModel,
    dataset: Dataset | str | Path | None = None,
    *,
    data_dir: str | None = None,
    labels: str = "",
) -> Evaluation:
    """Computes a model's classification error and loss, and the precision and recall of each class.

    The model runs in the dtype that it was trained in. Images that the run trained on are excluded.
    Classes are matched by name.

    Args:
        model: A model from `load_model`.
        dataset: A dataset name, a path or a `Dataset`. Its test split is evaluated, or all its
            images if it has none. None selects the run's test images.
        data_dir: Directory of the named datasets. The default is the run's `config.data_dir`.
        labels: Where to read the labels if a directory has several label sources, as in
            `open_dataset`.

    Returns:
        An `Evaluation`.

    Raises:
        HopejaxError: If the dataset cannot be opened, has a class that the model lacks, or has only
            training images; or if `dataset` is None and the run's test images are missing.

    Examples:
        >>> from hopejax.analysis import load_model
        >>> result = evaluate(load_model("runs/example"))
        >>> result.images, result.scored
        ('the test split of fashion_mnist_subset', 1000)
        >>> result.error_interval[0] < result.error < result.error_interval[1]
        True
        >>> result.classes[1].name
        'Trouser'
    """
    run = StoredRun(model.run_directory)
    if data_dir is None:
        data_dir = find_candidate_paths(model.config.data_dir, run.directory)[0]
    if dataset is None:
        data = _find_run_test_data(model, run, data_dir)
    elif isinstance(dataset, Dataset):
        data = _select_unseen_test_data(model, run, dataset)
    else:
        data = _open_unseen_data(model, run, str(dataset), data_dir, labels)
    return _compute_metrics(model, _adapt_split_to_model(model, data), data.description)


def _find_run_test_data(model: TrainedModel, run: StoredRun, data_dir: str) -> _EvaluationData:
    """Finds the test images of `run`, trying each candidate path of its dataset in order.

    `model` is the run's model, and `data_dir` the directory of the named datasets.

    Raises:
        HopejaxError: If the run has no test images on disk, or no candidate contains all of them.
    """
    if model.config.dataset == ARRAY_DATASET_NAME:
        raise HopejaxError(
            f"dataset is required, because the run in {run.directory.path} was trained on "
            "in-memory arrays. Use evaluate(model, dataset) or hopejax evaluate RUN DATASET."
        )
    if run.stored_keys and not len(run.stored_keys.tested_on):
        raise HopejaxError(
            f"dataset is required, because the export or conversion {run.directory.path} has "
            "no test images. Use evaluate(model, dataset) or hopejax evaluate RUN DATASET."
        )
    paths = find_candidate_paths(model.config.dataset, run.directory)
    return next(
        iterate_successful_results(
            lambda name: _open_run_test_data(model, run, name, data_dir), paths
        )
    )


def _open_run_test_data(
    model: TrainedModel, run: StoredRun, name: str, data_dir: str
) -> _EvaluationData:
    """Opens the test images of `run` in the dataset `name`, preprocessed for `model`.

    `data_dir` is the directory of the named datasets.

    Raises:
        HopejaxError: If the dataset lacks any of the run's test images.
    """
    if run.stored_keys:
        for raw_dataset in legacy.locate_run_dataset(run.metadata, name, data_dir):
            source = raw_dataset.test
            if model.config.validation or source is None:
                source = raw_dataset.train
            records = read_all_keys(source, get_worker_count(model.config))
            test_keys, source_keys = legacy.get_comparable_test_keys(run.stored_keys, records)
            if np.isin(test_keys, source_keys).all():
                split = _create_streamed_split(
                    model, source, _compute_intersection_mask(source_keys, test_keys)
                )
                description = _describe_split(name, is_held_out=source is raw_dataset.train)
                return _EvaluationData(split, raw_dataset.class_names, description)
    else:
        dataset = legacy.reopen_run_dataset(run.metadata, name, data_dir=data_dir)
        if dataset:
            description = _describe_split(name, dataset.is_held_out)
            return _EvaluationData(dataset.test, dataset.class_names, description)
    raise HopejaxError(
        f"The dataset {name} has changed since the run in {run.directory.path}: it must contain "
        "all of the run's test images, but some are missing or modified. Restore them, or pass "
        "the dataset explicitly: hopejax evaluate RUN DATASET."
    )


def _compute_intersection_mask(keys: np.ndarray, target_keys: np.ndarray) -> np.ndarray:
    """Returns a boolean mask of `keys` that selects its multiset intersection with `target_keys`.

    If a key is more frequent in `keys`, its first occurrences are selected.
    """
    remaining_counts = Counter(target_keys.tolist())
    mask = np.isin(keys, target_keys)
    for index in np.flatnonzero(mask):
        key = int(keys[index])
        mask[index] = remaining_counts[key] > 0
        remaining_counts[key] -= 1
    return mask


def _open_unseen_data(
    model: TrainedModel, run: StoredRun, name: str, data_dir: str, labels: str
) -> _EvaluationData:
    """Opens the dataset `name` for evaluation, excluding the images that `run` trained on.

    It uses the test split, or all images if there is none, preprocessed for `model`. `data_dir` is
    the directory of the named datasets, and `labels` selects the label source, as in
    `open_dataset`.
    """
    raw_dataset = locate_dataset(name, data_dir, labels)
    for note in raw_dataset.notes:
        logger.info("%s", escape_control_characters(note))
    if raw_dataset.test is None:
        source = raw_dataset.train
        description = f"all of {name}"
    else:
        source = raw_dataset.test
        description = _describe_split(name, is_held_out=False)

    is_unseen = np.ones(len(source), bool)
    keys = run.load_image_keys(name)
    if keys:
        workers = get_worker_count(model.config)
        records = read_all_keys(source, workers)
        is_unseen = ~match_records(records, keys.trained_on)
        if raw_dataset.is_fixed and not is_unseen.all():
            # Published errors include the test images that are also in the training split.
            train_keys = read_all_keys(raw_dataset.train, workers)["content"]
            is_unseen |= match_records(records, train_keys)
    elif raw_dataset.test is None and legacy.may_overlap_training_data(
        run.metadata,
        model.history,
        dataset_name=name,
        class_names=raw_dataset.class_names,
        image_count=len(source),
    ):
        raise HopejaxError(
            f"The dataset {name} may contain training images of the run in {run.directory.path}: "
            "the run has no record of its training images, and its dataset has changed. If the "
            "run did not train on any of these images, move them to a test/ directory next to the "
            "training directory."
        )
    description = _describe_unseen_images(description, is_unseen)
    split = _create_streamed_split(model, source, is_unseen)
    return _EvaluationData(split, raw_dataset.class_names, description)


def _select_unseen_test_data(
    model: TrainedModel, run: StoredRun, dataset: Dataset
) -> _EvaluationData:
    """Selects the test images of `dataset` that `run` did not train on.

    Raises:
        HopejaxError: If the image shape is incompatible with `model`, or no image remains.
    """
    is_convertible = dataset.image_shape[:2] == model.image_shape[:2] and can_convert_channels(
        dataset.image_shape[2], model.image_shape[2]
    )
    if dataset.image_shape != model.image_shape and not is_convertible:
        raise HopejaxError(
            f"dataset must have image_shape {model.image_shape}, got {dataset.image_shape}."
        )
    name = dataset.origin["dataset"]
    is_unseen = np.ones(len(dataset.test), bool)
    keys = run.load_image_keys(name)
    if keys and dataset.test.records is not None:
        is_unseen = ~match_records(dataset.test.records, keys.trained_on)
    description = _describe_unseen_images(_describe_split(name, dataset.is_held_out), is_unseen)
    return _EvaluationData(SplitSubset(dataset.test, is_unseen), dataset.class_names, description)


def _describe_split(name: str, is_held_out: bool) -> str:
    return f"the {'held-out part' if is_held_out else 'test split'} of {name}"


def _describe_unseen_images(description: str, is_unseen: np.ndarray) -> str:
    """Appends the number of excluded training images to `description`, if it is nonzero.

    `is_unseen` is False for each image that the run trained on.

    Raises:
        HopejaxError: If the boolean mask `is_unseen` selects no image.
    """
    if not is_unseen.any():
        raise HopejaxError(
            "dataset must contain images that the run did not train on, but the run has trained "
            f"on every one of the {len(is_unseen):,} images in {description}."
        )
    if is_unseen.all():
        return description
    return f"{description}, less {(~is_unseen).sum():,} that the run trained on"


def _create_streamed_split(model: TrainedModel, source: Source, mask: np.ndarray) -> Split:
    """Returns the images of `source` that `mask` selects, preprocessed for `model`."""
    preprocessor = Preprocessor(model.image_shape, **get_preprocessing_options(model.config))
    subset = source if mask.all() else select_records(source, np.flatnonzero(mask))
    return StreamedSplit(subset, preprocessor)


def _adapt_split_to_model(model: TrainedModel, data: _EvaluationData) -> Split:
    """Returns the split of `data` with the channel count and the class indices of `model`."""
    labels = data.split.known_labels
    used_labels = np.arange(len(data.class_names)) if labels is None else np.unique(labels)
    used_names = [data.class_names[label] for label in used_labels]
    label_map = np.zeros(len(data.class_names), np.int32)
    label_map[used_labels] = match_classes(used_names, model.class_names)
    return AdaptedSplit(data.split, model.image_shape[2], label_map)


def _compute_metrics(model: TrainedModel, split: Split, description: str) -> Evaluation:
    mesh = DeviceMesh()
    # With the run's dtype and batch size, its test images reproduce the logged metrics.
    evaluator = Evaluator(model.create_eval_adapter(), split, mesh, model.config)
    metrics = evaluator(mesh.replicate(model.predictor))
    return Evaluation(
        images=description,
        scored=metrics.test_count,
        unreadable=len(split) - metrics.test_count,
        error=metrics.test_error,
        top5_error=metrics.test_top5_error,
        loss=metrics.test_loss,
        confusions=[
            (model.class_names[label], model.class_names[prediction], count)
            for label, prediction, count in list_top_confusions(metrics.confusion_counts)
        ],
        error_interval=compute_error_interval(metrics.test_error, metrics.test_count),
        classes=compute_class_metrics(metrics.confusion_counts, model.class_names),
    )

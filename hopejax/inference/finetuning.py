"""Derives the config and the dataset for fine-tuning a run's network on other classes."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from hopejax.config import validate_config
from hopejax.data import Dataset
from hopejax.errors import HopejaxError
from hopejax.factory import merge_dataset_fields, open_configured_dataset
from hopejax.inference.adaptation import AdaptedSplit, can_convert_channels
from hopejax.inference.sources import resolve_model_path
from hopejax.runs import legacy
from hopejax.runs.directory import RunDirectory
from hopejax.runs.exports import open_run_or_export
from hopejax.runs.restore import has_weights

_RECIPE = {
    "schedule": "warmup_decay",
    "warmup": 0.2,
    "learning_rate": 0.02,
    "beta_decay": 1.0,
    "accumulation": 1,
    "validation": 0.0,
    "labels": "",
    "labelled_images": 0,
    "eval_every": 1,
    "dynamics_every": -1,
    "workers": -1,
    "weight_averaging": 0.0,
    "freeze_backbone": False,
    "class_weights": "none",  # They may name the source's classes.
    # A run does not store the code of its custom parts.
    "loss_fn": "cross_entropy",
    "augment_fn": "builtin",
}
_BATCH_SIZE = 32
_TARGET_STEPS = 300
_MIN_EPOCHS = 5
_MAX_EPOCHS = 30


def plan_finetuning(
    source: str | Path, dataset: Dataset | str | Path, /, **changes: Any
) -> tuple[ConfigDict, Dataset]:
    """Prepares the fine-tuning of a run's network on another dataset, as `hopejax finetune` does.

    The network and the preprocessing are those of `source`. The batch size and the number of
    epochs are derived from the size of `dataset`. docs/trained-models.md lists all the fields.

    Args:
        source: The run directory, export or Hub name to load the weights from, as in `load_model`.
            It is not modified.
        dataset: A dataset name, a path or a `Dataset`.
        **changes: Values that override the config's fields.

    Returns:
        A pair `(config, dataset)` for `train_and_evaluate`.

    Raises:
        HopejaxError: If `source` has no checkpoint, `dataset` cannot be opened, or a field is
            invalid.

    Examples:
        >>> config, dataset = plan_finetuning("runs/example", "clothes", epochs=2, workers=0)
        >>> dataset.class_names, config.optimizer
        (('Bag', 'Trouser'), 'nesterov')
    """
    directory = open_run_or_export(resolve_model_path(source))
    metadata = directory.read_metadata()
    if not has_weights(directory):
        raise HopejaxError(
            f"source must be a run with saved weights, but {directory.path} has no checkpoint yet."
        )
    source_config = metadata.config
    fields = {
        **source_config,
        **_RECIPE,
        # AdamW's learning rate and weight decay do not transfer to SGD.
        "optimizer": "adamw" if source_config.optimizer == "adamw" else "nesterov",
        "learning_rate": min(source_config.learning_rate, _RECIPE["learning_rate"]),
        "batch_size": _BATCH_SIZE,
        "dataset": "" if isinstance(dataset, Dataset) else dataset,
        "init_from": directory.path,
    }
    config = validate_config(fields | add_resize_size(source_config, changes))
    if not isinstance(dataset, Dataset):
        dataset = open_configured_dataset(config)
    config = merge_dataset_fields(config, dataset.origin)
    dataset = convert_channels(dataset, metadata.image_shape[2])

    train_size = config.labelled_images or len(dataset.train)
    if "batch_size" not in changes:
        divisor = jax.device_count() * config.accumulation
        config.batch_size = max(divisor, min(_BATCH_SIZE, train_size) // divisor * divisor)
    if "epochs" not in changes:
        steps_per_epoch = max(1, train_size // config.batch_size)
        epochs = math.ceil(_TARGET_STEPS / steps_per_epoch)
        config.epochs = min(max(epochs, _MIN_EPOCHS), _MAX_EPOCHS)
    return config, dataset


def add_resize_size(source_config: ConfigDict, changes: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of the config overrides `changes`, with a default for `resize_size`.

    The default keeps the ratio of `resize_size` to `image_size` in `source_config`.
    """
    image_size = changes.get("image_size", source_config.image_size)
    image_size = validate_config({"image_size": image_size}).image_size
    resize_size = source_config.resize_size * image_size // source_config.image_size
    return {"resize_size": resize_size} | changes


def get_fields_to_resume(workdir: str | Path) -> dict[str, Any]:
    """Returns the config overrides with which `plan_finetuning` resumes the run in `workdir`.

    The result is empty if `workdir` has no checkpoint.
    """
    directory = RunDirectory(workdir)
    if not directory.checkpoints.all_steps():
        return {}
    metadata = directory.read_metadata()
    # Earlier releases did not scale `resize_size` with `image_size`.
    return {"resize_size": metadata.config.resize_size} | legacy.get_size_dependent_fields(metadata)


def convert_channels(dataset: Dataset, num_channels: int) -> Dataset:
    """Converts the images of `dataset` to grayscale (`num_channels=1`) or RGB (`num_channels=3`).

    Image directories are opened as RGB, but a network trained on grayscale images needs 1 channel.
    `dataset` is returned unchanged if it has `num_channels` channels, or if either count is not 1
    or 3.
    """
    if not can_convert_channels(dataset.image_shape[2], num_channels):
        return dataset

    def reopen_dataset(fingerprint: str) -> Dataset:
        assert dataset.reopen is not None
        return convert_channels(dataset.reopen(fingerprint), num_channels)

    return dataclasses.replace(
        dataset,
        train=AdaptedSplit(dataset.train, num_channels),
        test=AdaptedSplit(dataset.test, num_channels),
        image_shape=(*dataset.image_shape[:2], num_channels),
        reopen=reopen_dataset if dataset.reopen else None,
    )

"""Prepares transfer learning: converts a pretrained network, and configures its training."""

import contextlib
import logging
import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from hopejax.config import validate_config
from hopejax.config.fields import get_active_fields, is_transformer
from hopejax.config.transformer import format_transformer
from hopejax.conversion.calibration_images import CalibrationImages, sample_evenly_spaced_indices
from hopejax.conversion.input_size import (
    choose_extraction_size,
    choose_finetuning_size,
    supports_any_image_size,
)
from hopejax.conversion.pipeline import write_conversion
from hopejax.conversion.source_model import SourceModel
from hopejax.conversion.sources import load_source_model, resolve_source_name
from hopejax.data import Dataset
from hopejax.data.formats.locate import locate_dataset
from hopejax.data.image_keys import NO_KEYS
from hopejax.errors import HopejaxError
from hopejax.factory import get_worker_count, open_configured_dataset
from hopejax.inference.finetuning import (
    add_resize_size,
    convert_channels,
    get_fields_to_resume,
    plan_finetuning,
)
from hopejax.inference.model import NO_CLASSIFIER
from hopejax.models.resizing import resize_dense_layers
from hopejax.models.specs import TransformerSpec, get_named_layers
from hopejax.ops.cuda import validate_gpu_setup
from hopejax.runs.directory import RunDirectory
from hopejax.runs.metadata import RunMetadata
from hopejax.runs.paths import validate_output_path
from hopejax.runs.train_state import resize_normalization
from hopejax.support.disk import expand_local_path
from hopejax.support.hub import DownloadError
from hopejax.support.text import escape_control_characters
from hopejax.training.batch_norm import CALIBRATION_BATCH_COUNT

DEFAULT_FROZEN_MODEL = "facebook/dinov2-with-registers-base"
DEFAULT_PRETRAINED_MODEL = "timm/resnet18.tv_in1k"  # For fine-tuning all layers.
_CONVERSION_SUBDIRECTORY = "pretrained"
# Recording dynamics has a fixed cost per projection, which is too high for a short fine-tuning run.
_DEFAULT_FIELDS: dict[str, Any] = {"dynamics_every": 0, "class_weights": "balanced"}
_LEARNING_RATE = 0.004  # A transformer keeps the far lower one of its config.
_MAX_CALIBRATION_IMAGES = 256
_MIN_STEPS = 60
_MAX_EVAL_TIME_FRACTION = 0.15  # Relative to the training time.
_LOGGED_FIELDS = (
    "image_size",
    "epochs",
    "batch_size",
    "optimizer",
    "learning_rate",
    "class_weights",
    "beta",
)

logger = logging.getLogger("hopejax")


def plan_transfer(
    dataset: str | Path,
    workdir: str | Path,
    pretrained: str | Path | None = None,
    /,
    *,
    compute: float | None = None,
    **changes: Any,
) -> tuple[ConfigDict, Dataset]:
    """Prepares the transfer of the network `pretrained` to `dataset`, as `hopejax train` does.

    By default, only a new classifier is trained, on frozen features. If `workdir` has no
    checkpoint, the converted network is written to `workdir`/pretrained. Otherwise the run keeps
    the method that it began with.

    Args:
        dataset: Dataset name or path.
        workdir: Run directory that will be passed to `train_and_evaluate`.
        pretrained: Path or Hub name of the network, as for the `source` argument of `convert`. The
            default is "facebook/dinov2-with-registers-base" if it is frozen, and otherwise
            "timm/resnet18.tv_in1k". If `workdir` has a checkpoint, it must be None or have the
            weights that the run was initialized from.
        compute: Fraction of the network's multiply-adds to keep by factorizing it, in (0, 1]. If
            it is given, `freeze_backbone` defaults to False, so that all layers are fine-tuned.
        **changes: Values that override the config's fields.

    Returns:
        A pair `(config, dataset)` for `train_and_evaluate`.

    Raises:
        HopejaxError: If `dataset` or `pretrained` cannot be loaded, `compute` or a field is
            invalid, or `workdir` contains another run.

    Examples:
        >>> config, dataset = plan_transfer("clothes", "runs/new", "runs/example", workers=0)
        >>> dataset.class_names, config.freeze_backbone
        (('Bag', 'Trouser'), True)
    """
    configured_dataset = changes.pop("dataset", dataset)
    if configured_dataset != dataset:
        raise HopejaxError(
            f"config.dataset must be unset or equal to the dataset argument {dataset}, got "
            f"{configured_dataset}."
        )
    if compute is not None and not 0 < compute <= 1:
        raise HopejaxError(f"compute must be in (0, 1], got {compute}.")
    validate_gpu_setup()
    run_directory = RunDirectory(validate_output_path(workdir))
    conversion_directory = RunDirectory(run_directory.path / _CONVERSION_SUBDIRECTORY)
    opened_dataset = None
    if run_directory.contains_run():
        _validate_resumed_run(run_directory, conversion_directory, pretrained, compute)
        stored_config = run_directory.read_metadata().config
        # Earlier releases had other defaults.
        changes.setdefault("freeze_backbone", stored_config.freeze_backbone and compute is None)
        changes.setdefault("class_weights", stored_config.class_weights)
    else:
        changes.setdefault("freeze_backbone", compute is None)
        _validate_replaceable_conversion(run_directory, conversion_directory)
        source_model, config = _load_pretrained_model(dataset, pretrained, changes)
        channels = source_model.image_shape[2]
        opened_dataset = convert_channels(open_configured_dataset(config), channels)
        _convert_pretrained_model(
            source_model, config, opened_dataset, compute or 1, run_directory, conversion_directory
        )

    metadata = conversion_directory.read_metadata()
    changes = get_fields_to_resume(run_directory.path) | changes
    fields = _DEFAULT_FIELDS | changes
    if not is_transformer(metadata.config):
        fields.setdefault("learning_rate", _LEARNING_RATE)
    config, opened_dataset = plan_finetuning(
        conversion_directory.path, opened_dataset or dataset, **fields
    )
    _set_default_schedule(config, opened_dataset, changes)
    _log_plan(config, conversion_directory, metadata)
    return config, opened_dataset


def _validate_resumed_run(
    run_directory: RunDirectory,
    conversion_directory: RunDirectory,
    pretrained: str | Path | None,
    compute: float | None,
) -> None:
    """Checks that the run in `run_directory` was created by `plan_transfer` from `pretrained`.

    `conversion_directory` is the subdirectory of the run that contains the converted network.

    Raises:
        HopejaxError: If `conversion_directory` has no checkpoint, if `pretrained` is given and is
            not the source of that conversion, or if the conversion kept more than `compute`.
    """
    if not conversion_directory.checkpoints.all_steps():
        raise HopejaxError(
            "workdir must be new or contain an earlier transfer run, got "
            f"{run_directory.path}, which contains another run. Pass a different workdir."
        )
    metadata = conversion_directory.read_metadata()
    if pretrained is not None and not _is_same_source(pretrained, metadata):
        raise HopejaxError(
            f"pretrained must have the initial weights of the run in {run_directory.path} "
            f"({_get_source_name(conversion_directory, metadata)}), got other weights in "
            f"{pretrained}. Pass a different workdir to start a new run, or omit pretrained to "
            "resume this one."
        )
    if compute and metadata.conversion and compute < metadata.conversion.compute:
        raise HopejaxError(
            f"compute must be >= {metadata.conversion.compute:.3f} for the network in "
            f"{run_directory.path}, got {compute}. Pass a different workdir to start a new run."
        )


def _validate_replaceable_conversion(
    run_directory: RunDirectory, conversion_directory: RunDirectory
) -> None:
    """Checks that `conversion_directory`, a subdirectory of `run_directory`, may be overwritten.

    Raises:
        HopejaxError: If it has a checkpoint, and is a symlink or was not written by
            `plan_transfer`.
    """
    if not conversion_directory.checkpoints.all_steps():
        return
    conversion = conversion_directory.read_metadata().conversion
    is_symlink = (run_directory.path / _CONVERSION_SUBDIRECTORY).is_symlink()
    if is_symlink or not (conversion and conversion.is_automatic):
        actual = "a symlink to a run" if is_symlink else "a manually created run"
        raise HopejaxError(
            f"{conversion_directory.path} contains a network that the conversion would overwrite: "
            f"expected no checkpoint or an earlier automatic conversion, got {actual}. Move or "
            "delete that directory, or pass a different workdir."
        )


def _get_source_name(conversion_directory: RunDirectory, metadata: RunMetadata) -> str:
    return metadata.conversion.source if metadata.conversion else str(conversion_directory.path)


def _is_same_source(pretrained: str | Path, metadata: RunMetadata) -> bool:
    """Returns whether `pretrained` is the source of the conversion that `metadata` describes.

    It compares weight digests, or names if the weights are unavailable or have no stored digest.
    """
    conversion = metadata.conversion
    if conversion is None:
        return False
    path = expand_local_path(pretrained)
    if not path.exists() and str(path.resolve()) == conversion.source:
        return True  # The source was deleted after the conversion.
    if conversion.source_digest:
        with contextlib.suppress(DownloadError):
            return load_source_model(pretrained).digest == conversion.source_digest
    return resolve_source_name(pretrained) == conversion.source


def _load_pretrained_model(
    dataset: str | Path, pretrained: str | Path | None, changes: dict[str, Any]
) -> tuple[SourceModel, ConfigDict]:
    """Loads the model `pretrained` or a default one, and builds the config that opens `dataset`.

    `changes` overrides fields of the config, and must include `freeze_backbone`.

    Raises:
        HopejaxError: If `changes` sets an `image_size` that the network does not support.
    """
    # The dataset is located first, so that an invalid one fails before the download.
    names = changes.keys() & {"data_dir", "labels", "white_level", "freeze_backbone"}
    options = validate_config({name: changes[name] for name in names} | {"dataset": dataset})
    raw_dataset = locate_dataset(options.dataset, options.data_dir, options.labels)
    is_frozen = options.freeze_backbone
    source_model = load_source_model(
        pretrained or (DEFAULT_FROZEN_MODEL if is_frozen else DEFAULT_PRETRAINED_MODEL)
    )
    if is_frozen:
        source_model = _add_mean_pooling(source_model)
    image_size = source_model.config.image_size
    if not supports_any_image_size(source_model):
        if changes.get("image_size", image_size) != image_size:
            raise HopejaxError(
                f"config.image_size must be {image_size} for {source_model.name}, got "
                f"{changes['image_size']}."
            )
    elif is_frozen:
        image_size = choose_extraction_size(source_model, raw_dataset)
    else:
        image_size = choose_finetuning_size(source_model, raw_dataset, options.white_level)
    changes = {"image_size": image_size} | changes
    if is_frozen:
        changes.setdefault("resize_size", changes["image_size"])  # The crop keeps the shorter side.
    fields = {**source_model.config, "dataset": dataset, "labels": "", "validation": 0.0}
    return source_model, validate_config(fields | add_resize_size(source_model.config, changes))


def _add_mean_pooling(source_model: SourceModel) -> SourceModel:
    """Appends the mean patch token to the features of a transformer that pools its class token.

    The result has no classifier. Any other `source_model` is returned unchanged.
    """
    backbone, *head = source_model.layers
    if not isinstance(backbone, TransformerSpec):
        return source_model
    if backbone.config.pooling != "token" or len(head) > 1:
        return source_model
    transformer = backbone.config._replace(pooling="token_and_mean")
    ((classifier_name, _),) = get_named_layers(head)
    classifier = {
        "kernel": np.zeros((transformer.output_features, 1), np.float32),
        "bias": np.zeros(1, np.float32),
    }
    fields = {**source_model.config, "transformer": format_transformer(transformer)}
    return source_model._replace(
        config=validate_config(fields),
        class_names=NO_CLASSIFIER,
        params=source_model.params | {classifier_name: classifier},
    )


def _convert_pretrained_model(
    source_model: SourceModel,
    config: ConfigDict,
    dataset: Dataset,
    compute: float,
    run_directory: RunDirectory,
    conversion_directory: RunDirectory,
) -> None:
    """Converts `source_model` at the image size of `config`, calibrated on `dataset.train`.

    The result has at most the fraction `compute` of the multiply-adds. It is written to
    `conversion_directory`, while `run_directory` is locked.
    """
    indices = sample_evenly_spaced_indices(len(dataset.train), _MAX_CALIBRATION_IMAGES)
    keys = dataset.train.keys
    (batch,) = dataset.train.batches(indices[None], workers=get_worker_count(config))
    images = CalibrationImages(
        train=list(batch.images[batch.valid]), train_keys=NO_KEYS if keys is None else keys[indices]
    )
    size_fields = {"image_size": config.image_size, "resize_size": config.resize_size}
    source_model = source_model._replace(
        config=validate_config({**source_model.config, **size_fields}),
        image_shape=dataset.image_shape,
        params=resize_dense_layers(
            source_model.layers, source_model.params, source_model.image_shape, dataset.image_shape
        ),
        normalization=resize_normalization(source_model.normalization, dataset.image_shape),
    )
    with run_directory.lock_empty_directory():
        # An earlier call may have converted with another dataset or image size.
        if conversion_directory.checkpoints.all_steps():
            shutil.rmtree(conversion_directory.path / "checkpoints")
        with conversion_directory.lock_empty_directory():
            # Fine-tuning recovers the factorization's error faster than distillation does.
            write_conversion(
                conversion_directory, source_model, images, compute, steps=0, is_automatic=True
            )


def _set_default_schedule(config: ConfigDict, dataset: Dataset, changes: dict[str, Any]) -> None:
    """Sets `config.epochs` and `config.eval_every` for `dataset`, unless they are in `changes`."""
    steps_per_epoch = max(1, len(dataset.train) // config.batch_size)
    if "epochs" not in changes:
        min_epochs = 10 if steps_per_epoch < 100 else 5
        config.epochs = max(math.ceil(_MIN_STEPS / steps_per_epoch), min_epochs)
    if "eval_every" in changes:
        return
    if config.freeze_backbone:  # A checkpoint takes longer than all the epochs.
        config.eval_every = config.epochs
    else:
        calibration_image_count = min(steps_per_epoch, CALIBRATION_BATCH_COUNT) * config.batch_size
        eval_image_count = len(dataset.test) + calibration_image_count
        # A training step takes three times as long as a forward pass.
        eval_images_per_epoch = 3 * _MAX_EVAL_TIME_FRACTION * len(dataset.train)
        config.eval_every = math.ceil(eval_image_count / eval_images_per_epoch)


def _log_plan(
    config: ConfigDict, conversion_directory: RunDirectory, metadata: RunMetadata
) -> None:
    description = escape_control_characters(_get_source_name(conversion_directory, metadata))
    if metadata.conversion and metadata.conversion.compute < 1:
        description += f" at {metadata.conversion.compute:.0%} of its multiply-adds"
    fields = get_active_fields(config)
    logger.info(
        "%s of %s, with %s. These config fields can be overridden.",
        "Training a classifier on features" if config.freeze_backbone else "Fine-tuning all layers",
        description,
        ", ".join(f"{name}={fields[name]}" for name in _LOGGED_FIELDS if name in fields),
    )

"""Converts a source model with calibration images, and writes the result to a run directory."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hopejax.config.validation import format_suggestion
from hopejax.conversion.calibration import ActivationCalibrator, orthonormalize_projections
from hopejax.conversion.calibration_images import CalibrationImages, load_calibration_images
from hopejax.conversion.ranks import factorize_to_budget
from hopejax.conversion.source_model import PREPROCESSING_FIELDS, SourceModel
from hopejax.conversion.sources import load_source_model
from hopejax.conversion.variants import VARIANTS, convert_model_to_variant
from hopejax.data.decoding.preprocess import Preprocessor
from hopejax.errors import HopejaxError
from hopejax.factory import create_layer_specs, get_preprocessing_options
from hopejax.inference.export import format_pretrained_info
from hopejax.inference.model import NO_CLASSIFIER
from hopejax.models.costs import (
    ModelLayerCost,
    Shape,
    compute_layer_costs,
    compute_transformer_costs,
    count_multiply_adds,
)
from hopejax.models.kernels import select_constrained_kernels
from hopejax.models.specs import (
    LayerSpec,
    ProjectionSpec,
    ResidualSpec,
    TransformerSpec,
    get_named_layers,
)
from hopejax.ops.cuda import validate_gpu_setup
from hopejax.runs.directory import RunDirectory
from hopejax.runs.metadata import ConversionSummary, NetworkMetadata, RunMetadata
from hopejax.runs.paths import validate_output_path
from hopejax.support.system import limit_blas_threads
from hopejax.support.text import escape_control_characters
from hopejax.versions import get_library_versions

_MAX_STEPS = 10**7
_MAX_BATCH_NORM_IMAGES = 64

logger = logging.getLogger("hopejax")


class LayerChange(NamedTuple):
    """Records the rank and the cost of one model layer before and after a conversion.

    Attributes:
        name: Name of the model layer, such as "model_2" or a transformer's "block_0/qkv".
        features: Its number of output channels.
        rank: Number of filters of the projection before it, or None if it has none.
        source_multiply_adds: Cost per image in the source, including the layer's projection.
        multiply_adds: Cost per image in the converted network, counted likewise.
    """

    name: str
    features: int
    rank: int | None
    source_multiply_adds: int
    multiply_adds: int


class ConversionResult(NamedTuple):
    """Holds the per-layer changes and the summary that `convert` returns.

    Attributes:
        layers: A `LayerChange` for each model layer.
        summary: The record that is stored in the run directory. `compute` is the fraction of the
            source's multiply-adds. `fitted_on` and `held_out` are image counts. `agreement` is
            the percentage of held-out images on which both networks predict the same class, or
            None without held-out images or without a classifier.
    """

    layers: list[LayerChange]
    summary: ConversionSummary


def convert(
    source: str | Path,
    images: str | Path | Sequence[str | Path],
    workdir: str | Path,
    *,
    variant: str | None = None,
    compute: float | None = None,
    steps: int | None = None,
    holdout: float = 0.2,
) -> ConversionResult:
    """Converts a trained network to a HOPE network, and writes it to a new run directory.

    Layers are factorized into a projection and a model layer in closed form, and then distilled
    from the source on `images`. Exactly one of `variant` and `compute` must be given.

    Args:
        source: A run directory, a safetensors file, a directory with `model.safetensors`, or a
            model on huggingface.co such as "timm/resnet18.tv_in1k".
        images: A directory or a sequence of files with at least 5 distinct calibration images.
            At most 1,000 are read. They need no labels.
        workdir: Output run directory. It must not contain a run.
        variant: Target variant for a VGG baseline: "baseline", "lin_input", "hope_input",
            "single_lin_block" or "single_hope_block".
        compute: Target fraction of the source's multiply-adds, in (0, 1].
        steps: Number of distillation steps. 0 skips distillation. The default is 4,000 with
            `variant` and 3,000 with `compute`, or fewer if the network is large.
        holdout: Fraction of `images` to hold out, in [0, 1). They measure how often the source and
            the converted network predict the same class.

    Returns:
        A `ConversionResult` tuple `(layers, summary)`.

    Raises:
        HopejaxError: If an argument is invalid, `source` cannot be loaded or cannot reach the
            target, there are too few images, or `workdir` contains a run.

    Examples:
        >>> result = convert("runs/example", "clothes", "runs/half", compute=0.5, steps=0)
        >>> result.summary.compute <= 0.5
        True
        >>> result.summary.fitted_on, result.summary.held_out
        (16, 4)
    """
    _validate_arguments(variant, compute, steps, holdout)
    validate_gpu_setup()
    run_directory = RunDirectory(validate_output_path(workdir))
    source_model = load_source_model(source)
    calibration_images = load_calibration_images(images, source_model, holdout)
    target = variant or compute or 1
    with run_directory.lock_empty_directory():
        return write_conversion(run_directory, source_model, calibration_images, target, steps)


def _validate_arguments(
    variant: str | None, compute: float | None, steps: int | None, holdout: float
) -> None:
    if (variant is None) == (compute is None):
        raise HopejaxError(
            "Exactly one of variant and compute must be given, got "
            f"variant={variant!r} and compute={compute!r}."
        )
    if variant is not None and variant not in VARIANTS:
        raise HopejaxError(
            f"variant must be one of {', '.join(VARIANTS)}, got {variant!r}."
            f"{format_suggestion(variant, VARIANTS)}"
        )
    if compute is not None and not 0 < compute <= 1:
        raise HopejaxError(f"compute must be in (0, 1], got {compute}.")
    if steps is not None and not 0 <= steps <= _MAX_STEPS:
        raise HopejaxError(f"steps must be in [0, {_MAX_STEPS}], got {steps}.")
    if not 0 <= holdout < 1:
        raise HopejaxError(f"holdout must be in [0, 1), got {holdout}.")


def write_conversion(
    run_directory: RunDirectory,
    source_model: SourceModel,
    images: CalibrationImages,
    target: str | float,
    steps: int | None,
    *,
    is_automatic: bool = False,
) -> ConversionResult:
    """Converts `source_model`, and writes the result to `run_directory`.

    Args:
        run_directory: Output directory. The caller must hold its `lock_empty_directory()`.
        source_model: The network to convert.
        images: The calibration images.
        target: A variant name, or a fraction of the source's multiply-adds.
        steps: Number of distillation steps, or None for the default of `target`.
        is_automatic: Whether `plan_transfer` requested the conversion, and may overwrite it later.

    Returns:
        A `ConversionResult`.
    """
    _log_source_model(source_model, len(images.train))
    with limit_blas_threads():
        if isinstance(target, str):
            config, params = convert_model_to_variant(source_model, images, target, steps)
        elif target < 1:
            config, params = factorize_to_budget(source_model, images, target, steps)
        else:
            config = source_model.config
            params = source_model.params
        layers = create_layer_specs(config, len(source_model.class_names))
        params = orthonormalize_projections(layers, params)

    image_shape = source_model.image_shape
    calibrator = ActivationCalibrator(layers, params, source_model.normalization)
    preprocess = Preprocessor(image_shape, **get_preprocessing_options(config))
    center_crops = [preprocess(image) for image in images.train[:_MAX_BATCH_NORM_IMAGES]]
    state = calibrator.unfold_batch_norm(center_crops)

    source_multiply_adds = count_multiply_adds(source_model.layers, image_shape)
    summary = ConversionSummary(
        source=source_model.name,
        fitted_on=len(images.train),
        held_out=len(images.held_out),
        agreement=_measure_agreement(calibrator, source_model, images.held_out),
        compute=count_multiply_adds(layers, image_shape) / source_multiply_adds,
        source_digest=source_model.digest,
        is_automatic=is_automatic,
    )
    metadata = RunMetadata(
        config=config,
        class_names=source_model.class_names,
        image_shape=image_shape,
        data_fingerprint=source_model.data_fingerprint,
        versions=get_library_versions(),
        network=NetworkMetadata(select_constrained_kernels(state.params, config.mask)),
        conversion=summary,
        pretrained=source_model.pretrained,
    )
    train_keys = np.union1d(source_model.keys.trained_on, images.train_keys)
    image_keys = source_model.keys._replace(trained_on=train_keys)
    run_directory.write_converted_run(metadata, image_keys, state)
    return ConversionResult(_compare_layers(source_model.layers, layers, image_shape), summary)


def _log_source_model(source_model: SourceModel, image_count: int) -> None:
    config = source_model.config
    has_classifier = source_model.class_names != NO_CLASSIFIER
    logger.info(
        "Converting %s (%s, %s) with %d calibration images.",
        escape_control_characters(source_model.name),
        config.network,
        f"{len(source_model.class_names)} classes" if has_classifier else "no classifier",
        image_count,
    )
    preprocessing = ", ".join(f"{name}={config[name]}" for name in PREPROCESSING_FIELDS)
    logger.info("Preprocessing: %s.", preprocessing)
    if source_model.pretrained:
        logger.info("%s", format_pretrained_info(source_model.pretrained))


def _measure_agreement(
    calibrator: ActivationCalibrator, source_model: SourceModel, images: Sequence[np.ndarray]
) -> float | None:
    """Returns the percentage of `images` on which two networks predict the same class.

    `calibrator` runs the converted network, and `source_model` is the original. The result is None
    if `images` is empty or `source_model` has no classifier.
    """
    if not images or source_model.class_names == NO_CLASSIFIER:
        return None
    source_calibrator = ActivationCalibrator(
        source_model.layers, source_model.params, source_model.normalization
    )
    is_equal = calibrator.predict_classes(images) == source_calibrator.predict_classes(images)
    return 100 * float(is_equal.mean())


def _compare_layers(
    source_layers: Sequence[LayerSpec], layers: Sequence[LayerSpec], image_shape: Shape
) -> list[LayerChange]:
    """Compares the multiply-adds of each model layer in `source_layers` and in `layers`.

    `layers` are the layer specs after conversion. The counts are for one image of `image_shape`.
    """
    source_costs = _compute_model_layer_costs(source_layers, image_shape)
    changes = []
    for name, cost in _compute_model_layer_costs(layers, image_shape).items():
        source_multiply_adds = source_costs[name].multiply_adds
        changes.append(
            LayerChange(name, cost.features, cost.rank, source_multiply_adds, cost.multiply_adds)
        )
    return changes


def _compute_model_layer_costs(
    layers: Sequence[LayerSpec], image_shape: Shape
) -> dict[str, ModelLayerCost]:
    """Returns the width, rank and multiply-adds of each model layer in `layers`, by layer name.

    The multiply-adds are for one image of `image_shape`, and include the projections directly
    before the layer.
    """
    layer_costs = compute_layer_costs(layers, image_shape)
    shortcuts = [layer.shortcut for layer in layers if isinstance(layer, ResidualSpec)]
    model_layer_costs = {}
    if isinstance(layers[0], TransformerSpec):
        model_layer_costs = compute_transformer_costs(layers[0], image_shape)
    rank = None
    multiply_adds = 0
    for name, layer in get_named_layers(layers):
        multiply_adds += layer_costs[name].multiply_adds
        if isinstance(layer, ProjectionSpec):
            rank = None if (layer,) in shortcuts else layer.features
        else:
            model_layer_costs[name] = ModelLayerCost(layer.features, rank, multiply_adds)
            rank = None
            multiply_adds = 0
    return model_layer_costs

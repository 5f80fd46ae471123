"""Converts a VGG baseline to one of the ImageNet variants in the HOPE paper."""

from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from hopejax.choices import VGG_DEPTHS
from hopejax.config import validate_config
from hopejax.conversion.calibration_images import CalibrationImages
from hopejax.conversion.distillation import distill_layers
from hopejax.conversion.source_model import Params, SourceModel
from hopejax.conversion.teacher import Teacher
from hopejax.core.factorization import split_kernel
from hopejax.core.masks import PROJECTION_KERNEL
from hopejax.errors import HopejaxError
from hopejax.factory import create_layer_specs
from hopejax.models.specs import LayerSpec, ModelLayerSpec, ProjectionSpec, get_named_layers

VARIANTS = ("baseline", "lin_input", "hope_input", "single_lin_block", "single_hope_block")
DEFAULT_STEPS = 4000
_CROP_SIZE = 24
_SAMPLE_BATCH_COUNT = 8
_LEARNING_RATE = 0.03


def convert_model_to_variant(
    source_model: SourceModel, images: CalibrationImages, variant: str, steps: int | None
) -> tuple[ConfigDict, Params]:
    """Inserts the projections of `variant` into a VGG baseline, and distills the changed layers.

    Only the first block and the layer after it change.

    Args:
        source_model: The network to convert.
        images: The calibration images.
        variant: One of `VARIANTS`.
        steps: Number of distillation steps, or None for `DEFAULT_STEPS`.

    Returns:
        The config of the variant, and its weights with batch norm folded.

    Raises:
        HopejaxError: If `source_model` is not an unfactorized VGG baseline, or a projection of
            `variant` would have more filters than input dimensions.
    """
    source_config = source_model.config
    is_baseline = source_config.variant == "baseline"
    if variant == "baseline" and is_baseline:
        return source_config, source_model.params
    if (
        source_config.network not in ("cifar", *VGG_DEPTHS)
        or not is_baseline
        or source_config.ranks
    ):
        raise HopejaxError(
            f"variant={variant} requires an unfactorized VGG baseline as the source, got "
            f"{source_model.name} (network={source_config.network}, "
            f"variant={source_config.variant}, ranks={source_config.ranks!r}). Set compute instead "
            "of variant."
        )
    config = validate_config({**source_config, "variant": variant, "projections": "", "mask": ""})
    layers = create_layer_specs(config, len(source_model.class_names))
    projections = {
        name: layer for name, layer in get_named_layers(layers) if isinstance(layer, ProjectionSpec)
    }
    # In these variants, projection_N comes directly before model_N.
    source_depth = _find_model_layer_depth(source_model.layers, len(projections))
    teacher = Teacher(source_model, source_depth, images, _CROP_SIZE)
    samples = [teacher.sample_activations() for _ in range(_SAMPLE_BATCH_COUNT)]

    params = dict(source_model.params)
    for number, (name, layer) in enumerate(projections.items(), 1):
        model_name = f"model_{number}"
        kernel = params[model_name]["kernel"]
        bias = params[model_name]["bias"]
        input_dimensions = layer.size**2 * kernel.shape[2]
        if layer.features > input_dimensions:
            raise HopejaxError(
                f"variant={variant} requires {layer.features} orthogonal filters in {name}, "
                f"but its input has only {input_dimensions} dimensions. Set compute instead of "
                "variant."
            )
        if layer.stride == 2:
            projection = _create_average_pool_kernel(kernel.shape[2])
        else:
            inputs = np.concatenate([np.asarray(sample[model_name].inputs) for sample in samples])
            rank = min(layer.features, len(bias))
            projection, kernel, bias, _ = split_kernel(kernel, bias, rank=rank, inputs=inputs)
            kernel = np.pad(kernel, ((1, 1), (1, 1), (0, 0), (0, 0)))  # From 1 x 1 to 3 x 3.
        projection, kernel = _add_orthogonal_filters(projection, kernel, layer.features)
        params[name] = {PROJECTION_KERNEL: projection}
        params[model_name] = {"kernel": kernel, "bias": bias}

    student_layers = layers[: _find_model_layer_depth(layers, len(projections))]
    steps = DEFAULT_STEPS if steps is None else steps
    return config, distill_layers(teacher, student_layers, params, steps, _LEARNING_RATE)


def _find_model_layer_depth(layers: Sequence[LayerSpec], number: int) -> int:
    """Returns the position in `layers` of the `number`-th `ModelLayerSpec`. Both are one-based."""
    depths = [depth for depth, layer in enumerate(layers, 1) if isinstance(layer, ModelLayerSpec)]
    return depths[number - 1]


def _create_average_pool_kernel(channels: int) -> np.ndarray:
    """Creates a 2 x 2 average pooling kernel for `channels` channels, to replace max pooling."""
    return np.tile(np.eye(channels, dtype=np.float32) / 4, (2, 2, 1, 1))


def _add_orthogonal_filters(
    projection: np.ndarray, model_kernel: np.ndarray, filter_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Extends `projection` to `filter_count` orthogonal filters, and zero-pads `model_kernel`.

    `model_kernel` is the kernel of the layer after the projection. Its weights for the added
    filters are zero, so the outputs of the two returned kernels are unchanged.
    """
    filters = projection.reshape(-1, projection.shape[-1])
    input_dimensions, existing_count = filters.shape
    added_count = filter_count - existing_count
    rng = np.random.default_rng(0)
    random_filters = rng.standard_normal((input_dimensions, added_count), np.float32)
    basis, _ = np.linalg.qr(np.hstack([filters, random_filters]))
    added_filters = basis[:, existing_count:] * np.linalg.norm(filters[:, 0])
    projection = np.hstack([filters, added_filters]).reshape(*projection.shape[:3], filter_count)
    return projection, np.pad(model_kernel, ((0, 0), (0, 0), (0, added_count), (0, 0)))

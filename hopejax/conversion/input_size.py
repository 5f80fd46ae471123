"""Chooses the input size at which a pretrained network is transferred to a dataset."""

import contextlib
import math

import numpy as np

from hopejax.conversion.calibration_images import sample_evenly_spaced_indices
from hopejax.conversion.source_model import SourceModel
from hopejax.data.decoding.images import decode_image
from hopejax.data.sources import RawDataset, Source
from hopejax.models.costs import count_multiply_adds
from hopejax.models.specs import TransformerSpec
from hopejax.runs.train_state import resize_normalization

_MAX_EXTRACTION_MULTIPLY_ADDS = 5.5e12  # This takes about 90 seconds on 2 CPU cores.
_MIN_EXTRACTION_SIZE = 112
_CONVOLUTIONAL_STRIDE = 32
_SMALL_IMAGE_SIZE = 128  # The fine-tuning size for datasets whose images are no larger than this.
_SIZE_SAMPLE_COUNT = 15


def supports_any_image_size(source_model: SourceModel) -> bool:
    """Returns whether `source_model` has a spatially constant input mean."""
    single_pixel_shape = (1, 1, source_model.image_shape[2])
    mean = resize_normalization(source_model.normalization, single_pixel_shape)["mean"]
    return mean.shape[:2] == (1, 1)


def choose_extraction_size(source_model: SourceModel, dataset: RawDataset) -> int:
    """Returns the largest input size at which the features of `dataset` fit a fixed budget.

    It is at most the size of `source_model`, and is not reduced below `_MIN_EXTRACTION_SIZE`. The
    images' own size is irrelevant, because a frozen network also gains from upscaled images.
    """
    layers = source_model.layers
    size = source_model.config.image_size
    stride = _CONVOLUTIONAL_STRIDE
    if isinstance(layers[0], TransformerSpec):
        if not layers[0].config.antialias:  # An aliased position embedding ruins the features.
            return size
        stride = layers[0].config.patch_size
    image_count = len(dataset.train) + len(dataset.test or ())
    while size - stride >= _MIN_EXTRACTION_SIZE:
        multiply_adds = count_multiply_adds(layers, (size, size, source_model.image_shape[2]))
        if image_count * multiply_adds <= _MAX_EXTRACTION_MULTIPLY_ADDS:
            break
        size -= stride
    return size


def choose_finetuning_size(
    source_model: SourceModel, dataset: RawDataset, white_level: float
) -> int:
    """Returns the input size of `source_model`, or a smaller one if `dataset` has small images.

    `white_level` is the value of `config.white_level`, for decoding.
    """
    size = source_model.config.image_size
    if _estimate_image_size(dataset.train, white_level) <= _SMALL_IMAGE_SIZE:
        return min(size, _SMALL_IMAGE_SIZE)
    return size


def _estimate_image_size(source: Source, white_level: float) -> float:
    """Estimates the median shorter side, in pixels, of the images in `source`.

    Sizes above `_SMALL_IMAGE_SIZE` may be underestimated, because large JPEGs are decoded at
    reduced resolution. The result is `math.inf` if no sampled image is readable.
    """
    shorter_sides = []
    for index in sample_evenly_spaced_indices(len(source), _SIZE_SAMPLE_COUNT):
        # Decoders raise many error types. The loader reports an unreadable image later.
        with contextlib.suppress(Exception):
            image, _ = source.read_record(int(index))
            if isinstance(image, bytes):
                image = decode_image(image, 2 * _SMALL_IMAGE_SIZE, white_level).pixels
            shorter_sides.append(min(image.shape[:2]))
    return float(np.median(shorter_sides)) if shorter_sides else math.inf

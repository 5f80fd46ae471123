"""Runs the leading layers of a source network on augmented calibration images."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hopejax.conversion.calibration_images import CalibrationImages
from hopejax.conversion.source_model import Params, SourceModel
from hopejax.models import transformer
from hopejax.models.costs import count_multiply_adds
from hopejax.models.network import Network, intercept_layer_outputs
from hopejax.models.specs import LayerSpec, TransformerSpec, get_named_layers
from hopejax.surgery.distillation import jit_with_full_precision
from hopejax.surgery.ranks import LayerHook, LayerSample, compute_layer_samples

_MAX_MIXUP_WEIGHT = 0.5  # Mixup reduces overfitting to a small calibration set.
_PIXELS_PER_BATCH = 2**17
_MAX_BATCH_SIZE = 16
_INTERQUARTILE_RANGE = 1.349  # Of the standard normal distribution.


class Teacher:
    """Samples batches of calibration images, and computes the source's activations on them.

    Args:
        source_model: The network to convert.
        depth: Number of its leading layer specs that form the teacher.
        images: The calibration images.
        crop_size: Maximum height and width of the random crops.

    Attributes:
        layers: The layer specs of the teacher.
        params: Their weights, on the device.
        batch_size: Number of crops in a batch.
        batch_multiply_adds: Cost of the forward pass on one batch.
        rng: The generator of all random values of a conversion.
    """

    def __init__(
        self, source_model: SourceModel, depth: int, images: CalibrationImages, crop_size: int
    ) -> None:
        self.layers = source_model.layers[:depth]
        self.params = jax.device_put(select_params(self.layers, source_model.params))
        self.batch_size = int(np.clip(_PIXELS_PER_BATCH // crop_size**2, 1, _MAX_BATCH_SIZE))
        self.rng = np.random.default_rng(0)
        self._images = images
        height, width, channels = source_model.image_shape
        self._crop_shape = (min(height, crop_size), min(width, crop_size), channels)
        image_multiply_adds = count_multiply_adds(self.layers, self._crop_shape)
        self.batch_multiply_adds = self.batch_size * image_multiply_adds
        self._mean = source_model.normalization["mean"][:crop_size, :crop_size]
        self._stddev = source_model.normalization["deviation"]
        self._differentiate_fn = jit_with_full_precision(self._compute_layer_samples)
        self._record_fn = jit_with_full_precision(self._record_layers)
        self._pool_fn = jit_with_full_precision(self._compute_channel_means)

    def sample_batch(self) -> np.ndarray:
        """Returns normalized random crops, each mixed with another crop of the batch."""
        pixels = self._images.sample_crops(self.rng, self.batch_size, self._crop_shape)
        images = (pixels - self._mean) / self._stddev
        weights = _MAX_MIXUP_WEIGHT * self.rng.random((len(images), 1, 1, 1), np.float32)
        mixed_images = (1 - weights) * images + weights * np.roll(images, 1, 0)
        return mixed_images / np.hypot(1 - weights, weights)  # The division preserves the variance.

    def sample_activations(self) -> dict[str, LayerSample]:
        """Returns the layers' inputs and output gradients on a new batch, by layer path.

        The gradients are those of a randomly weighted sum of the means of the output channels. A
        transformer's are None: a few tokens dominate them, so they do not improve its factors.
        """
        if isinstance(self.layers[0], TransformerSpec):
            inputs, _ = jax.device_get(self._record_fn(self.params, self.sample_batch()))
            return {path: LayerSample(values, None) for path, values in inputs.items()}
        _, last_layer = list(get_named_layers(self.layers))[-1]
        weights = self.rng.standard_normal((self.batch_size, last_layer.features), np.float32)
        return jax.device_get(self._differentiate_fn(self.params, self.sample_batch(), weights))

    def estimate_output_stddevs(self) -> dict[str, np.ndarray]:
        """Estimates the standard deviation of each layer's output channels, by layer path.

        The estimates are from the quartiles on one batch, which ignore a transformer's outliers.
        """
        _, outputs = jax.device_get(self._record_fn(self.params, self.sample_batch()))
        stddevs = {}
        for path, values in outputs.items():
            lower, upper = np.quantile(values.reshape(-1, values.shape[-1]), [0.25, 0.75], axis=0)
            stddevs[path] = np.float32((upper - lower) / _INTERQUARTILE_RANGE)
        return stddevs

    def compute_pooled_features(self, params: Params, images: np.ndarray) -> np.ndarray:
        """Computes the output channels' means (N, C) on `images`, with the weights `params`."""
        return np.asarray(self._pool_fn(params, images))

    def _compute_channel_means(self, params: Params, images: jax.Array) -> jax.Array:
        features = apply_layers(self.layers, params, images)
        return features.reshape(len(images), -1, features.shape[-1]).mean(1)

    def _compute_layer_samples(
        self, params: Params, images: jax.Array, channel_weights: jax.Array
    ) -> dict[str, LayerSample]:
        def compute_weighted_sum(hook: LayerHook) -> jax.Array:
            with intercept_layer_outputs(hook):
                return (self._compute_channel_means(params, images) * channel_weights).sum()

        return compute_layer_samples(compute_weighted_sum)

    def _record_layers(self, params: Params, images: jax.Array) -> tuple[Any, Any]:
        """Returns the inputs and the outputs of the layers on `images`, each by layer path."""
        inputs = {}
        outputs = {}

        def record_layer(path: str, x: jax.Array | None, y: jax.Array) -> jax.Array:
            inputs[path] = x
            outputs[path] = y
            return y

        with intercept_layer_outputs(record_layer):
            apply_layers(self.layers, params, images)
        return inputs, outputs


def select_params(layers: Sequence[LayerSpec], params: Params) -> Params:
    """Returns the entries of `params` that belong to `layers`."""
    names = {transformer.MODULE_NAME, *dict(get_named_layers(layers))}
    return {name: layer_params for name, layer_params in params.items() if name in names}


def apply_layers(layers: Sequence[LayerSpec], params: Params, images: jax.Array) -> Any:
    """Applies `layers` to normalized `images`. Batch norm must be folded into `params`."""
    return Network(tuple(layers), folded=True).apply({"params": params}, images)

"""Steps that make converted weights trainable: orthonormalization and batch norm calibration."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hopejax import ops
from hopejax.conversion.source_model import Params
from hopejax.core.factorization import orthonormalize_factors
from hopejax.core.masks import PROJECTION_KERNEL
from hopejax.models.network import Network, intercept_layer_outputs
from hopejax.models.specs import (
    LayerSpec,
    ModelLayerSpec,
    ProjectionSpec,
    ResidualSpec,
    get_named_layers,
)
from hopejax.ops.norm import EPSILON
from hopejax.runs.train_state import InferenceState
from hopejax.surgery.orthonormalization import find_pairs, orthonormalize_pairs

_BATCH_SIZE = 8
# The filter norm of He initialization, for which the default learning rates are tuned.
_TARGET_FILTER_NORM = 2**0.5

# By model layer name: the mean and the variance (N, C) of its pre-bias outputs on each image.
_Moments = dict[str, tuple[Any, Any]]


def orthonormalize_projections(layers: Sequence[LayerSpec], params: Params) -> Params:
    """Orthonormalizes the projections in `params` without changing the network's outputs.

    The model layer after each projection is multiplied by the inverse change of basis. A projection
    is skipped if it has more filters than input dimensions, or is a residual shortcut.

    Args:
        layers: Layer specs of the network.
        params: Its weights, with batch norm folded.
    """
    params = orthonormalize_pairs(params, find_pairs(params))  # Those of a transformer.
    shortcuts = [layer.shortcut for layer in layers if isinstance(layer, ResidualSpec)]
    for (name, layer), (next_name, next_layer) in itertools.pairwise(get_named_layers(layers)):
        if not (isinstance(layer, ProjectionSpec) and isinstance(next_layer, ModelLayerSpec)):
            continue
        projection = params[name][PROJECTION_KERNEL]
        is_overcomplete = projection.size < layer.features**2
        if is_overcomplete or (layer,) in shortcuts:
            continue
        kernel = params[next_name]["kernel"]
        # A dense layer may read the channels of several spatial positions.
        kernel_by_position = kernel.reshape(-1, layer.features, next_layer.features)
        projection, kernel_by_position = orthonormalize_factors(projection, kernel_by_position)
        params[name] = {PROJECTION_KERNEL: projection}
        params[next_name] = params[next_name] | {"kernel": kernel_by_position.reshape(kernel.shape)}
    return params


def _unfold_layer(
    layer_params: dict[str, Any], image_means: np.ndarray, image_variances: np.ndarray
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Restores batch norm to a layer whose batch norm is folded into its kernel and bias.

    Returns the params and the batch statistics of a layer that computes the same outputs.

    Args:
        layer_params: The kernel and the bias of the folded layer.
        image_means: Mean (N, C) of its outputs before the bias, on each calibration image.
        image_variances: Variance (N, C) of those outputs.
    """
    kernel = layer_params["kernel"]
    mean = image_means.mean(0)
    variance = image_variances.mean(0) + image_means.var(0)
    # Under batch norm, a filter's norm only determines its effective learning rate.
    filter_norms = np.linalg.norm(kernel.reshape(-1, len(mean)), axis=0)
    gain = _TARGET_FILTER_NORM / np.where(filter_norms > 1e-12, filter_norms, _TARGET_FILTER_NORM)
    batch_stats = {"mean": mean * gain, "variance": variance * gain**2}
    scale = np.sqrt(batch_stats["variance"] + EPSILON) / gain
    params = {"kernel": kernel * gain, "scale": scale, "bias": layer_params["bias"] + mean}
    return params, batch_stats


class ActivationCalibrator:
    """Runs a network on images, to predict their classes or compute batch norm statistics.

    Args:
        layers: Layer specs of the network.
        params: Its weights, with batch norm folded.
        normalization: Its input normalization.
    """

    def __init__(self, layers: Sequence[LayerSpec], params: Params, normalization: Any) -> None:
        self._network = Network(tuple(layers), folded=True)
        self._state = InferenceState(params, {}, normalization)
        self._forward_fn = jax.jit(
            self._compute_logits_and_moments, compiler_options=ops.get_compiler_options()
        )

    def predict_classes(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the predicted label of each of the preprocessed uint8 `images`."""
        logits, _ = self._run_batched_inference(images)
        return logits.argmax(1)

    def unfold_batch_norm(self, images: Sequence[np.ndarray]) -> InferenceState:
        """Restores the batch norm layers, with running statistics computed on `images`.

        The scale and bias of each batch norm cancel its normalization, so the returned state
        computes the same outputs as the folded network. In training mode, that holds approximately
        for batches with the same distribution as `images`.
        """
        layers = get_named_layers(self._network.layers)
        names = [name for name, layer in layers if isinstance(layer, ModelLayerSpec) and layer.norm]
        if not names:
            return self._state
        _, moments = self._run_batched_inference(images)
        params = dict(self._state.params)
        batch_stats = {}
        for name in names:
            params[name], batch_stats[name] = _unfold_layer(params[name], *moments[name])
        return self._state._replace(params=params, batch_stats=batch_stats)

    def _run_batched_inference(self, images: Sequence[np.ndarray]) -> tuple[np.ndarray, _Moments]:
        # The last batch is padded with repeated images, so that only one shape is compiled.
        batch_count = math.ceil(len(images) / _BATCH_SIZE)
        batch_indices = np.resize(np.arange(len(images)), (batch_count, _BATCH_SIZE))
        state = jax.device_put(self._state)
        outputs = []
        for indices in batch_indices.tolist():
            outputs.append(self._forward_fn(state, np.stack([images[index] for index in indices])))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(images)], *outputs)

    def _compute_logits_and_moments(
        self, state: InferenceState, pixels: jax.Array
    ) -> tuple[Any, _Moments]:
        moments: _Moments = {}

        def record_moments(name: str, _: Any, outputs: jax.Array) -> jax.Array:
            spatial_axes = tuple(range(1, outputs.ndim - 1))
            moments[name] = (outputs.mean(spatial_axes), outputs.var(spatial_axes))
            return outputs

        with ops.use_full_precision(), intercept_layer_outputs(record_moments):
            logits = self._network.apply(state.variables, state.normalize(pixels))
        return logits, moments

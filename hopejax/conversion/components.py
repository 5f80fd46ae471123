"""Computes each layer's principal components, and the error of truncating them at each rank."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from hopejax.conversion.source_model import Params
from hopejax.conversion.teacher import Teacher
from hopejax.core.factorization import PrincipalComponents
from hopejax.core.patches import MAX_SAMPLES, sample_patches
from hopejax.models.specs import get_named_layers
from hopejax.support.system import count_available_cores
from hopejax.surgery.ranks import sample_output_gradients

_SAMPLE_BATCH_COUNT = 32
_PROBE_BATCH_COUNT = 3
# If a layer is exact at its probe rank, both the error and the residual are rounding noise. This
# term then equates the layer's relative error with that of the features.
_EPSILON = 1e-9
_MAX_THREADS = 4  # Each holds a layer's samples in float64.


def compute_components(
    teacher: Teacher, prior_weights: Mapping[str, float]
) -> dict[str, PrincipalComponents]:
    """Computes the principal components of the teacher's layers, by layer path.

    `prior_weights` selects the layers, and gives the `min_prior_weight` of each.
    """
    params = flatten_dict(jax.device_get(teacher.params), sep="/")
    layers = dict(get_named_layers(teacher.layers))
    max_patches = MAX_SAMPLES // _SAMPLE_BATCH_COUNT
    input_samples: dict[str, list[np.ndarray]] = {path: [] for path in prior_weights}
    gradient_samples: dict[str, list[np.ndarray]] = {path: [] for path in prior_weights}
    for seed in range(_SAMPLE_BATCH_COUNT):
        activations = teacher.sample_activations()
        for path in prior_weights:
            inputs, gradients = activations[path]
            size = layers[path].size if path in layers else 0
            window = (size, 1) if size else ()
            input_samples[path].append(sample_patches(inputs, window, max_patches, seed))
            if size:
                stride = layers[path].stride
                gradients = sample_output_gradients(gradients, max_patches, seed, size, stride)
            if gradients is not None:
                gradient_samples[path].append(gradients)

    def decompose_layer(path: str) -> PrincipalComponents:
        kernel = params[f"{path}/kernel"]
        gradients = gradient_samples.pop(path)  # `pop` frees the samples once they are used.
        return PrincipalComponents(
            kernel,
            separable=kernel.ndim == 4,
            patches=np.concatenate(input_samples.pop(path)),
            gradients=np.concatenate(gradients) if gradients else None,
            min_prior_weight=prior_weights[path],
        )

    with ThreadPoolExecutor(min(count_available_cores(), _MAX_THREADS)) as pool:
        return dict(zip(prior_weights, pool.map(decompose_layer, prior_weights), strict=True))


def estimate_losses(
    teacher: Teacher, components: Mapping[str, PrincipalComponents], probe_ranks: Mapping[str, int]
) -> dict[str, np.ndarray]:
    """Estimates the squared error of the pooled features if one layer is truncated to a rank.

    A layer's residual variances give the shape of that function. Its scale is measured, because
    errors at different positions add up in late layers, but partly cancel in early ones.

    Args:
        teacher: The network.
        components: The result of `compute_components`.
        probe_ranks: The rank at which each layer's error is measured.

    Returns:
        The errors at each rank from 0, by layer path.
    """
    params = flatten_dict(teacher.params, sep="/")
    batches = [teacher.sample_batch() for _ in range(_PROBE_BATCH_COUNT)]

    def compute_features(params: dict[str, Any]) -> np.ndarray:
        tree: Params = jax.device_put(unflatten_dict(params, sep="/"))
        return np.concatenate([teacher.compute_pooled_features(tree, batch) for batch in batches])

    expected = compute_features(params)
    losses = {}
    for path, rank in probe_ranks.items():
        factors = components[path].factorize(rank, np.asarray(params[f"{path}/bias"]))
        # The unit axes of an S x 1 and a 1 x T kernel broadcast to S x T.
        kernel = factors.projection @ factors.model
        truncated_params = params | {f"{path}/kernel": kernel, f"{path}/bias": factors.bias}
        error = np.square(compute_features(truncated_params) - expected).mean()
        residuals = components[path].compute_residual_variances()
        fractions = residuals / (residuals[0] or 1)
        scale = (error + _EPSILON * np.square(expected).mean()) / (fractions[rank] + _EPSILON)
        losses[path] = scale * fractions
    return losses

"""Feature distillation from the source network into the layers that a conversion changes."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from hopejax.conversion.source_model import Params
from hopejax.conversion.teacher import Teacher, apply_layers, select_params
from hopejax.models.network import intercept_layer_outputs
from hopejax.models.specs import LayerSpec
from hopejax.surgery.distillation import BoundModel, minimize_output_error

_VALIDATION_BATCH_COUNT = 4

# Normalized images, and an offset (N, C) for the outputs of each layer that receives noise.
type _Batch = tuple[np.ndarray, dict[str, np.ndarray]]


def distill_layers(
    teacher: Teacher,
    layers: Sequence[LayerSpec],
    params: Params,
    steps: int,
    learning_rate: float,
    noise_levels: Mapping[str, float] | None = None,
) -> Params:
    """Minimizes the mean squared error between the outputs of `layers` and of `teacher`.

    Only the weights that differ from the teacher's are trained.

    Args:
        teacher: The layers to imitate.
        layers: Layer specs of the student.
        params: Initial weights, with batch norm folded. They may include later layers.
        steps: Number of Adam steps.
        learning_rate: Peak of a linear warm-up and a linear decay, relative to each weight's RMS.
        noise_levels: By layer path, the standard deviation of random offsets to the layer's output
            channels, relative to that of the outputs. Both networks receive the same offsets, which
            activate the features that the calibration images lack.

    Returns:
        `params` with the trained weights of `layers`, or unchanged if training did not reduce the
        error on new batches.
    """
    if not steps:
        return params
    teacher_params = flatten_dict(teacher.params)
    trained_params = {}
    frozen_params = {}
    for key, value in flatten_dict(select_params(layers, params)).items():
        if key in teacher_params and np.array_equal(value, teacher_params[key]):
            frozen_params[key] = teacher_params[key]
        else:
            trained_params[key] = value
    batches = _generate_batches(teacher, noise_levels or {})
    result = minimize_output_error(
        BoundModel(functools.partial(_compute_outputs, layers), trained_params, frozen_params),
        BoundModel(functools.partial(_compute_outputs, teacher.layers), {}, teacher_params),
        batches,
        itertools.islice(batches, _VALIDATION_BATCH_COUNT),
        steps,
        learning_rate,
    )
    return unflatten_dict(flatten_dict(params) | jax.device_get(result.params))


def _generate_batches(teacher: Teacher, noise_levels: Mapping[str, float]) -> Iterator[_Batch]:
    stddevs = teacher.estimate_output_stddevs() if noise_levels else {}
    while True:
        offsets = {}
        for path, level in noise_levels.items():
            shape = (teacher.batch_size, len(stddevs[path]))
            offsets[path] = level * stddevs[path] * teacher.rng.standard_normal(shape, np.float32)
        yield teacher.sample_batch(), offsets


def _compute_outputs(
    layers: Sequence[LayerSpec], trained_params: Any, frozen_params: Any, batch: Any
) -> list[jax.Array]:
    """Returns the arrays that the student must reproduce. The parameter dicts are flat.

    A transformer's features are a single token, so all inputs of its last block are included.
    """
    images, offsets = batch
    block_inputs = []

    def add_offsets(path: str, inputs: Any, outputs: jax.Array) -> jax.Array:
        if path.endswith("/qkv"):
            block_inputs.append(inputs)
        if path not in offsets:
            return outputs
        position_axes = range(1, outputs.ndim - 1)
        return outputs + jnp.expand_dims(offsets[path], position_axes)

    with intercept_layer_outputs(add_offsets):
        features = apply_layers(layers, unflatten_dict(trained_params | frozen_params), images)
    return [features, *map(jax.nn.standardize, block_inputs[-1:])]

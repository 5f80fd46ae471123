"""Creates the initial `TrainState` of a run."""

from typing import Any

import jax
import numpy as np

from hopejax.config.fields import get_active_fields
from hopejax.data import ArraySplit
from hopejax.factory import create_layer_specs, get_worker_count
from hopejax.models.adapter import Variables
from hopejax.models.identity_init import apply_identity_init
from hopejax.models.kernels import get_selection_kwargs
from hopejax.runs.restore import apply_warm_start
from hopejax.runs.train_state import TrainState, split_variables
from hopejax.training.optimizer import uses_stiefel_constraint
from hopejax.training.setup import TrainingSetup
from hopejax.transforms import orthonormalize

_STATISTICS_SAMPLE_SIZE = 256
_MAX_IMAGES_FOR_UINT32_SUM = 2**24 - 1


def create_train_state(setup: TrainingSetup) -> TrainState:
    """Creates the initial train state of `setup`, at step 0, as NumPy arrays.

    The weights are random, or are loaded from `config.init_from`.
    """
    config = setup.config
    variables = setup.adapter.init_variables(config.seed)
    if get_active_fields(config).get("initialization") == "identity":
        layer_specs = create_layer_specs(config, len(setup.dataset.class_names))
        variables["params"] = apply_identity_init(variables["params"], layer_specs)
    state = _build_state(setup, variables, optimizer_state=None)
    if config.init_from:
        state = apply_warm_start(config.init_from, state, setup.dataset.class_names, setup.adapter)
    else:
        state = state._replace(normalization=_compute_normalization(setup))
    if uses_stiefel_constraint(config):
        params = orthonormalize(state.params, **get_selection_kwargs(setup.kernels))
        state = state._replace(params=jax.device_get(params))
    # This comes last, because an optimizer may store the initial weights, as Prodigy does.
    return state._replace(optimizer=jax.device_get(jax.jit(setup.optimizer.init)(state.params)))


def get_state_shapes(setup: TrainingSetup) -> TrainState:
    """Returns the abstract train state of `setup`, whose leaves are `jax.ShapeDtypeStruct`."""

    def build_abstract_state(variables: Variables) -> TrainState:
        return _build_state(setup, variables, setup.optimizer.init(variables["params"]))

    return jax.eval_shape(build_abstract_state, setup.adapter.shapes)


def create_zero_state(shapes: TrainState) -> TrainState:
    """Returns a train state of zero-filled NumPy arrays with the shapes and dtypes of `shapes`."""
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def _build_state(setup: TrainingSetup, variables: Variables, optimizer_state: Any) -> TrainState:
    averaged_params = None
    if setup.config.weight_averaging:
        averaged_params = jax.tree.map(lambda array: array.copy(), variables["params"])
    return TrainState(
        step=np.zeros((), np.int32),
        normalization=_create_scaling_normalization(setup.dataset.image_shape, divisor=1),
        optimizer=optimizer_state,
        averaged_params=averaged_params,
        epoch_loss_sum=np.zeros((), np.float32),
        epoch_error_count=np.zeros((), np.int32),
        **split_variables(variables),
    )


def _create_scaling_normalization(
    image_shape: tuple[int, int, int], divisor: float
) -> dict[str, np.ndarray]:
    """Returns an input normalization for `image_shape` with mean 0 and deviation `divisor`."""
    return {
        "mean": np.zeros(image_shape, np.float32),
        "deviation": np.full(image_shape[-1], divisor, np.float32),
    }


def _compute_normalization(setup: TrainingSetup) -> dict[str, np.ndarray]:
    """Computes the input mean and standard deviation for `setup.config.normalization`.

    The mean of an in-memory training split is exact. The other statistics are estimated from an
    evenly spaced sample.
    """
    config = setup.config
    train = setup.dataset.train
    if config.normalization == "unit_range":
        return _create_scaling_normalization(setup.dataset.image_shape, divisor=255)
    indices = np.unique(np.linspace(0, len(train) - 1, _STATISTICS_SAMPLE_SIZE).astype(int))
    (sample,) = train.batches(indices[None], training=True, workers=get_worker_count(config))
    images = train.images if isinstance(train, ArraySplit) else sample.images
    sum_dtype = np.uint32 if len(images) <= _MAX_IMAGES_FOR_UINT32_SUM else np.uint64
    mean = images.sum(0, dtype=sum_dtype) / len(images)
    if config.normalization != "mean_image":
        mean[:] = mean.mean((0, 1))
    stddev = np.ones(mean.shape[-1])
    if config.normalization == "standard":
        stddev = np.maximum(sample.images.std((0, 1, 2)), 1)
    return {"mean": mean.astype(np.float32), "deviation": stddev.astype(np.float32)}

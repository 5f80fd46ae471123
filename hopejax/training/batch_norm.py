"""Recomputes batch norm's statistics for the current weights."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hopejax.models.adapter import ModelAdapter
from hopejax.runs.train_state import InferenceState, TrainState
from hopejax.training.input_pipeline import PrefetchLoader, shuffle_epoch
from hopejax.training.setup import TrainingSetup

CALIBRATION_BATCH_COUNT = 16


def _update_batch_stats(
    adapter: ModelAdapter, predictor: InferenceState, pixels: jax.Array, batch_index: jax.Array
) -> Any:
    """Returns the cumulative mean of the batch normalization statistics after one more batch.

    Args:
        adapter: Adapter of the network to run.
        predictor: The weights, with statistics that average the previous batches.
        pixels: The batch of images, not normalized.
        batch_index: Number of batches averaged so far. 0 replaces the stored statistics.

    Returns:
        The updated `batch_stats` collection.
    """

    def update_mean(mean: jax.Array, value: jax.Array) -> jax.Array:
        if not jnp.issubdtype(mean.dtype, jnp.floating):
            return mean
        weight = 1 / (batch_index + 1)
        return ((1 - weight) * mean + weight * value).astype(mean.dtype)

    batch_stats = adapter.compute_batch_stats(predictor.variables, predictor.normalize(pixels))
    return jax.tree.map(update_mean, predictor.batch_stats, batch_stats)


class BatchNormCalibrator:
    """Recomputes batch normalization statistics on training images without augmentation.

    The running averages from training are inaccurate for evaluation: they include statistics of
    earlier weights, and are computed with dropout and augmentation.

    Args:
        setup: The model, config and device mesh.
        loader: A loader of the training split.
    """

    def __init__(self, setup: TrainingSetup, loader: PrefetchLoader) -> None:
        self._setup = setup
        self._loader = loader
        self._update_fn = setup.mesh.jit(functools.partial(_update_batch_stats, setup.adapter))

    def calibrate_state(
        self,
        state: TrainState,
        epoch: int,
        wait_fn: Callable[[Any], Any] = jax.block_until_ready,
        batch_count: int = CALIBRATION_BATCH_COUNT,
    ) -> TrainState:
        """Returns `state` with recomputed `batch_stats`, if it trains any. All hosts must call it.

        Args:
            state: The train state, on the devices.
            epoch: The epoch whose shuffled order selects the calibration images.
            wait_fn: Called with each batch's result, to limit the number of batches in flight.
            batch_count: Maximum number of microbatches to average over.
        """
        config = self._setup.config
        if not state.batch_stats or config.freeze_backbone:
            return state
        microbatch_size = config.batch_size // config.accumulation
        indices = shuffle_epoch(len(self._setup.train), microbatch_size, config.seed, epoch)
        batches = self._loader.iterate_batches(indices[:batch_count], training=True)
        with contextlib.closing(batches):
            for batch_index, batch in enumerate(batches):
                batch_stats = self._update_fn(state.predictor, batch.images, np.int32(batch_index))
                state = state._replace(batch_stats=batch_stats)
                wait_fn(batch_stats)
        return state

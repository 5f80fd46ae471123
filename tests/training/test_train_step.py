"""Tests the compiled step of small networks on this process's 4 CPU devices."""

import functools
import math

import jax
import numpy as np
import pytest

from hopejax import ops
from hopejax.core.masks import flatten_with_paths
from hopejax.models import NETWORKS
from hopejax.models.specs import MaxPoolSpec, ModelLayerSpec, ProjectionSpec
from hopejax.runs.restore import restore_run
from hopejax.training import train_and_evaluate
from hopejax.training.distributed import DeviceMesh
from hopejax.training.initialization import create_train_state
from hopejax.training.setup import TrainingSetup
from hopejax.training.train_step import TrainStep
from tests.helpers.collectives import parse_collectives
from tests.helpers.runs import (
    STEPS_PER_EPOCH,
    assert_metrics_close,
    create_tiny_config,
    create_tiny_dataset,
    set_steps_per_call,
    train_tiny_run,
)

pytestmark = pytest.mark.slow

BATCH_SIZE = 56  # Only the batch axis, its microbatches and its shards are multiples of 7.
# Together with a wide input projection, these layers use each CPU convolution algorithm.
LAYERS = (
    ModelLayerSpec(8, dropout=0.3),
    ModelLayerSpec(8),
    ProjectionSpec(6, 2, stride=2),
    ModelLayerSpec(6),
    MaxPoolSpec(),
)
PLATFORMS_AND_ACCUMULATIONS = [("cpu", 1), ("gpu", 2)]


def create_convnet_setup(config, device_count=4):
    mesh = DeviceMesh(jax.devices()[:device_count])
    return TrainingSetup.create(config, create_tiny_dataset(size=8), mesh)


@functools.cache
def run_first_step(platform, device_count, accumulation):
    """Returns the compiled step's HLO text, and the state and loss after one step."""
    config = create_tiny_config(
        network="cifar",
        augmentation="paper",
        batch_size=BATCH_SIZE,
        accumulation=accumulation,
        input_projection=18,
        dtype="float32",
    )
    with pytest.MonkeyPatch.context() as patch, ops.use_target_platform(platform):
        patch.setitem(NETWORKS, "cifar", lambda _: LAYERS)
        train_step = TrainStep(create_convnet_setup(config, device_count))
        state = train_step.shard_state(create_train_state(train_step.setup))
        images, labels = next(train_step.loader.iterate_epoch(1, 0))
        assert len(images.sharding.device_set) == device_count
        outputs = jax.device_get(train_step.run_steps(state, images, labels))
        return train_step._get_executable(1).as_text(), flatten_with_paths(outputs)


@pytest.mark.parametrize(("platform", "accumulation"), PLATFORMS_AND_ACCUMULATIONS)
def test_train_step_on_four_devices_matches_one_device(platform, accumulation):
    _, expected = run_first_step(platform, 1, accumulation)
    _, actual = run_first_step(platform, 4, accumulation)
    for path in expected:
        np.testing.assert_allclose(actual[path], expected[path], rtol=1e-4, atol=2e-6, err_msg=path)


@pytest.mark.parametrize(("platform", "accumulation"), PLATFORMS_AND_ACCUMULATIONS)
def test_train_step_on_four_devices_transfers_no_activations(platform, accumulation):
    hlo_text, _ = run_first_step(platform, 4, accumulation)
    collectives = parse_collectives(hlo_text)
    assert any(kind == "all-reduce" for kind, _ in collectives)
    for kind, shape in collectives:
        # Only sums over the batch and the augmentation's few random numbers per image are sent.
        is_batch_sum = kind == "all-reduce" and all(size % 7 for size in shape)
        assert is_batch_sum or math.prod(shape) <= 4 * BATCH_SIZE, (kind, shape)


def test_train_step_multi_step_chunks_match_single_steps(tmp_path, monkeypatch, reference_run):
    chunk_sizes = []
    original_fn = TrainStep.run_steps

    def record_chunk_size(train_step, state, images, labels):
        chunk_sizes.append(len(images))
        return original_fn(train_step, state, images, labels)

    set_steps_per_call(monkeypatch, STEPS_PER_EPOCH - 1)
    monkeypatch.setattr(TrainStep, "run_steps", record_chunk_size)
    with ops.use_target_platform("gpu"):
        train_tiny_run(tmp_path, dtype="float32")
    assert chunk_sizes == [STEPS_PER_EPOCH - 1, 1] * 3
    assert_metrics_close(tmp_path, reference_run)


def test_train_step_in_bfloat16_approximates_float32(tmp_path, monkeypatch):
    monkeypatch.setitem(NETWORKS, "cifar", lambda _: LAYERS)
    set_steps_per_call(monkeypatch, STEPS_PER_EPOCH)
    config = create_tiny_config(network="cifar", epochs=1, learning_rate=0.02)
    with ops.use_target_platform("gpu"):
        (record,) = train_and_evaluate(config, tmp_path, create_tiny_dataset(size=8))
        config.dtype = "float32"
        train_step = TrainStep(create_convnet_setup(config, device_count=1))
        initial_state = create_train_state(train_step.setup)
        initial = flatten_with_paths(jax.tree.map(np.array, initial_state))
        (chunk,) = train_step.loader.iterate_epoch(1, 0)
        state, _ = train_step.run_steps(train_step.shard_state(initial_state), *chunk)
    expected = flatten_with_paths(jax.device_get(state))
    expected_loss = float(expected["epoch_loss_sum"]) / STEPS_PER_EPOCH
    assert record["train_loss"] != pytest.approx(expected_loss, rel=1e-6)
    assert record["train_loss"] == pytest.approx(expected_loss, rel=0.01)
    actual = restore_run(tmp_path).checkpoint.arrays
    assert actual.keys() == initial.keys()
    for path in actual:
        if path.startswith("params") and "kernel" in path:
            update_norm = np.linalg.norm(expected[path] - initial[path])
            assert np.linalg.norm(actual[path] - expected[path]) < 0.3 * update_norm, path


def test_first_gpu_step_with_large_input_mean_computes_accurate_variance(monkeypatch):
    monkeypatch.setitem(NETWORKS, "cifar", lambda _: (ModelLayerSpec(3, size=1),))
    config = create_tiny_config(network="cifar", variant="baseline", augment=False, batch_size=64)
    with ops.use_target_platform("gpu"):
        train_step = TrainStep(create_convnet_setup(config))
        state = create_train_state(train_step.setup)
        state.params["model_1"]["kernel"][0, 0] = np.eye(3)
        state.normalization["mean"][:] = -10_000
        state.normalization["deviation"][:] = 1
        images, labels = next(train_step.loader.iterate_epoch(1, 0))
        state, _ = train_step.run_steps(train_step.shard_state(state), images, labels)
    inputs = np.float64(np.asarray(np.float32(images[0]) + 10_000, jax.numpy.bfloat16))
    variance = state.batch_stats["model_1"]["variance"]
    np.testing.assert_allclose(variance, inputs.var((0, 1, 2)), rtol=1e-3)

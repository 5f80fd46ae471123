import dataclasses
import math

import pytest

from hopejax import ops
from hopejax.config import load_config
from hopejax.core.masks import flatten_with_paths
from hopejax.training import sharding
from hopejax.training.distributed import DeviceMesh
from hopejax.training.setup import TrainingSetup
from hopejax.training.train_step import TrainStep
from tests.helpers.collectives import parse_collectives
from tests.helpers.runs import (
    SHALLOW_CONFIG_FIELDS,
    assert_metrics_close,
    create_tiny_dataset,
    train_tiny_run,
)

pytestmark = pytest.mark.slow


def test_sharded_dense_kernels_with_muon_match_replicated_ones(tmp_path, monkeypatch):
    """tests/integration/test_processes.py makes the same comparison for SGD."""
    overrides = SHALLOW_CONFIG_FIELDS | {"optimizer": "muon", "weight_averaging": 0.9}
    train_tiny_run(tmp_path / "replicated", **overrides)
    shard_state = TrainStep.shard_state
    shard_shapes = {}

    def record_shard_shapes(train_step, state):
        state = shard_state(train_step, state)
        for path, array in flatten_with_paths(state).items():
            shard_shapes[path] = array.sharding.shard_shape(array.shape)
        return state

    monkeypatch.setattr(TrainStep, "shard_state", record_shard_shapes)
    monkeypatch.setattr(sharding, "MIN_SHARDED_KERNEL_SIZE", 1)
    train_tiny_run(tmp_path / "sharded", **overrides)

    kernel_shapes = [shape for path, shape in shard_shapes.items() if "model_1/kernel" in path]
    assert kernel_shapes == [(4, 2)] * 3  # weights, momentum and average
    assert shard_shapes["params/model_2/kernel"] == (8, 3)  # 4 devices do not divide 3 classes.
    assert_metrics_close(tmp_path / "sharded", tmp_path / "replicated")


def test_vgg16_dense_kernels_on_four_devices_are_sharded_and_never_transferred():
    config = load_config("imagenet_vgg16_hope", width=0.02, image_size=32, batch_size=8)
    class_names = tuple(map(str, range(1000)))
    dataset = dataclasses.replace(create_tiny_dataset(size=32), class_names=class_names)
    with ops.use_target_platform("gpu"):
        compiled = TrainStep(TrainingSetup.create(config, dataset, DeviceMesh())).lower(1).compile()
    sizes = [math.prod(shape) for _, shape in parse_collectives(compiled.as_text())]
    assert max(sizes) <= 4096 * 10  # the first dense kernel, which is small at this width
    assert compiled.memory_analysis().argument_size_in_bytes < 10 * 4096 * 5096 / 3

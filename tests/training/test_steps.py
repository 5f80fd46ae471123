"""Tests a step that combines mixup, class weights, clipping and accumulation on 4 devices."""

import math

import jax
import numpy as np
import pytest
from scipy import special, stats

from hopejax.penalty import PENALTIES
from hopejax.training.initialization import create_train_state
from hopejax.training.train_step import TrainStep
from tests.helpers.collectives import parse_collectives
from tests.helpers.runs import create_tiny_setup

pytestmark = pytest.mark.slow

FIELDS = {
    "network": "linear",
    "variant": "hope",
    "mask": "kernel",
    "beta": 10.0,
    "normalize_filters": False,
    "augment": False,
    "optimizer": "sgd",
    "weight_decay": 0.0,
    "batch_size": 32,
    "accumulation": 2,
    "labelled_images": 32,  # 11, 11 and 10 images of the three classes, in some order.
    "class_weights": "balanced",
    "mixup_alpha": 4.0,
    "clip_grad_norm": 0.1,
}


def test_step_clips_gradient_of_weighted_mixed_loss_before_adding_penalty():
    setup = create_tiny_setup(**FIELDS)
    train_step = TrainStep(setup)
    initial_state = create_train_state(setup)
    (layer,) = jax.tree.map(np.array, initial_state.params).values()
    pixels, labels = next(train_step.loader.iterate_epoch(1, 0))
    state, loss = train_step.run_steps(train_step.shard_state(initial_state), pixels, labels)

    inputs = initial_state.predictor.normalize(np.asarray(pixels)[0]).reshape(32, -1)
    labels = np.asarray(labels)[0]
    targets = np.eye(3)[labels] * 32 / (3 * np.bincount(labels))
    mixing_key = jax.random.split(jax.random.fold_in(jax.random.key(0), 0), 3)[2]
    ratio = stats.beta.ppf(np.asarray(jax.random.uniform(mixing_key, (4,)))[1], 4, 4)
    inputs = ratio * inputs + (1 - ratio) * np.roll(inputs, 1, axis=0)
    targets = ratio * targets + (1 - ratio) * np.roll(targets, 1, axis=0)
    probabilities = special.softmax(inputs @ layer["kernel"] + layer["bias"], axis=1)
    assert loss == pytest.approx(-(targets * np.log(probabilities)).sum() / 32, rel=1e-3)

    errors = (targets.sum(axis=1, keepdims=True) * probabilities - targets) / 32
    gradient = inputs.T @ errors
    norm = math.hypot(np.linalg.norm(gradient), np.linalg.norm(errors.sum(axis=0)))
    assert norm > 1
    penalty_gradient = jax.jit(jax.grad(PENALTIES["hope"]))(layer["kernel"])
    expected = -0.05 * (0.1 * gradient / norm + 10 / 100 * np.asarray(penalty_gradient))
    (new_layer,) = jax.device_get(state.params).values()
    np.testing.assert_allclose(new_layer["kernel"] - layer["kernel"], expected, atol=2e-6)

    # No collective is larger than the kernel's gradient, so the batch is never gathered.
    collectives = parse_collectives(train_step._get_executable(1).as_text())
    assert max(math.prod(shape) for _, shape in collectives) == gradient.size

"""The validation, state and fingerprint of a custom optimizer."""

import jax
import numpy as np
import optax
import pytest

import hopejax
from hopejax.errors import HopejaxError
from hopejax.training.custom_parts.optimizer import CustomOptimizer

PARAMS = {"projection_kernel": np.eye(3, 2, dtype=np.float32), "bias": np.ones(2, np.float32)}
INJECTED_SGD = optax.inject_hyperparams(optax.sgd)(0.25)


def wrap_optimizer(optimizer):
    shapes = jax.eval_shape(lambda: PARAMS)
    return CustomOptimizer(optimizer, shapes, total_steps=100, is_constrained=True)


def create_transformation(update_fn):
    return optax.GradientTransformation(lambda params: np.int32(0), update_fn)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.adam, "optimizer must .* got a function of learning_rate"),
        (optax.constant_schedule(0.1), r"optimizer\(100\) must return an optax transformation"),
        (lambda: optax.sgd(0.1), r"Cannot call optimizer\(100\)"),
        (optax.lbfgs(memory_size=1), "optimizer.update must .* requires value_fn"),
        (optax.lookahead(optax.sgd(0.1), 5, 0.5), "optimizer must .* got Lookahead"),
        (optax.contrib.schedule_free_sgd(0.1), "optimizer must .* got ScheduleFree"),
        (hopejax.hope(optax.sgd(0.1), 0.1), r"optimizer must not contain hopejax.hope\(\)"),
        (create_transformation(lambda g, state, p: (g, state + 0.5)), "int32 .* got float32"),
        (create_transformation(lambda g, state, p: ({}, state)), "params: .* got PyTreeDef"),
    ],
)
def test_custom_optimizer_unsupported_value_is_rejected(optimizer, message):
    with pytest.raises(HopejaxError, match=message):
        wrap_optimizer(optimizer)


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (optax.chain(optax.add_decayed_weights(0.1, lambda _: True), INJECTED_SGD), 0.25),
        (optax.sgd(0.25), None),
        (optax.chain(INJECTED_SGD, optax.contrib.reduce_on_plateau()), None),
        (optax.masked(INJECTED_SGD, {"projection_kernel": True, "bias": False}), None),
    ],
)
def test_get_learning_rate_is_none_unless_the_state_determines_it(optimizer, expected):
    wrapped = wrap_optimizer(optimizer)
    assert jax.jit(lambda: wrapped.get_learning_rate(wrapped.init(PARAMS)))() == expected


@pytest.mark.slow
def test_fingerprint_in_another_environment_compares_results():
    def compute_fingerprint(decay_steps=5000, weight_decay=1e-4, wrap_fn=lambda schedule: schedule):
        schedule = wrap_fn(optax.linear_schedule(0.1, 0.0, decay_steps, transition_begin=1000))
        optimizer = optax.adamw(schedule, weight_decay=weight_decay)
        return wrap_optimizer(optimizer).compute_fingerprint()

    stored = compute_fingerprint()._replace(environment="other")
    equivalent = compute_fingerprint(wrap_fn=jax.jit)
    assert equivalent.program != stored.program
    assert stored.matches(equivalent)
    assert not stored.matches(compute_fingerprint(decay_steps=6000))
    assert not stored.matches(compute_fingerprint(weight_decay=2e-4))

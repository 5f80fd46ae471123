import jax
import numpy as np
import pytest

from hopejax import recipes
from hopejax.training.schedules import create_beta_schedule, create_learning_rate_schedule


def test_step_schedules_decay_at_epochs_independent_of_run_length():
    for config in (recipes.cifar(), recipes.cifar(epochs=40)):
        learning_rate, beta = (
            create_learning_rate_schedule(config, 500),
            create_beta_schedule(config, 500),
        )
        np.testing.assert_allclose(
            [learning_rate(0), learning_rate(14_999), learning_rate(15_000)], [0.065, 0.065, 0.0325]
        )
        np.testing.assert_allclose([beta(12_499), beta(12_500)], [0.15, 0.15 / 1.75], rtol=1e-6)
    config = recipes.imagenet()
    assert create_learning_rate_schedule(config, 10)(100) == pytest.approx(0.0025)
    assert create_beta_schedule(config, 10)(100) == pytest.approx(0.005)


@pytest.mark.parametrize(("epochs", "warmup"), [(1, 0.2), (35, 0.2), (3, 0.4), (2, 0.0)])
def test_linear_schedule_scales_with_epoch_count(epochs, warmup):
    config = recipes.fast(epochs=epochs, learning_rate=1.0, warmup=warmup)
    rates = np.asarray(create_learning_rate_schedule(config, 100)(np.arange(100 * epochs)))
    assert rates.argmax() == round(100 * epochs * warmup)
    assert 0 < rates[-1] < 0.01 < 0.99 < rates.max() <= 1


def test_learning_rate_with_huge_halving_interval_stays_constant():
    config = recipes.cifar(halving_epochs=10**10)
    assert create_learning_rate_schedule(config, 500)(np.int32(10**6)) == pytest.approx(0.065)


@pytest.mark.parametrize("warmup", [0.0, 0.25, 0.333])
def test_cosine_schedule_equals_formula_at_midpoint_of_each_step(warmup):
    config = recipes.fast(schedule="cosine", epochs=2, learning_rate=0.5, warmup=warmup)
    progress = (np.arange(100) + 0.5) / 100
    expected = (1 + np.cos(np.pi * (progress - warmup) / (1 - warmup))) / 2
    is_warmup = progress < warmup
    expected[is_warmup] = progress[is_warmup] / warmup
    rates = jax.jit(create_learning_rate_schedule(config, 50))(np.arange(100))
    np.testing.assert_allclose(rates, 0.5 * expected, atol=1e-6)

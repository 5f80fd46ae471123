import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hopejax import ops
from tests.helpers.convolutions import compute_values_and_gradients

pytestmark = pytest.mark.slow

PLATFORMS = pytest.mark.parametrize("platform", ["cpu", "gpu"])
RNG = np.random.default_rng(0)


@PLATFORMS
@pytest.mark.parametrize("relu", [True, False])
def test_batch_norm_with_dropout_matches_flax_under_the_same_mask(platform, relu):
    x = RNG.normal(1, 2, (6, 5, 3, 4)).astype(np.float32)
    scale, bias = RNG.normal(size=(2, 4)).astype(np.float32)
    key = jax.random.key(3)

    def apply_hopejax(x, scale, bias):
        return ops.batch_norm(x, scale, bias, relu=relu, rate=0.3, key=key)[0]

    def apply_flax(x, scale, bias):
        variables = {"params": {"scale": scale, "bias": bias}}
        y, _ = nn.BatchNorm(False, epsilon=1e-3).apply(variables, x, mutable="batch_stats")
        return (nn.relu(y) if relu else y) * ops.dropout(jnp.ones_like(x), 0.3, key)

    with ops.use_target_platform(platform):
        actual = compute_values_and_gradients(apply_hopejax, x, scale, bias)
        expected = compute_values_and_gradients(apply_flax, x, scale, bias)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), actual, expected)


@PLATFORMS
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_batch_norm_with_large_mean_computes_accurate_variance(platform, dtype):
    x = jnp.asarray(RNG.normal(1e4, 1 if dtype == jnp.float32 else 40, (16, 8, 8, 3)), dtype)

    def compute_loss(x):
        y, _, variance = ops.batch_norm(x, jnp.ones(3), jnp.zeros(3), relu=True)
        return y.astype(jnp.float32).sum(), variance

    with ops.use_target_platform(platform):
        gradient, variance = jax.jit(jax.grad(compute_loss, has_aux=True))(x)
    np.testing.assert_allclose(variance, np.asarray(x, np.float64).var((0, 1, 2)), rtol=1e-3)
    assert jnp.isfinite(gradient).all()


@pytest.mark.parametrize("offset_in_stddevs", [0, -3, 10])
def test_batch_norm_with_expected_mean_computes_accurate_variance(offset_in_stddevs):
    x = jnp.asarray(RNG.normal(1e4, 40, (16, 8, 8, 3)), jnp.bfloat16)
    expected_mean = jnp.full(3, 1e4 + 40 * offset_in_stddevs)
    with ops.use_target_platform("gpu"):
        _, mean, variance = jax.jit(
            lambda x: ops.batch_norm(
                x, jnp.ones(3), jnp.zeros(3), relu=True, expected_mean=expected_mean
            )
        )(x)
    np.testing.assert_allclose(mean, np.asarray(x, np.float64).mean((0, 1, 2)), rtol=1e-6)
    np.testing.assert_allclose(variance, np.asarray(x, np.float64).var((0, 1, 2)), rtol=1e-3)


@pytest.mark.parametrize("rate", [0.03, 0.4])
def test_dropout_masks_are_statistically_independent(rate):
    shape = (64, 16, 16, 32)
    sample_fn = jax.jit(lambda step: ops.dropout(jnp.ones(shape), rate, jax.random.key(step)))
    outputs = np.array([sample_fn(step) for step in range(3)])
    np.testing.assert_allclose(outputs.max(), 1 / (1 - rate), rtol=1e-6)
    z = ((outputs == 0) - rate) / np.sqrt(rate * (1 - rate))
    limit = 4.5 / np.sqrt(z.size)
    assert abs(z.mean()) < limit
    for axis in range(z.ndim):  # the first axis is the key
        for lag in (1, 2):
            assert abs((z * np.roll(z, lag, axis)).mean()) < limit
        means = np.moveaxis(z, axis, 0).reshape(z.shape[axis], -1).mean(1)
        assert np.abs(means).max() < limit * np.sqrt(len(means))

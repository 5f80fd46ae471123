import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hopejax
from tests.helpers.arrays import sample_normal
from tests.helpers.convolutions import compute_reference_conv, compute_values_and_gradients
from tests.helpers.rewriting import (
    assert_rewritten_correctly,
    list_primitive_names,
    sample_network,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cpu_target")]


@pytest.mark.parametrize("seed", range(3))
def test_random_network_matches_float64(seed):
    assert_rewritten_correctly(*sample_network(seed, layer_count=2))


def test_max_pool_with_ties_gives_gradient_to_first_maximum():
    x = np.random.default_rng(0).integers(-2, 1, (2, 7, 6, 3)).astype(np.float32)

    def apply_pool(x):
        return nn.max_pool(x, (3, 3), (2, 2), "SAME")

    actual = compute_values_and_gradients(hopejax.optimize_for_cpu(apply_pool), x)
    expected = compute_values_and_gradients(apply_pool, x)
    np.testing.assert_array_equal(actual[0], expected[0])
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-6)


def test_activations_between_convolutions_are_not_transposed():
    def apply_network(x, kernel):
        for _ in range(2):
            y = compute_reference_conv(x, kernel)
            x = nn.relu(x + (y - y.mean((0, 1, 2))) * y.var((0, 1, 2)))
        return nn.max_pool(x, (2, 2), (2, 2))

    optimized_fn = hopejax.optimize_for_cpu(apply_network)
    jaxpr = jax.make_jaxpr(optimized_fn)(sample_normal(2, 5, 6, 8), sample_normal(3, 3, 8, 8))
    transposed_shapes = [
        equation.invars[0].aval.shape
        for equation in jaxpr.eqns
        if equation.primitive.name == "transpose" and equation.invars[0].aval.size > 8
    ]
    # The input, for the first convolution and the first sum, and the result.
    assert transposed_shapes == [(2, 5, 6, 8), (2, 5, 6, 8), (2, 3, 2, 8)]


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((2, 5, 5, 8), jnp.float32, {"precision": "highest"}),
        ((2, 5, 5, 8), jnp.float32, {"input_dilation": 2, "padding": 1}),
        ((2, 5, 5, 8), jnp.complex64, {}),
        ((0, 5, 5, 8), jnp.float32, {}),
        ((2, 5, 8), jnp.float32, {}),
        ((2, 5, 5, 5, 8), jnp.float32, {}),
    ],
)
def test_unsupported_convolution_keeps_its_program(shape, dtype, options):
    layer = nn.Conv(8, (3,) * (len(shape) - 2), **options)
    x = jax.ShapeDtypeStruct(shape, dtype)
    variables = jax.eval_shape(layer.init, jax.random.key(0), x)
    actual = list_primitive_names(hopejax.optimize_for_cpu(layer.apply), variables, x)
    assert actual == list_primitive_names(layer.apply, variables, x)


def test_bfloat16_convolution_rounds_only_the_output():
    x = sample_normal(2, 4, 4, 8).astype(jnp.bfloat16)
    kernel = sample_normal(3, 3, 8, 8).astype(jnp.bfloat16)
    y = jax.jit(hopejax.optimize_for_cpu(compute_reference_conv))(x, kernel)
    expected = compute_reference_conv(np.float32(x), np.float32(kernel))
    assert y.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(y), expected, rtol=2**-8, atol=1e-4)


def test_unknown_primitive_receives_the_original_layout():
    def apply_network(x, kernel):
        y = compute_reference_conv(x, kernel, (2, 1))
        return lax.cumsum(y, 1).reshape(2, -1) + y.transpose(0, 3, 1, 2).reshape(2, -1)

    assert_rewritten_correctly(apply_network, sample_normal(2, 5, 4, 3), sample_normal(2, 2, 3, 4))

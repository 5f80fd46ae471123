import flax.linen as nn
import jax
import numpy as np
import pytest

import hopejax
from hopejax.ops.linear import apply_linear
from tests.helpers.arrays import sample_normal
from tests.helpers.convolutions import (
    assert_matches_reference,
    compute_reference_conv,
    sample_conv_options,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("shape", [(9, 7, 8), (2, 9, 7, 8), (2, 2, 9, 7, 8)])
def test_hope_conv_with_any_batch_axes_matches_two_convolutions_with_bias(shape):
    layer = hopejax.HopeConv(6, 10, strides=2)
    x = sample_normal(*shape)
    shapes = jax.eval_shape(layer.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda leaf: sample_normal(*leaf.shape), shapes)
    projection = variables["params"]["projection"]
    model = variables["params"]["model"]
    projected = compute_reference_conv(
        x.reshape(-1, 9, 7, 8), projection["projection_kernel"], (2, 2)
    )
    expected = (compute_reference_conv(projected, model["kernel"]) + model["bias"]).reshape(
        *shape[:-3], 5, 4, 6
    )
    np.testing.assert_allclose(jax.jit(layer.apply)(variables, x), expected, atol=1e-3)


@pytest.mark.parametrize("size", [(), (3,), (3, 1, 2)])
def test_projection_with_other_spatial_ranks_matches_flax(size):
    x = sample_normal(2, *(5,) * len(size), 4)
    kernel = sample_normal(*size, 4, 3)
    reference = nn.Conv(3, size, use_bias=False) if size else nn.Dense(3, use_bias=False)
    actual = hopejax.Projection(3, size).apply({"params": {"projection_kernel": kernel}}, x)
    np.testing.assert_allclose(
        actual, reference.apply({"params": {"kernel": kernel}}, x), atol=1e-5
    )


def assert_matches_flax(x, **options):
    """Compares the values and gradients of `apply_linear` with those of `nn.Conv` in float64."""
    layer = nn.Conv(6, use_bias=False, param_dtype=float, **options)
    window = np.atleast_1d(options.pop("kernel_size")).astype(int)
    kernel = sample_normal(*window, 6 // layer.feature_group_count, 6, seed=2)
    assert_matches_reference(
        lambda x, kernel: apply_linear(x, kernel, **options),
        lambda x, kernel: layer.apply({"params": {"kernel": kernel}}, x),
        x,
        kernel,
    )


@pytest.mark.parametrize(
    ("seed", "spatial_ndim", "padding"),
    [
        (0, 2, "same"),
        (1, 2, "SAME_LOWER"),
        (2, 3, "VALID"),
        (3, 2, "CIRCULAR"),
        (4, 2, "REFLECT"),
        (5, 1, "CAUSAL"),
        (6, 1, "integer"),
        (7, 2, "integers"),
        (8, 2, "pairs"),
    ],
)
def test_apply_linear_with_random_geometry_matches_flax(seed, spatial_ndim, padding):
    x = sample_normal(2, *(7, 8, 7)[:spatial_ndim], 6)
    assert_matches_flax(x, **sample_conv_options(seed, spatial_ndim, padding))


def test_apply_linear_with_even_circular_window_matches_flax():
    assert_matches_flax(sample_normal(5, 4, 6), kernel_size=(2, 4), padding="CIRCULAR")


def test_apply_linear_with_groups_and_no_spatial_axis_matches_flax():
    assert_matches_flax(sample_normal(2, 3, 6), kernel_size=(), feature_group_count=2)


@pytest.mark.parametrize("use_shard_map", [False, True])
def test_hope_conv_on_explicit_mesh_or_in_shard_map_matches_unsharded_gradient(use_shard_map):
    layer = hopejax.HopeConv(16, 8, kernel_dilation=2)  # Only the model layer has the fast path.
    x = sample_normal(16, 8, 8, 8)
    batch_spec = jax.P("batch")
    shapes = jax.eval_shape(layer.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda leaf: sample_normal(*leaf.shape) / 8, shapes)
    grad_fn = jax.grad(lambda variables, x: (layer.apply(variables, x) ** 2).sum() / 1000)
    expected = jax.jit(grad_fn)(variables, x)
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("batch",))):
        if use_shard_map:
            grad_fn = jax.shard_map(grad_fn, in_specs=(jax.P(), batch_spec), out_specs=jax.P())
        actual = jax.jit(grad_fn)(variables, jax.device_put(x, batch_spec))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), actual, expected)

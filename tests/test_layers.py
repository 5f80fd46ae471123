"""Tests the arguments of the Linen layers. The tests in tests/ops check their convolutions."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import hopejax
from hopejax.core.masks import flatten_with_paths
from tests.helpers.arrays import sample_normal
from tests.helpers.convolutions import sample_conv_options


@pytest.mark.parametrize(
    ("layer", "expected_shapes"),
    [
        (hopejax.Projection(2, (3,)), {"projection_kernel": (3, 3, 2)}),
        (
            hopejax.HopeConv(4, 2, model_kernel_size=(1, 2)),
            {
                "projection/projection_kernel": (3, 3, 3, 2),
                "model/kernel": (1, 2, 2, 4),
                "model/bias": (4,),
            },
        ),
        (
            hopejax.HopeDense(4, 2, use_bias=False),
            {"projection/projection_kernel": (3, 2), "model/kernel": (2, 4)},
        ),
    ],
)
def test_layer_init_creates_documented_parameters(layer, expected_shapes):
    variables = jax.eval_shape(layer.init, jax.random.key(0), sample_normal(2, 5, 6, 3))
    params = flatten_with_paths(variables["params"])
    assert {path: leaf.shape for path, leaf in params.items()} == expected_shapes


def test_hope_dense_with_bias_matches_matrix_products():
    x = sample_normal(5, 6)
    projection = sample_normal(6, 2, seed=1)
    kernel = sample_normal(2, 4, seed=2)
    bias = sample_normal(4, seed=3)
    params = {
        "projection": {"projection_kernel": projection},
        "model": {"kernel": kernel, "bias": bias},
    }
    actual = jax.jit(hopejax.HopeDense(4, 2).apply)({"params": params}, x)
    np.testing.assert_allclose(actual, x @ projection @ kernel + bias, atol=1e-5)


def apply_hope_layer(layer, projection, kernel, bias, x):
    params = {
        "projection": {"projection_kernel": projection},
        "model": {"kernel": kernel, "bias": bias},
    }
    return jax.jit(layer.apply)({"params": params}, x)


def compute_output_shape(layer, x):
    y, _ = jax.eval_shape(layer.init_with_output, jax.random.key(0), x)
    return y.shape


@pytest.mark.parametrize(
    ("seed", "padding"), list(enumerate(["SAME", "VALID", "CIRCULAR", "REFLECT", "pairs"]))
)
def test_hope_conv_with_any_model_kernel_size_has_output_shape_of_flax(seed, padding):
    options = sample_conv_options(seed, 2, padding)
    x = sample_normal(2, 7, 8, 6)
    layer = hopejax.HopeConv(12, 6, model_kernel_size=(2, 5), **options)
    assert compute_output_shape(layer, x) == compute_output_shape(nn.Conv(12, **options), x)


@pytest.mark.parametrize("padding", ["VALID", "REFLECT", (2, (0, 3))])
@pytest.mark.parametrize("is_separable", [False, True])
def test_hope_conv_with_factors_of_grouped_kernel_matches_flax(padding, is_separable):
    is_named = isinstance(padding, str)
    options = {
        "kernel_size": (3, 2),
        "strides": (2, 3),
        "padding": padding,
        "input_dilation": (1, 1) if is_named else (3, 2),
        "kernel_dilation": (2, 3),
    }
    pair_options = options | {"model_kernel_size": (1, 1)}
    if is_separable:
        for name, value in options.items():
            neutral = 0 if name == "padding" else 1
            pair_options[name] = value if isinstance(value, str) else (value[0], neutral)
            pair_options[f"model_{name}"] = value if isinstance(value, str) else (neutral, value[1])
    # The axes are the window, the inputs, the group and the filters.
    projection = sample_normal(*pair_options["kernel_size"], 3, 2, 2, seed=1)
    model = sample_normal(*pair_options["model_kernel_size"], 2, 2, 4, seed=2)
    kernel = np.einsum("stcgm,stmgk->stcgk", projection, model)
    projection, model, kernel = (a.reshape(*a.shape[:3], -1) for a in (projection, model, kernel))
    bias = sample_normal(8, seed=3)
    x = sample_normal(2, 7, 8, 6)
    reference = nn.Conv(8, feature_group_count=2, **options)
    expected = jax.jit(reference.apply)({"params": {"kernel": kernel, "bias": bias}}, x)
    layer = hopejax.HopeConv(8, 4, feature_group_count=2, **pair_options)
    np.testing.assert_allclose(
        apply_hope_layer(layer, projection, model, bias, x), expected, atol=1e-4
    )


@pytest.mark.parametrize("padding", ["CAUSAL", "CIRCULAR", "REFLECT"])
def test_hope_conv_model_layer_inherits_padding_mode(padding):
    x = sample_normal(7, 2)
    params = {"kernel": sample_normal(3, 2, 4, seed=1), "bias": sample_normal(4, seed=2)}
    expected = jax.jit(nn.Conv(4, 3, padding=padding).apply)({"params": params}, x)
    layer = hopejax.HopeConv(4, 2, 1, padding=padding, model_kernel_size=3)
    actual = apply_hope_layer(layer, np.eye(2)[None], params["kernel"], params["bias"], x)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("layer_class", [hopejax.HopeConv, hopejax.HopeDense])
def test_hope_layer_uses_bias_init_and_precision_in_both_layers(layer_class):
    layer = layer_class(4, 2, precision="highest", bias_init=nn.initializers.constant(3))
    x = np.zeros((1, 4, 4, 3), np.float32)
    traced = jax.jit(layer.init_with_output).trace(jax.random.key(0), x)
    assert str(traced.jaxpr).count("(Precision.HIGHEST, Precision.HIGHEST)") == 2
    _, variables = layer.clone(kernel_init=nn.initializers.zeros).init_with_output(
        jax.random.key(0), x
    )
    np.testing.assert_array_equal(variables["params"]["model"]["bias"], [3] * 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel_size": (3, 0)}, "entry of kernel_size must be a positive integer, got 0"),
        ({"model_kernel_size": 1}, "model_kernel_size must have the same number of axes"),
        ({"strides": (2,)}, "^strides must be an integer or have one entry for each"),
        ({"model_kernel_dilation": 1.5}, "model_kernel_dilation must be a positive integer"),
        ({"padding": "FULL"}, "^padding must be one of SAME"),
        ({"model_padding": [1, (1, 2, 3)]}, "model_padding must be one of SAME"),
        ({"padding": "CAUSAL"}, "^padding='CAUSAL' requires 1 spatial axis, got 2"),
        ({"input_dilation": 2}, "^padding must be an integer or a sequence if input_dilation"),
        ({"feature_group_count": 0}, "feature_group_count must be a positive integer, got 0"),
        ({"feature_group_count": 4}, "projection_features must be a multiple of feature_group"),
        ({"feature_group_count": 2}, "input channels must be a multiple of feature_group_count"),
        ({"feature_group_count": 3}, "output features must be a multiple of feature_group_count"),
    ],
)
def test_hope_conv_with_invalid_argument_names_it(options, message):
    with pytest.raises(ValueError, match=message):
        compute_output_shape(hopejax.HopeConv(4, 6, **options), sample_normal(1, 4, 4, 3))


def test_projection_with_bias_raises_value_error():
    with pytest.raises(ValueError, match="use_bias must be False"):
        compute_output_shape(hopejax.Projection(4, use_bias=True), sample_normal(1, 4, 4, 3))

import flax.linen as nn
import jax
import numpy as np
import pytest

import hopejax
from hopejax.core.factorization import PrincipalComponents
from tests.helpers.arrays import sample_normal


def apply_layer(kernel, bias, x, stride=1):
    layer = (
        nn.Conv(len(bias), kernel.shape[:-2], stride) if kernel.ndim > 2 else nn.Dense(len(bias))
    )
    return layer.apply({"params": {"kernel": kernel, "bias": bias}}, x)


def apply_split_layer(split, x, stride=1):
    features = len(split.bias)
    window = split.projection.shape[:-2]
    model_window = split.model.shape[:-2]
    if not window:
        return hopejax.HopeDense(features, split.rank).apply({"params": split.params}, x)
    is_separable = max(model_window) > 1
    strides = (stride, 1) if is_separable else stride
    model_strides = (1, stride) if is_separable else 1
    layer = hopejax.HopeConv(
        features,
        split.rank,
        window,
        strides,
        model_kernel_size=model_window,
        model_strides=model_strides,
    )
    return jax.jit(layer.apply)({"params": split.params}, x)


@pytest.mark.parametrize(
    ("shape", "stride", "separable", "rank"),
    [
        ((5, 9), 1, False, 5),
        ((9, 5), 1, False, 5),
        ((4, 3, 7), 2, False, 7),
        ((3, 3, 2, 24), 2, False, 18),
        ((3, 3, 4, 6), 1, True, 12),
        ((5, 2, 6, 4), 2, True, 8),
        ((2, 3, 2, 2, 5), 1, False, 5),
    ],
)
def test_split_kernel_at_full_rank_is_exact_for_any_inputs(shape, stride, separable, rank):
    kernel = sample_normal(*shape)
    bias = sample_normal(shape[-1], seed=1)
    x = sample_normal(2, *[7] * (len(shape) - 2), shape[-2], seed=2)
    one_pixel = x[(slice(1),) * (x.ndim - 1)] + 5
    for inputs in (None, one_pixel, 0 * x, x + 3):
        split = hopejax.split_kernel(kernel, bias, inputs=inputs, separable=separable)
        filters = split.projection.reshape(-1, rank)
        assert split.rank == rank and split.variance_kept == 1
        np.testing.assert_allclose(filters.T @ filters, np.eye(rank), atol=1e-6)
    for inputs in (one_pixel, None):
        split = hopejax.split_kernel(kernel, bias, inputs=inputs, separable=separable)
        expected = apply_layer(kernel, bias, x, stride)
        np.testing.assert_allclose(apply_split_layer(split, x, stride), expected, atol=3e-5)


def test_split_kernel_without_inputs_matches_truncated_svd():
    kernel = sample_normal(3, 3, 4, 10)
    left, values, right = np.linalg.svd(kernel.reshape(36, 10), full_matrices=False)
    fractions = np.cumsum(values**2) / np.sum(values**2)
    split = hopejax.split_kernel(kernel, rank=4)
    product = split.projection.reshape(36, 4) @ split.model[0, 0]
    np.testing.assert_allclose(product, left[:, :4] * values[:4] @ right[:4], atol=1e-5)
    assert split.variance_kept == pytest.approx(fractions[3]) and not split.bias.any()
    for variance, rank in [(0.01, 1), (fractions[3] - 1e-4, 4), (fractions[3] + 1e-4, 5), (1, 10)]:
        assert hopejax.split_kernel(kernel, variance=variance).rank == rank


def test_split_kernel_with_inputs_matches_output_pca():
    kernel = sample_normal(12, 8)
    bias = sample_normal(8, seed=1)
    x = sample_normal(4000, 12, seed=2) * np.geomspace(3, 0.1, 12, dtype=np.float32) + 2
    y = x @ kernel + bias
    axes = np.linalg.svd(y - y.mean(0), full_matrices=False)[2][:3]
    expected = (y - y.mean(0)) @ axes.T @ axes + y.mean(0)
    split = hopejax.split_kernel(kernel, bias, rank=3, inputs=x)
    np.testing.assert_allclose(apply_split_layer(split, x), expected, atol=0.02)
    assert split.variance_kept == pytest.approx(expected.var(0).sum() / y.var(0).sum(), abs=1e-3)


@pytest.mark.parametrize("separable", [False, True])
def test_split_kernel_with_inputs_retains_active_channels(separable):
    kernel = sample_normal(3, 3, 8, 16)
    bias = sample_normal(16, seed=1)
    train_inputs = sample_normal(40, 9, 9, 1, seed=2) * sample_normal(8)
    test_inputs = sample_normal(40, 9, 9, 1, seed=3) * sample_normal(8)
    rank = 3 if separable else 9
    expected = apply_layer(kernel, bias, test_inputs)
    calibrated = hopejax.split_kernel(
        kernel, bias, rank=rank, inputs=train_inputs, separable=separable
    )
    uncalibrated = hopejax.split_kernel(kernel, bias, rank=rank, separable=separable)
    assert np.abs(apply_split_layer(calibrated, test_inputs) - expected).max() < 0.1
    assert np.abs(apply_split_layer(uncalibrated, test_inputs) - expected).max() > 5


def test_principal_components_with_gradients_prefer_sensitivity_to_variance():
    kernel = np.diag(np.float32([1.5, 1]))
    gradients = sample_normal(500, 2) * [0, 1]
    for sample_gradients, diagonal in [(None, [1.5, 0]), (gradients, [0, 1])]:
        split = PrincipalComponents(kernel, gradients=sample_gradients).factorize(1, np.zeros(2))
        np.testing.assert_allclose(split.projection @ split.model, np.diag(diagonal), atol=1e-6)


def test_principal_components_with_prior_keep_strong_weights_that_no_sample_activates():
    kernel = np.diag(np.float32([1, 3]))
    patches = sample_normal(500, 2) * [1, 0]
    for weight, diagonal in [(0, [1, 0]), (0.6, [0, 3])]:
        components = PrincipalComponents(kernel, patches=patches, min_prior_weight=weight)
        split = components.factorize(1, np.zeros(2))
        np.testing.assert_allclose(split.projection @ split.model, np.diag(diagonal), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 7}, r"rank must be in \[1, 6\] .* got 7"),
        ({"rank": 0}, r"rank must be in \[1, 6\] .* got 0"),
        ({"rank": 2, "variance": 0.5}, "not both"),
        ({"variance": 95}, r"in \(0, 1\], got 95"),
        ({"bias": np.zeros(3)}, "last axis, as in Flax"),
        ({"inputs": np.zeros((2, 4, 8, 8))}, "an axis of 4 channels"),
        ({"inputs": np.full((2, 8, 8, 4), np.nan)}, "inputs must contain finite .* got 512 NaN"),
        ({"kernel": np.ones((4, 6)), "separable": True}, "with separable=True"),
        ({"kernel": np.ones(4)}, r"got shape \(4,\)"),
    ],
)
def test_split_kernel_with_invalid_arguments_raises(options, message):
    with pytest.raises(ValueError, match=message):
        hopejax.split_kernel(**{"kernel": sample_normal(3, 3, 4, 6)} | options)

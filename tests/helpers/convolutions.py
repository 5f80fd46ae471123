"""Reference convolutions, and comparisons of values and gradients with them."""

import jax
import numpy as np
from jax import lax

from tests.helpers.arrays import sample_normal


def compute_reference_conv(x, kernel, strides=(1, 1), padding="SAME"):
    layouts = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layouts)


def compute_reference_conv_pair(x, projection, model):
    return compute_reference_conv(compute_reference_conv(x, projection), model)


def compute_values_and_gradients(function, *arguments):
    """Returns the output of `function`, and each argument's gradient for a random cotangent."""

    def compute_vjp(*arguments):
        y, vjp_fn = jax.vjp(function, *arguments)
        return y, *vjp_fn(sample_normal(*y.shape, seed=1).astype(y.dtype))

    return jax.jit(compute_vjp)(*arguments)


def assert_matches_reference(function, reference_fn, *arguments):
    """Compares `function` with `reference_fn` in float64, relative to the largest entries."""
    # cuDNN's long reductions have larger rounding errors.
    tolerance = 1e-5 if jax.default_backend() == "cpu" else 4e-5
    actual_arrays = compute_values_and_gradients(function, *arguments)
    with jax.enable_x64():
        arguments = [argument.astype(np.float64) for argument in arguments]
        expected_arrays = compute_values_and_gradients(reference_fn, *arguments)
    for actual, expected in zip(actual_arrays, map(np.asarray, expected_arrays), strict=True):
        assert actual.shape == expected.shape
        max_error = np.abs(np.asarray(actual, np.float64) - expected).max()
        assert max_error <= tolerance * np.abs(expected).max()


def sample_conv_options(seed, spatial_ndim, padding):
    """Returns random arguments of Flax's `Conv`, for axes of size 7 or more and 6 channels.

    `padding` is a mode's name, or one of the forms "integer", "integers" and "pairs".
    """
    rng = np.random.default_rng(seed)

    def sample_sizes(maximum):
        sizes = tuple(rng.integers(1, maximum + 1, spatial_ndim).tolist())
        return sizes[0] if spatial_ndim == 1 else sizes

    widths = rng.integers(0, 3, (spatial_ndim, 2)).tolist()
    explicit_paddings = {
        "integer": 1,
        "integers": tuple(low for low, _ in widths),
        "pairs": tuple((low, high - 1) for low, high in widths),
    }
    return {
        "kernel_size": sample_sizes(3),
        "strides": sample_sizes(3),
        "padding": explicit_paddings.get(padding, padding),
        "input_dilation": sample_sizes(2) if padding in explicit_paddings else None,
        "kernel_dilation": sample_sizes(2),
        "feature_group_count": int(rng.integers(1, 4)),
    }

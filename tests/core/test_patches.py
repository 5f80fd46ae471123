import flax.linen as nn
import jax
import numpy as np
import pytest
from jax import lax

from hopejax.core.patches import sample_patches
from tests.helpers.arrays import sample_normal


def test_sample_patches_matches_convolution_windows():
    x = sample_normal(2, 4, 5, 3)
    kernel = sample_normal(2, 3, 3, 6, seed=1)
    products = sample_patches(x, (2, 3), 99) @ kernel.reshape(-1, 6)
    layout = ("NHWC", "HWIO", "NHWC")
    expected = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)
    np.testing.assert_allclose(products, expected.reshape(-1, 6), atol=1e-5)
    assert sample_patches(x, (2, 3), 7).shape == (7, 18)


@pytest.mark.parametrize(
    ("window", "padding"),
    [((2, 4), "CIRCULAR"), ((9, 3), "REFLECT"), ((3,), "CAUSAL"), ((2, 3), (1, (2, -1)))],
)
def test_sample_patches_with_flax_padding_matches_flax(window, padding):
    x = sample_normal(2, 4, 5, 3)
    kernel = sample_normal(*window, 3, 6, seed=1)
    patches = sample_patches(x, window, 99, strides=2, padding=padding)
    layer = nn.Conv(6, window, 2, padding, use_bias=False)
    expected = jax.jit(layer.apply)({"params": {"kernel": kernel}}, x)
    np.testing.assert_allclose(patches @ kernel.reshape(-1, 6), expected.reshape(-1, 6), atol=1e-5)

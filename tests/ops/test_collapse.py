import jax
import numpy as np
import pytest

from hopejax import ops
from hopejax.ops import collapse
from tests.helpers.arrays import sample_normal
from tests.helpers.convolutions import (
    assert_matches_reference,
    compute_reference_conv,
    compute_reference_conv_pair,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("platform", "height", "width"), [("cpu", 6, 9), ("cpu", 1, 2), ("gpu", 5, 3)]
)
def test_collapsed_conv_with_3x3_kernels_is_exact_at_borders(platform, height, width):
    arguments = (
        sample_normal(2, height, width, 3),
        sample_normal(3, 3, 3, 20),
        sample_normal(3, 3, 20, 6),
    )
    with ops.use_target_platform(platform):
        assert_matches_reference(ops.collapsed_conv, compute_reference_conv_pair, *arguments)


@pytest.mark.parametrize(
    ("image_size", "projection_window", "model_window"),
    [
        ((6, 7), (3, 3), (1, 1)),
        ((6, 7), (5, 1), (3, 3)),
        ((6, 7), (1, 3), (3, 5)),
        ((2, 5), (7, 1), (7, 1)),  # the kernels are larger than the image
        ((5, 6), (2, 1), (4, 2)),
    ],
)
def test_collapsed_conv_with_any_kernel_sizes_is_exact(image_size, projection_window, model_window):
    x = sample_normal(2, *image_size, 3)
    projection = sample_normal(*projection_window, 3, 4)
    model = sample_normal(*model_window, 4, 5)
    actual = jax.jit(ops.collapsed_conv)(x, projection, model)
    np.testing.assert_allclose(actual, compute_reference_conv_pair(x, projection, model), atol=1e-4)


def test_collapse_kernels_with_dense_or_1d_pair_matches_both_layers():
    projection = sample_normal(6, 4)
    model = sample_normal(4, 5)
    actual = ops.collapse_kernels(projection, model)
    np.testing.assert_allclose(actual, projection @ model, rtol=1e-5, atol=1e-6)
    projection = sample_normal(3, 1, 1)
    model = sample_normal(2, 1, 1)
    expected = np.convolve(projection.ravel(), np.insert(model.ravel(), 1, 0))
    actual = ops.collapse_kernels(projection, model, stride=2)
    np.testing.assert_allclose(actual.ravel(), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("model_shape", "stride", "message"),
    [((4, 5), 1, "got shapes"), ((3, 3, 2, 5), 1, "got shapes"), ((3, 3, 4, 5), 0, "stride must")],
)
def test_collapse_kernels_with_invalid_arguments_raises(model_shape, stride, message):
    with pytest.raises(ValueError, match=message):
        ops.collapse_kernels(sample_normal(3, 3, 2, 4), sample_normal(*model_shape), stride)


def test_collapse_kernels_with_stride_2_gives_6x6_kernel():
    x = sample_normal(2, 8, 10, 3)
    projection = sample_normal(2, 2, 3, 5)
    model = sample_normal(3, 3, 5, 4)
    kernel = ops.collapse_kernels(projection, model, stride=2)
    expected = compute_reference_conv(compute_reference_conv(x, projection, (2, 2), "VALID"), model)
    np.testing.assert_allclose(
        compute_reference_conv(x, kernel, (2, 2), ((2, 2), (2, 2))), expected, atol=1e-4
    )


def test_is_collapsing_cheaper_holds_only_for_input_layers():
    assert collapse.is_collapsing_cheaper(np.zeros((3, 3, 3, 20)), np.zeros((3, 3, 20, 64)))
    assert not collapse.is_collapsing_cheaper(np.zeros((3, 3, 64, 48)), np.zeros((3, 3, 48, 64)))

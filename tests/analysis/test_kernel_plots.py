import io

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hopejax.analysis.kernel_plots import plot_correlations, plot_filters
from tests.helpers.arrays import sample_normal
from tests.helpers.reference import compute_correlations


def render_images(figure):
    """Renders `figure`, which fails on invalid text, and returns the images of all its axes."""
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return [image for axes in figure.axes for image in axes.images]


def test_plot_correlations_with_several_kernels_uses_one_color_scale():
    kernels = {r"costs $\nonsense$": sample_normal(6, 4), "b": sample_normal(3, 3, 2, 4, seed=1)}
    images = render_images(plot_correlations(kernels))
    expected = [compute_correlations(kernel) - np.eye(4) for kernel in kernels.values()]
    for image, cosines, title in zip(images, expected, kernels, strict=True):
        assert_allclose(image.get_array().filled(0), cosines, atol=1e-6)
        assert_allclose(image.get_clim(), (0, np.max(expected)), atol=1e-6)
        assert image.axes.get_title().startswith(title)


def test_plot_correlations_with_degenerate_kernels_uses_unit_color_scale():
    kernels = {"one": np.ones((6, 1)), "nan": np.full((6, 4), np.nan), "orthogonal": np.eye(6, 4)}
    images = render_images(plot_correlations(kernels))
    assert [image.get_clim() for image in images] == [(0, 1)] * 3


def test_plot_correlations_without_kernels_raises():
    with pytest.raises(ValueError, match="no kernel"):
        plot_correlations({})


@pytest.mark.parametrize("channels", [1, 3])
def test_plot_filters_preserves_orientation_and_maps_zero_to_gray(channels):
    kernel = np.zeros((2, 3, channels, 2))
    kernel[0, 2, -1, 0] = 4
    kernel[1, 0, -1, 0] = -2
    first_filter, zero_filter = (image.get_array() for image in render_images(plot_filters(kernel)))
    assert_allclose(first_filter[..., -1], [[0.5, 0.5, 1], [0.25, 0.5, 0.5]])
    assert_allclose(first_filter[0, 2, 0], 1 if channels == 1 else 0.5)
    assert_allclose(zero_filter, 0.5)


def test_plot_filters_with_two_input_channels_raises():
    with pytest.raises(ValueError, match=r"got \(3, 3, 2, 4\)"):
        plot_filters(np.ones((3, 3, 2, 4)))

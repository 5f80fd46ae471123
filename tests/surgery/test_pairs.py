"""Tests the merging of two convolutions against a direct evaluation of both."""

import numpy as np

from hopejax.core.geometry import PAD_MODES, compute_pad_widths, create_geometry
from hopejax.surgery.pairs import Convolution, merge_convolutions

PADDINGS = ["SAME", "SAME_LOWER", "VALID", "CIRCULAR", "REFLECT", "CAUSAL"]


def convolve(x, taps, geometry):
    """Convolves the vector `x` with the vector `taps`."""
    x = dilate(x, geometry.input_dilation[0])
    widths = compute_pad_widths(x.shape, taps.shape, geometry)
    x = np.pad(x, widths, PAD_MODES.get(geometry.padding, "constant"))
    outputs = np.correlate(x, dilate(taps, geometry.kernel_dilation[0]))
    return outputs[:: geometry.strides[0]]


def dilate(x, dilation):
    dilated = np.zeros((len(x) - 1) * dilation + 1)
    dilated[::dilation] = x
    return dilated


def sample_convolution(rng):
    stride, input_dilation, kernel_dilation = rng.choice([1, 1, 2, 3], 3)
    padding = [tuple(rng.integers(4, size=2))]
    if rng.random() < 0.7:
        padding = str(rng.choice(PADDINGS))
        input_dilation = 1
    geometry = create_geometry(1, stride, padding, input_dilation, kernel_dilation)
    return Convolution((int(rng.integers(1, 5)),), geometry)


def test_merge_convolutions_accepted_pair_is_exact_for_every_length():
    rng = np.random.default_rng(0)
    merged_count = 0
    for _ in range(1500):
        projection = sample_convolution(rng)
        model = sample_convolution(rng)
        try:
            merged = merge_convolutions("pair", projection, model)
        except ValueError:
            continue
        merged_count += 1
        first = rng.normal(size=projection.window)
        second = rng.normal(size=model.window)
        model_step = projection.geometry.strides[0] * model.geometry.kernel_dilation[0]
        taps = np.convolve(
            dilate(first, projection.geometry.kernel_dilation[0]), dilate(second, model_step)
        )[:: merged.geometry.kernel_dilation[0]]
        assert taps.shape == merged.window
        for length in (48, 49, 50, 53):
            x = rng.normal(size=length)
            expected = convolve(convolve(x, first, projection.geometry), second, model.geometry)
            np.testing.assert_allclose(convolve(x, taps, merged.geometry), expected, atol=1e-9)
    assert merged_count > 300

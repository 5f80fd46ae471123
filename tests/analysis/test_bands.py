import numpy as np
from matplotlib.figure import Figure

from hopejax.analysis.bands import Band, merge_bands
from hopejax.analysis.run_plots import draw_curves, draw_layer_profile


def create_line(x, y):
    return Band(np.array(x, float), *[np.array(y, float)] * 3)


def test_merge_bands_with_different_steps_interpolates_and_does_not_extrapolate():
    bands = [create_line([0, 20], [0, 4]), create_line([], []), create_line([0, 10, 30], [2, 6, 1])]
    np.testing.assert_allclose(merge_bands(bands), [[0, 10, 30], [1, 4, 1], [0, 2, 1], [2, 6, 1]])


def test_draw_curves_with_seeds_and_kernels_draws_one_mean_and_one_band():
    seeds = [
        [{"epoch": 1, "a": 1, "b": 3}, {"epoch": 2, "a": 2, "b": 4}],
        [{"epoch": 1, "a": 5, "b": 7}, {"epoch": 2, "a": 0, "b": 2}],
    ]
    curve_axes, profile_axes = Figure().subplots(2)
    draw_curves(curve_axes, [seeds], ["a", "b"])
    (line,) = curve_axes.lines
    (band,) = curve_axes.collections
    assert line.get_xydata().tolist() == [[1, 4], [2, 2]]
    assert set(map(tuple, band.get_paths()[0].vertices)) == {(1, 1), (1, 7), (2, 0), (2, 4)}

    draw_layer_profile(profile_axes, [seeds], ["a", "b"])
    assert profile_axes.lines[0].get_xydata().tolist() == [[1, 1], [2, 3]]

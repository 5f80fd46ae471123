import numpy as np
import pytest

from hopejax.analysis.run_plots import plot_augmentations, plot_curves

BASELINE_HISTORY = [{"epoch": 1, "test_error": 9}]


def test_plot_curves_with_metric_missing_from_one_history_keeps_colors():
    hope_history = [
        {"epoch": epoch, "test_error": 8 / epoch, "cosine/p": 0.01**epoch} for epoch in (1, 2)
    ]
    figure = plot_curves({"_a": BASELINE_HISTORY, "b": hope_history}, ["test_error", "cosine/p"])
    error_axes, cosine_axes = figure.axes
    assert [line.get_xydata().tolist() for line in error_axes.lines] == [[[1, 9]], [[1, 8], [2, 4]]]
    assert cosine_axes.lines[1].get_color() == error_axes.lines[1].get_color()
    assert error_axes.get_yscale() == "linear"
    assert cosine_axes.get_yscale() == "log"


def test_plot_curves_with_unknown_metric_raises():
    with pytest.raises(ValueError, match="'typo'"):
        plot_curves({"a": BASELINE_HISTORY}, ["typo"])


@pytest.mark.slow
def test_plot_augmentations_draws_originals_and_one_row_per_augmentation():
    images = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8)
    panels = [axes.images[0].get_array() for axes in plot_augmentations(images).axes]
    rows = np.reshape(panels, (5, -1))
    np.testing.assert_allclose(rows[0], images.ravel() / 255, atol=1e-6)
    assert np.abs(rows[1:] - rows[0]).max(axis=1).min() > 0.005

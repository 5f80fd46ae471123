"""Tests the plots of recorded dynamics and signal statistics."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import hopejax
from hopejax.analysis.kernel_plots import animate_correlations
from hopejax.analysis.training_dynamics import plot_signal, plot_training_dynamics
from tests.helpers.arrays import sample_normal


def test_dynamics_and_signal_plots_contain_the_input_values():
    record = {"step": 5, "min_length/$u": 1.0, "median_length/$u": 2.0, "max_length/$u": 3.0}
    figure = plot_training_dynamics({"$a": [record, record | {"step": 9}], "none": []})
    assert_array_equal(figure.axes[2].lines[0].get_xydata(), [[5, 2], [9, 2]])
    with pytest.raises(ValueError, match="have these kernels"):
        plot_training_dynamics({"a": [record]}, ["v"])
    stats = hopejax.signal_stats(sample_normal(5, 3), sample_normal(50, 5, seed=1))
    _, variance = plot_signal({"a": {"$u": stats}}).axes
    assert variance.patches[0].get_height() == stats.variance_kept


def test_plot_training_dynamics_with_stacked_kernel_draws_layers_on_request():
    records = {
        "a": [{"step": 0, "min_length/u": 1.0, "min_length/u[1]": 2, "median_length/u[1]": 3}]
    }
    assert len(plot_training_dynamics(records).axes) == 5
    assert_array_equal(plot_training_dynamics(records, ["u[1]"]).axes[2].lines[0].get_ydata(), [3])


def test_animate_correlations_has_one_frame_per_step(tmp_path):
    frames = {0: {"u": sample_normal(4, 3)}, 50: {"u": np.eye(4, 3)}}
    animate_correlations(frames).save(tmp_path / "cosines.gif", "pillow", dpi=30)
    with Image.open(tmp_path / "cosines.gif") as gif:
        first = np.asarray(gif.convert("L")).mean()
        gif.seek(1)
        assert gif.n_frames == 2 and np.asarray(gif.convert("L")).mean() < first - 10

import numpy as np
import pytest
import scipy.stats

from hopejax.errors import HopejaxError
from hopejax.sweeps.plots import plot_sweep
from tests.helpers.sweeps import RESULTS_DIRECTORY, write_results


def get_curves(axes):
    """Returns the points of each curve of `axes`."""
    return [container.lines[0].get_xydata().tolist() for container in axes.containers]


def get_labels(axes):
    return [text.get_text() for text in axes.figure.legends[0].get_texts()]


def test_plot_sweep_draws_one_curve_per_variant_with_t_intervals():
    for variant, offset in [("multi_lin_blocks", 10), ("multi_hope_blocks", 0)]:
        for rate, error in [(0.1, 20.0), (0.01, 30.0)]:
            errors = dict(enumerate(np.array([-2, 0, 2]) + error + offset))
            write_results(errors, variant=variant, learning_rate=rate)
    write_results({0: 5.0}, epochs=700)  # It differs from both curves in another field.

    (axes,) = plot_sweep("runs/sweep", "learning_rate").axes
    assert get_labels(axes) == ["multi_hope_blocks", "multi_lin_blocks"]
    assert get_curves(axes) == [[[0.01, 30], [0.1, 20]], [[0.01, 40], [0.1, 30]]]
    assert axes.get_xscale() == "log"
    assert "epochs=350" in axes.get_title()
    bar = axes.containers[0].lines[2][0].get_segments()[0]
    np.testing.assert_allclose(bar[:, 1], scipy.stats.t.interval(0.95, 2, 30, 2 / np.sqrt(3)))


def test_plot_sweep_against_beta_includes_zero_controls_and_divergence():
    write_results({0: 9.0}, variant="single_lin_block")
    write_results({0: 8.0}, beta=0.0)
    for decay in (1.0, 2.0):
        write_results({0: 5.0 + decay, 1: None}, beta=1.0, beta_decay=decay)

    (axes,) = plot_sweep(RESULTS_DIRECTORY, "beta").axes
    assert get_curves(axes) == [[[0, 8], [1, 6]], [[0, 8], [1, 7]]]
    assert get_labels(axes)[2] == "single_lin_block"
    assert [line.get_ydata()[0] for line in axes.lines if line.get_linestyle() == "--"] == [9]
    assert [list(line.get_xdata()) for line in axes.lines if line.get_marker() == "x"] == [[1], [1]]


def test_plot_sweep_separates_splits_and_applies_filters():
    for validation in (0.0, 0.1):
        for beta in (1.0, 2.0):
            write_results({0: beta, 1: 50.0}, beta=beta, validation=validation)
    labels = [axes.get_ylabel() for axes in plot_sweep(RESULTS_DIRECTORY, "beta").axes]
    assert labels == ["Test error (%)", "Validation error (%)"]
    filters = {"validation": 0.1, "seed": 0}
    (axes,) = plot_sweep(RESULTS_DIRECTORY, "beta", metric="test_top5_error", filters=filters).axes
    assert get_curves(axes) == [[[1, 0.5], [2, 1]]]


def test_plot_sweep_with_many_curves_keeps_lowest_and_states_total():
    for epochs in range(1, 13):
        for beta in (1.0, 2.0):
            write_results({0: 50.0 - epochs}, beta=beta, epochs=epochs)
    (axes,) = plot_sweep(RESULTS_DIRECTORY, "beta").axes
    assert get_labels(axes) == [f"epochs={epochs}" for epochs in range(3, 13)]
    assert "10 of 12 curves" in axes.get_title()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"field": "width"}, "got 'width'. The configs differ in: beta"),
        ({"metric": "typo"}, "metric must be"),
        ({"filters": {"epochs": 1}}, "must match at least one result"),
        ({"filters": {"workers": 1}}, "must match at least one result"),
        ({"directory": "missing"}, "must contain a sweep's result files"),
    ],
)
def test_plot_sweep_with_invalid_argument_raises(arguments, message):
    for beta in (1.0, 2.0):
        write_results({0: 1.0}, beta=beta)
    with pytest.raises(HopejaxError, match=message):
        plot_sweep(**{"directory": RESULTS_DIRECTORY, "field": "beta"} | arguments)


def test_plot_sweep_with_two_datasets_of_one_name_raises():
    write_results({0: 1.0}, beta=1.0)
    write_results({0: 1.0}, beta=2.0, result_fields={"data_fingerprint": "other"})
    with pytest.raises(HopejaxError, match="two different datasets"):
        plot_sweep(RESULTS_DIRECTORY, "beta")

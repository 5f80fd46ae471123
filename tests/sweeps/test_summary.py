"""Aggregation of synthetic result files."""

import numpy as np
import pytest
from scipy import stats

from hopejax import recipes
from hopejax.sweeps.summary import compute_confidence_interval
from tests.helpers.sweeps import COMPARISON_FLAGS, read_summary_rows, run_sweep, write_results


@pytest.mark.parametrize("count", [2, 3, 4, 10, 1000])
def test_compute_confidence_interval_matches_scipy(count):
    values = np.random.default_rng(count).normal(8, 0.3, count)
    low, high = stats.ttest_1samp(values, 0).confidence_interval(0.95)
    expected = ((low + high) / 2, (high - low) / 2, count)
    assert tuple(compute_confidence_interval(values.tolist())) == pytest.approx(expected)


def test_summarize_results_missing_and_diverged_seeds_are_excluded_from_pairs():
    write_results({0: 7.0, 1: 7.6, 2: 7.1, 3: 7.3, 4: None})
    write_results({1: 8.5, 2: 8.1, 3: 8.0, 4: 9.0}, variant="single_lin_block")
    write_results({0: 8.25}, variant="baseline")
    (row,) = read_summary_rows(*COMPARISON_FLAGS, "--seeds=5", measure="HOPE - LIN")
    expected = stats.ttest_rel([7.6, 7.1, 7.3], [8.5, 8.1, 8.0]).confidence_interval()
    assert (float(row["low_95"]), float(row["high_95"])) == pytest.approx(expected, abs=1e-4)
    assert (row["seeds"], row["diverged"], row["paper"]) == ("3", "1", "-1.24")
    (row,) = read_summary_rows(*COMPARISON_FLAGS, "--seeds=5", measure="HOPE - baseline")
    assert (row["mean"], row["seeds"], row["low_95"]) == ("-1.25", "1", "")


def test_summarize_results_projection_layouts_pair_with_their_controls():
    flags = (
        "--config=cifar10_hope",
        "--grid=variant=baseline,single_lin_block,hope",
        "--grid=projections=2,3+2,2+3",
    )
    rows = read_summary_rows(*flags, measure="HOPE - LIN")
    layouts = [(row["variant"], row["projections"]) for row in rows]
    assert layouts == [("hope", "2"), ("hope", "2+3")]
    assert len(read_summary_rows(*flags, measure="HOPE - baseline")) == 2


def test_summarize_results_different_hardware_gets_separate_throughput_rows():
    write_results({0: 8.0}, variant="baseline")
    result_fields = {"hardware": "B", "images_per_second": 900.0}
    write_results({1: 8.0}, result_fields=result_fields, variant="baseline")
    rows = read_summary_rows("--table=3", measure="speed")
    assert [int(row["paper"]) for row in rows] == [220, 220, 206, 203, 200, 195, 149, 141]
    throughputs = [(row["hardware"], row["mean"]) for row in rows[:2]]
    assert throughputs == [("A, float32", "100.0"), ("B, float32", "900.0")]


def test_summarize_results_different_recipe_is_labelled_and_not_pooled():
    write_results({0: 7.0})
    write_results({0: 20.0, 1: 22.0}, epochs=8, validation=0.1)
    flags = ("--config=cifar10_hope", "--config.epochs=8", "--config.validation=0.1")
    (row,) = read_summary_rows(*flags)
    assert (row["mean"], row["seeds"], row["metric"]) == ("21.0", "2", "validation top-1 error")
    assert "not a reproduction" in row["recipe"]
    assert "epochs=8 (paper: 350)" in row["recipe"]
    markdown = run_sweep(*flags, "--print-only")
    assert "not reproductions" in markdown
    assert "| the paper's |" not in markdown
    assert read_summary_rows("--config=cifar10_hope")[0]["mean"] == "7.0"


def test_summarize_results_imagenet_subset_is_no_reproduction():
    write_results({0: 90.0}, recipes.imagenet, {"train_images": 95}, variant="baseline")
    row = read_summary_rows("--table=5")[0]
    assert (row["metric"], row["mean"]) == ("test top-5 error", "45.0")
    assert "not a reproduction: 95 training" in row["recipe"]

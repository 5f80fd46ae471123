"""Runs `hopejax sweep` in the current directory, and creates trials and synthetic result files."""

import contextlib
import csv
import io
from pathlib import Path

from hopejax import recipes
from hopejax.commands import dispatch
from hopejax.config import load_config
from hopejax.sweeps.grid import SweepConfig, Trial
from hopejax.sweeps.results import ResultStore, TrialResult

RESULTS_DIRECTORY = Path("runs/sweep/results")
# A HOPE variant with its two controls.
COMPARISON_FLAGS = (
    "--config=cifar10_hope",
    "--grid=variant=baseline,single_lin_block,single_hope_block",
)
TINY_SWEEP_FLAGS = (
    "--config=mlp_hope",
    "--config.width=0.02",
    "--config.input_projection=8",
    "--config.variant=hope_input",
    "--config.epochs=1",
    "--config.batch_size=200",
)


def run_sweep(*flags, expected_status=0):
    """Returns the standard output of the sweep, or its standard error if it is expected to fail."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        status = dispatch.run_command(["sweep", *flags])
    assert status == expected_status, stderr.getvalue()
    return stderr.getvalue() if status else stdout.getvalue()


def read_summary_rows(*flags, measure="error"):
    """Returns the CSV rows of `measure` that the sweep prints, without training."""
    output = run_sweep(*flags, "--print-only", "--format=csv")
    return [row for row in csv.DictReader(io.StringIO(output)) if row["measure"] == measure]


def write_results(errors_by_seed, recipe_fn=recipes.cifar, result_fields=None, **overrides):
    """Writes a result file for each seed to `RESULTS_DIRECTORY`. An error of None is divergence."""
    RESULTS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    store = ResultStore(RESULTS_DIRECTORY)
    settings = SweepConfig.from_config(recipe_fn(**overrides)).settings
    for seed, error in errors_by_seed.items():
        metrics = None if error is None else {"test_error": error, "test_top5_error": error / 2}
        result = TrialResult(
            config=settings,
            seed=seed,
            diverged=error is None,
            last_epoch=metrics,
            images_per_second=100.0,
            hardware="A",
            dtype="float32",
            train_images=50000,
            test_images=10000,
            data_fingerprint="f",
            versions={},
        )
        store.add_result(result._replace(**result_fields or {}))


def create_trials(config_name, seed_count):
    sweep_config = SweepConfig.from_config(load_config(config_name))
    return [Trial(sweep_config, seed) for seed in range(seed_count)]

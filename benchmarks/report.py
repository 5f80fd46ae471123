"""Times `hopejax report` on a synthetic sweep of 1,000 result files and 100 run directories.

python benchmarks/report.py RUN OUTPUT_DIRECTORY

Every run directory has the checkpoints of RUN, which must be a HOPE run of a built-in network, and
its last records repeated with noise: 350 epochs and 1,000 dynamics records.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from hopejax.config import validate_config
from hopejax.runs.directory import RunDirectory
from hopejax.sweeps.grid import SweepConfig, format_trial_name
from hopejax.sweeps.results import ResultStore, TrialResult
from hopejax.variants import get_lin_variant

LEARNING_RATES = (0.01, 0.02, 0.04, 0.08, 0.16)
BETAS = (0.015, 0.15, 1.5)
SEED_COUNT = 50
SEEDS_WITH_DIRECTORY = 5


def add_noise(record: dict[str, Any]) -> dict[str, Any]:
    """Returns `record` with each float reduced by up to 10%."""
    return {
        key: value * random.uniform(0.9, 1) if isinstance(value, float) else value
        for key, value in record.items()
    }


def format_log(record: dict[str, Any], x_key: str, count: int) -> str:
    """Returns `count` JSON lines with noisy copies of `record`, numbered by `x_key`."""
    return "".join(json.dumps(add_noise(record) | {x_key: x + 1}) + "\n" for x in range(count))


def write_sweep(run: RunDirectory, directory: Path) -> None:
    """Writes the result files and run directories of 20 configs, based on `run`, to `directory`."""
    metadata = json.loads((run.path / "config.json").read_text())
    last_epoch = run.read_history()[-1]
    logs = {
        "metrics.jsonl": format_log(last_epoch, "epoch", 350),
        "dynamics.jsonl": format_log(run.dynamics.read_records()[-1], "step", 1000),
    }
    (directory / "results").mkdir(parents=True)
    store = ResultStore(directory / "results")
    constraints: list[dict[str, Any]] = [{"beta": beta} for beta in BETAS]
    constraints.append({"variant": get_lin_variant(metadata["config"]["variant"])})
    for constraint, learning_rate in itertools.product(constraints, LEARNING_RATES):
        fields = metadata["config"] | constraint | {"learning_rate": learning_rate}
        settings = SweepConfig.from_config(validate_config(fields)).settings
        for seed in range(SEED_COUNT):
            metrics = add_noise(last_epoch)
            store.add_result(TrialResult(settings, seed, False, metrics, 1, "", "", 1, 1, "", {}))
            if seed >= SEEDS_WITH_DIRECTORY:
                continue
            path = directory / format_trial_name(settings, seed)
            shutil.copytree(run.path / "checkpoints", path / "checkpoints", copy_function=os.link)
            shutil.copy(run.path / "error_analysis.npz", path)
            files = logs | {
                "config.json": json.dumps(metadata | {"config": fields | {"seed": seed}})
            }
            for name, text in files.items():
                (path / name).write_text(text)


def main() -> None:
    """Writes the sweep unless it exists, and prints the time of the whole command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=RunDirectory)
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    if not arguments.output_directory.exists():
        write_sweep(arguments.run, arguments.output_directory)
    main_file = Path(__file__).parents[1] / "main.py"
    start_time = time.perf_counter()
    subprocess.run([sys.executable, main_file, "report", arguments.output_directory], check=True)
    print(f"{time.perf_counter() - start_time:.1f} s")


if __name__ == "__main__":
    main()

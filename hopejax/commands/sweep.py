"""Train a table of the paper, or a config grid, over seeds, and print the results.

Each combination of a config and a seed is one trial.

hopejax sweep --table=4
hopejax sweep --config=cifar10_hope_fast --grid variant=baseline,single_hope_block --seeds=5
"""

import argparse
import datetime
import logging

import jax

from hopejax.commands.host_arguments import add_host_arguments, initialize_hosts
from hopejax.config import load_config, validate_config
from hopejax.config.fields import ConfigValues
from hopejax.errors import HopejaxError
from hopejax.runs.paths import validate_output_path
from hopejax.sweeps import paper
from hopejax.sweeps.formatting import FORMATTERS
from hopejax.sweeps.grid import (
    SweepConfig,
    Trial,
    create_seed_range,
    expand_grid,
    parse_grid,
    select_machine_trials,
)
from hopejax.sweeps.results import DEFAULT_DIRECTORY_NAME, ResultStore
from hopejax.sweeps.runner import SweepRunner
from hopejax.sweeps.summary import summarize_results

ACCEPTS_CONFIG_OVERRIDES = True

logger = logging.getLogger("hopejax")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `hopejax sweep` to `parser`."""
    parser.add_argument(
        "--table",
        choices=paper.TABLE_NAMES,
        help="Table to reproduce, from the paper or from Zhang et al. (MNIST).",
    )
    parser.add_argument(
        "--config",
        help="Base config: a file or a built-in name (default with --table: the paper's).",
    )
    parser.add_argument(
        "--grid",
        action="append",
        default=[],
        metavar="FIELD=A,B",
        help="A field and its comma-separated values. Can be repeated.",
    )
    parser.add_argument(
        "--seeds",
        type=int,
        default=3,
        metavar="N",
        help="Number of seeds per config, counting up from config.seed (default: %(default)s).",
    )
    parser.add_argument(
        "--workdir",
        default="runs/sweep",
        metavar="DIR",
        help="Parent directory of the trials' run directories (default: %(default)s).",
    )
    parser.add_argument(
        "--results",
        metavar="DIR",
        help="Directory of the result files (default: results/ inside --workdir).",
    )
    parser.add_argument(
        "--machines",
        type=int,
        metavar="N",
        help="Number of independent machines to divide the trials among.",
    )
    parser.add_argument(
        "--machine-index", type=int, metavar="I", help="Zero-based index of this machine."
    )
    parser.add_argument(
        "--runs-per-device",
        dest="trials_per_device",
        type=int,
        metavar="N",
        help="Number of concurrent trials per device. 0 trains one trial at a time on all devices "
        "(default: depends on the size of the trials).",
    )
    add_host_arguments(parser)
    parser.add_argument(
        "--format",
        choices=FORMATTERS,
        default="markdown",
        help="Format of the results table (default: %(default)s).",
    )
    mode_group = parser.add_mutually_exclusive_group()
    mode_group.add_argument(
        "--estimate-only", action="store_true", help="Print the estimated duration and exit."
    )
    mode_group.add_argument(
        "--print-only", action="store_true", help="Print the existing results without training."
    )


def parse_sweep_arguments(arguments: argparse.Namespace) -> tuple[list[SweepConfig], range]:
    """Returns the sweep configs and the seeds that `arguments` specify."""
    table = arguments.table
    fixed_overrides = arguments.config_overrides
    if arguments.config:
        base_config = load_config(arguments.config)
    elif table:
        base_config = validate_config(paper.get_table_recipe(table))
    else:
        raise HopejaxError(
            "hopejax sweep requires --table or --config, got neither. Pass --table=N, or "
            "--config=NAME with --grid FIELD=A,B."
        )
    table_overrides: list[ConfigValues] = [{}]
    if table:
        table_overrides = paper.get_table_overrides(table, fixed_overrides.get("labelled_images"))
    grid = parse_grid(arguments.grid)
    sweep_configs = expand_grid(base_config, table_overrides, grid, fixed_overrides)
    first_seed = fixed_overrides.get("seed", base_config.seed)
    return sweep_configs, create_seed_range(first_seed, arguments.seeds)


def run_command(arguments: argparse.Namespace) -> None:
    """Trains the pending trials of the sweep that `arguments` specify, and prints its summary."""
    sweep_configs, seeds = parse_sweep_arguments(arguments)
    machine_count, machine_index = _parse_machine_arguments(arguments)
    trials = select_machine_trials(sweep_configs, seeds, machine_count, machine_index)
    workdir = validate_output_path(arguments.workdir)
    store = ResultStore(validate_output_path(arguments.results or workdir / DEFAULT_DIRECTORY_NAME))
    results = store.get_results(Trial(config, seed) for config in sweep_configs for seed in seeds)

    if not arguments.print_only:
        # Under srun, --machines makes each task an independent machine with separate trials.
        if arguments.machines is None or arguments.coordinator:
            initialize_hosts(arguments)
        trials_per_device = arguments.trials_per_device
        if trials_per_device is None and arguments.table == paper.SPEED_TABLE:
            trials_per_device = 0  # Sharing a device would lower the measured throughput.
        runner = SweepRunner(trials, store, workdir, trials_per_device)
        runner.validate_inputs(results)
        estimate = _format_duration_estimate(runner, len(trials))
        if arguments.estimate_only:
            if jax.process_index() == 0:
                print(estimate)
            return
        logger.info("%s", estimate)
        runner.train_pending_trials()
        if jax.process_index() != 0:
            return
        logger.info("Result files: %s", store.directory.resolve())
    elif not results:
        logger.warning(
            "%s has no result file for these configs and seeds (it has %d for other trials).",
            store.directory,
            len(store.by_name),
        )
    rows = summarize_results(sweep_configs, seeds, store, arguments.table)
    print(FORMATTERS[arguments.format](rows), end="")


def _parse_machine_arguments(arguments: argparse.Namespace) -> tuple[int, int]:
    """Returns --machines and --machine-index from `arguments`, or (1, 0) if neither is set."""
    if arguments.machines is None and arguments.machine_index is None:
        return 1, 0
    if arguments.machines is None or arguments.machine_index is None:
        raise HopejaxError(
            "--machines and --machine-index must be given together, got "
            f"--machines={arguments.machines} and --machine-index={arguments.machine_index}."
        )
    return arguments.machines, arguments.machine_index


def _format_duration_estimate(runner: SweepRunner, trial_count: int) -> str:
    """Formats the number of pending trials of `runner`, out of `trial_count`, and their ETA."""
    progress = f"{len(runner.pending_trials)} of {trial_count} trials to train"
    if not runner.pending_trials:
        return f"{progress}."
    duration = datetime.timedelta(seconds=round(runner.estimate_remaining_seconds()))
    worker_count = len(runner.pool.meshes)
    resources = f"on {runner.pool.hardware}"
    if worker_count > 1:
        resources = f"with {worker_count} workers, each {resources}"
    return f"{progress}: about {duration} (h:mm:ss) {resources}, plus compilation."

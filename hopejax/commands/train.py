"""Train a HOPE network. Without arguments, run a one-minute quickstart on bundled data.

`hopejax train DIRECTORY` transfers a pretrained network to a directory of labelled images.
"""

import argparse
import datetime
import logging
import tempfile
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from hopejax.commands.host_arguments import add_host_arguments, initialize_hosts
from hopejax.config import load_config
from hopejax.config.fields import get_active_fields, is_builtin_network
from hopejax.conversion.transfer import (
    DEFAULT_FROZEN_MODEL,
    DEFAULT_PRETRAINED_MODEL,
    plan_transfer,
)
from hopejax.data import Dataset
from hopejax.errors import HopejaxError
from hopejax.runs.directory import RunDirectory
from hopejax.runs.metrics import (
    COSINE_PREFIX,
    MAX_COSINE_PREFIX,
    get_eval_split_name,
    get_kernel_metrics,
    should_report_top5,
)
from hopejax.runs.paths import REPORT_FILE
from hopejax.support.disk import expand_local_path
from hopejax.support.text import escape_control_characters
from hopejax.training import dry_run, train_and_evaluate

ACCEPTS_CONFIG_OVERRIDES = True
_DEFAULT_CONFIG = "quickstart"

logger = logging.getLogger("hopejax")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `hopejax train` to `parser`."""
    parser.set_defaults(image_directory=None, pretrained=None, compute=None)
    # Without the word "train", a mistyped command name would be parsed as a directory.
    if parser.prog.endswith(" train"):
        parser.add_argument(
            "image_directory",
            nargs="?",
            metavar="DIRECTORY",
            help="Image directory, with a subdirectory per class.",
        )
        parser.add_argument(
            "--pretrained",
            metavar="SOURCE",
            help="Network to transfer to DIRECTORY: any SOURCE of hopejax convert (default: "
            f"{DEFAULT_FROZEN_MODEL}, or {DEFAULT_PRETRAINED_MODEL} to fine-tune all layers).",
        )
        parser.add_argument(
            "--compute",
            type=float,
            metavar="FRACTION",
            help="Factorize the pretrained network to this fraction of its multiply-adds, and "
            "fine-tune all layers (default: train only a classifier, on frozen features).",
        )
    parser.add_argument(
        "--config",
        help="Config file, or the name of a built-in config such as cifar10_hope_fast or "
        f"imagenet_vgg16_hope (default: {_DEFAULT_CONFIG}).",
    )
    parser.add_argument(
        "--workdir",
        metavar="DIR",
        help="Run directory. Training resumes if it contains a checkpoint "
        "(default: runs/CONFIG or runs/DATASET).",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="Train for a few seconds, print the estimated time, memory and disk usage, and exit.",
    )
    parser.add_argument(
        "--profile",
        nargs="?",
        const="runs/profile",
        metavar="DIR",
        help="Do a dry run and write a JAX profiler trace to DIR (default: %(const)s).",
    )
    add_host_arguments(parser)


def run_command(arguments: argparse.Namespace) -> None:
    """Trains `arguments.config`, or transfers a network to `arguments.image_directory`."""
    if arguments.image_directory is not None:
        _transfer_pretrained_network(arguments)
        return
    for flag, value in [("--pretrained", arguments.pretrained), ("--compute", arguments.compute)]:
        if value is not None:
            raise HopejaxError(
                f"{flag} requires an image directory, got {flag}={value} and no DIRECTORY "
                f"argument. Run hopejax train DIRECTORY {flag}={value}."
            )
    config = load_config(arguments.config or _DEFAULT_CONFIG, **arguments.config_overrides)
    _warn_about_inactive_overrides(arguments.config_overrides, config)
    initialize_hosts(arguments)
    if _is_dry_run(arguments):
        _print_resource_estimate(config, arguments.profile)
    else:
        workdir = arguments.workdir or _get_default_workdir(arguments.config, config)
        train_and_write_report(config, workdir)


def _transfer_pretrained_network(arguments: argparse.Namespace) -> None:
    """Transfers `arguments.pretrained` to `arguments.image_directory`.

    With --dry-run or --profile, it prints a resource estimate instead.
    """
    image_directory = arguments.image_directory
    if arguments.config:
        raise HopejaxError(
            f"--config cannot be combined with DIRECTORY, got --config={arguments.config}. To "
            "train that config on the directory, replace DIRECTORY with "
            f"--config.dataset={image_directory}."
        )
    initialize_hosts(arguments)
    # On a single host, `plan_transfer` validates the GPU setup before the backend is queried.
    if jax.distributed.is_initialized() and jax.process_count() > 1:
        raise HopejaxError(
            f"hopejax train DIRECTORY requires a single host, got {jax.process_count()} hosts. Run "
            "hopejax convert on one host, and then hopejax finetune on all hosts."
        )
    workdir = arguments.workdir or Path("runs", _get_dataset_name(image_directory))
    is_dry_run = _is_dry_run(arguments)
    with tempfile.TemporaryDirectory(prefix="hopejax-") as temporary_directory:
        config, dataset = plan_transfer(
            image_directory,
            temporary_directory if is_dry_run else workdir,
            arguments.pretrained,
            compute=arguments.compute,
            **arguments.config_overrides,
        )
        _warn_about_inactive_overrides(arguments.config_overrides, config)
        if is_dry_run:
            _print_resource_estimate(config, arguments.profile, dataset)
            return
    train_and_write_report(config, workdir, dataset)


def _is_dry_run(arguments: argparse.Namespace) -> bool:
    return arguments.dry_run or arguments.profile is not None


def _warn_about_inactive_overrides(overrides: dict[str, Any], config: ConfigDict) -> None:
    for name in overrides.keys() - get_active_fields(config):
        logger.warning("config.%s has no effect with the values of the other config fields.", name)


def _get_dataset_name(dataset: str) -> str:
    return expand_local_path(dataset).resolve().name


def _get_default_workdir(config_name: str | None, config: ConfigDict) -> Path:
    """Returns the default run directory, runs/NAME.

    Args:
        config_name: Value of --config, or None. If it is set, its stem is NAME.
        config: The loaded config. Without `config_name`, NAME is the name of its custom network,
            else the name of its dataset if that is not the default, else "quickstart".
    """
    if config_name:
        return Path("runs", Path(config_name).stem)
    if not is_builtin_network(config):
        return Path("runs", config.network.rpartition(":")[2])
    if config.dataset != load_config(_DEFAULT_CONFIG).dataset:
        return Path("runs", _get_dataset_name(config.dataset))
    return Path("runs", _DEFAULT_CONFIG)


def _print_resource_estimate(
    config: ConfigDict, trace_directory: str | None, dataset: Dataset | None = None
) -> None:
    """Times a few train steps, and prints the estimated time, memory and disk usage on host 0.

    Args:
        config: The training config.
        trace_directory: Output directory for a JAX profiler trace, or None to write no trace.
        dataset: An open dataset, or None to open `config.dataset`.
    """
    estimate = dry_run(config, dataset, trace_to=trace_directory)
    if jax.process_index() != 0:
        return
    peak_memory = _format_bytes(estimate.peak_bytes)
    if jax.local_devices()[0].memory_stats():
        peak_memory += " per device"
    duration = datetime.timedelta(seconds=round(estimate.run_seconds))
    disk_usage = _format_bytes(estimate.disk_bytes)
    checkpoint_size = _format_bytes(estimate.checkpoint_bytes)

    rows = {"Parameters": f"{estimate.parameters:,}"}
    if estimate.multiply_adds:
        rows["Multiply-adds"] = f"{estimate.multiply_adds:,} per image, forward"
    rows["Peak memory"] = peak_memory
    rows["Throughput"] = f"{estimate.images_per_second:,.1f} images/s"
    rows["Waiting for input"] = f"{estimate.input_wait_share:.1%} of the time"
    rows["Estimated time"] = f"{duration} (h:mm:ss) for {config.epochs} epochs, plus compilation"
    rows["Disk usage"] = f"up to {disk_usage}, at {checkpoint_size} per checkpoint"
    if trace_directory is not None:
        rows["Trace"] = escape_control_characters(Path(trace_directory).expanduser().resolve())
    for label, value in rows.items():
        print(f"{label + ':':19}{value}")


def _format_bytes(byte_count: int) -> str:
    if byte_count >= 999.5e6:  # Three significant digits would round this to 1000 MB.
        return f"{byte_count / 1e9:,.2f} GB"
    return f"{byte_count / 1e6:.3g} MB"


def _print_cosines(metrics: dict[str, Any]) -> None:
    """Prints each kernel's mean and maximum absolute cosine similarity between filters.

    `metrics` is a record of metrics.jsonl. Nothing is printed if it contains no such values.
    """
    means = get_kernel_metrics(metrics, COSINE_PREFIX)
    maxima = get_kernel_metrics(metrics, MAX_COSINE_PREFIX)  # The earliest run formats lack these.
    if not means:
        return
    rows = [("layer", "mean", "max")]
    for name, mean in means.items():
        maximum = f"{maxima[name]:.2g}" if name in maxima else "n/a"
        rows.append((escape_control_characters(name), f"{mean:.2g}", maximum))
    name_width = max(len(row[0]) for row in rows)
    print("Absolute cosine similarity between filters (0 is orthogonal):")
    for row in rows:
        print(f"  {row[0]:{name_width}}  {row[1]:>8}  {row[2]:>8}")


def train_and_write_report(
    config: ConfigDict, workdir: str | Path, dataset: Dataset | None = None
) -> None:
    """Trains `config` in `workdir`, prints the final metrics and writes the HTML report.

    Args:
        config: The training config.
        workdir: Run directory. Training resumes if it contains a checkpoint.
        dataset: An open dataset, or None to open `config.dataset`.
    """
    history = train_and_evaluate(config, workdir, dataset)
    if not history:  # Only host 0 gets the history.
        return
    run_directory = RunDirectory(workdir)
    metrics = history[-1]
    top5 = ""
    if should_report_top5(run_directory.read_metadata().class_names):
        top5 = f" (top-5 error: {metrics['test_top5_error']:.2f}%)"
    print(
        f"{get_eval_split_name(config).capitalize()} error after epoch {metrics['epoch']}: "
        f"{metrics['test_error']:.2f}%{top5} on {metrics['test_count']} images"
    )
    _print_cosines(metrics)
    print(f"Run directory: {escape_control_characters(run_directory.path)}", flush=True)

    report_path = run_directory.path / REPORT_FILE
    try:
        # Importing matplotlib at the top of the module would delay the first training step.
        from hopejax.analysis.report import write_report

        write_report([run_directory.path], report_path)
    except Exception as error:  # No failure of the report affects the saved run.
        logger.warning("The run is saved, but its report could not be written: %s", error)
    else:
        print(f"Report: {escape_control_characters(report_path)}")

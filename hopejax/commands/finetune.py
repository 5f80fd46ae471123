"""Fine-tune a run's network on another dataset, in a new run directory."""

import argparse
from pathlib import Path

from hopejax.analysis import plan_finetuning
from hopejax.commands.host_arguments import add_host_arguments, initialize_hosts
from hopejax.commands.model_arguments import MODEL_HELP, add_network_argument
from hopejax.commands.train import train_and_write_report
from hopejax.inference.finetuning import get_fields_to_resume
from hopejax.ops.cuda import validate_gpu_setup

ACCEPTS_CONFIG_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `hopejax finetune` to `parser`."""
    parser.add_argument(
        "run_directory",
        metavar="RUN",
        help=f"{MODEL_HELP} It is not modified.",
    )
    parser.add_argument("dataset", metavar="DATASET", help="Dataset name or path.")
    parser.add_argument(
        "--workdir",
        metavar="DIR",
        help="Output run directory. Training resumes if it contains a checkpoint "
        "(default: runs/RUN-DATASET).",
    )
    add_network_argument(parser)
    add_host_arguments(parser)


def run_command(arguments: argparse.Namespace) -> None:
    """Fine-tunes the network of `arguments.run_directory` on `arguments.dataset`."""
    initialize_hosts(arguments)
    validate_gpu_setup()  # Planning opens the dataset, which can be slow, and queries the devices.
    overrides = dict(arguments.config_overrides)
    if arguments.network:
        overrides["network"] = arguments.network
    source_name = Path(arguments.run_directory).resolve().name.removesuffix(".safetensors")
    dataset_name = Path(overrides.get("dataset", arguments.dataset)).resolve().name
    workdir = arguments.workdir or Path("runs", f"{source_name}-{dataset_name}")
    overrides = get_fields_to_resume(workdir) | overrides
    config, dataset = plan_finetuning(arguments.run_directory, arguments.dataset, **overrides)
    train_and_write_report(config, workdir, dataset)

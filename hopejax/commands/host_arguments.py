"""The arguments of the commands that support multi-host training."""

import argparse

from hopejax.training.hosts import connect_hosts


def add_host_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds --coordinator, --hosts and --host-index to `parser`."""
    parser.add_argument(
        "--coordinator", metavar="HOST:PORT", help="Address of host 0 in multi-host training."
    )
    parser.add_argument(
        "--hosts", type=int, metavar="N", help="Number of hosts in multi-host training."
    )
    parser.add_argument(
        "--host-index", type=int, metavar="I", help="Zero-based index of this host."
    )


def initialize_hosts(arguments: argparse.Namespace) -> None:
    """Initializes multi-host training if `arguments` or Slurm's environment configure it."""
    connect_hosts(arguments.coordinator, arguments.hosts, arguments.host_index)

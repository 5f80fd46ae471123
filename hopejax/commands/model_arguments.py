"""The arguments of the commands that load a trained model."""

import argparse

from hopejax.inference.model import TrainedModel, load_model

MODEL_HELP = (
    "Run directory, safetensors export, exported directory, or OWNER/NAME[@REVISION] of one on the "
    "Hugging Face Hub."
)


def add_network_argument(parser: argparse.ArgumentParser) -> None:
    """Adds --network to `parser`."""
    parser.add_argument(
        "--network",
        "--config.network",
        metavar="FILE.py:NAME",
        help="Custom network that the run was trained with. Required for such a run.",
    )


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds RUN, --best and --network to `parser`."""
    parser.add_argument("run_directory", metavar="RUN", help=MODEL_HELP)
    parser.add_argument(
        "--best",
        action="store_true",
        help="Load the checkpoint with the lowest test error instead of the latest.",
    )
    add_network_argument(parser)


def load_selected_model(arguments: argparse.Namespace) -> TrainedModel:
    """Loads the model in `arguments.run_directory`, with the options --best and --network."""
    return load_model(arguments.run_directory, best=arguments.best, network=arguments.network)

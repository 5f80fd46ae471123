"""Print the most probable classes of each image."""

import argparse
import contextlib
import json
import logging
from collections.abc import Iterable, Sequence
from typing import Any

from rich.cells import cell_len

from hopejax import ops
from hopejax.analysis import Prediction, predict_files
from hopejax.commands.model_arguments import add_model_arguments, load_selected_model
from hopejax.data import find_images
from hopejax.errors import HopejaxError
from hopejax.support.text import escape_control_characters

_MAX_COLUMN_WIDTH = 60  # A longer name overflows in its row instead of widening the whole table.
# For so few images, tracing the optimized operations takes longer than they save.
_MAX_PORTABLE_IMAGES = 4

logger = logging.getLogger("hopejax")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `hopejax predict` to `parser`."""
    add_model_arguments(parser)
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="Image file, or directory to search recursively."
    )
    parser.add_argument(
        "--top",
        type=int,
        default=3,
        metavar="K",
        help="Number of classes to print per image (default: %(default)s).",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON instead of a table.")


def run_command(arguments: argparse.Namespace) -> None:
    """Classifies the images in `arguments.paths`, and prints each prediction when it is ready.

    Raises:
        HopejaxError: After the output is complete, if any image could not be read.
    """
    if arguments.top < 1:
        raise HopejaxError(f"--top must be >= 1, got {arguments.top}.")
    files = [str(file) for path in arguments.paths for file in find_images(path)]
    model = load_selected_model(arguments)
    model.require_classifier()  # Fails before the table's header is printed.
    top_k = min(arguments.top, len(model.class_names))
    unreadable_files = []

    def record_error(prediction: Prediction) -> Prediction:
        if prediction.error:
            unreadable_files.append(prediction.file)
            logger.warning("%s", escape_control_characters(prediction.error))
        return prediction

    predictions = map(record_error, predict_files(model, files, top_k))
    display_names = dict(zip(model.class_names, model.readable_names, strict=True))
    with contextlib.ExitStack() as stack:
        if len(files) <= _MAX_PORTABLE_IMAGES:
            stack.enter_context(ops.use_full_precision())  # It depends on the actual platform.
            stack.enter_context(ops.use_target_platform("portable"))
        if arguments.json:
            _print_json(predictions, display_names)
        else:
            _print_table(predictions, files, display_names, top_k)
    if unreadable_files:
        raise HopejaxError(
            f"{len(unreadable_files)} of the {len(files)} files could not be read as images "
            f"(first unreadable file: {unreadable_files[0]})."
        )


def _print_json(predictions: Iterable[Prediction], display_names: dict[str, str]) -> None:
    """Streams `predictions` to stdout as a JSON array with one element per line.

    `display_names` maps class names to human-readable names. A name that differs from its class
    name is printed under the key "name".
    """
    for index, (file, probabilities, error) in enumerate(predictions):
        classes = []
        for class_name, probability in probabilities.items():
            entry: dict[str, Any] = {"class": class_name, "probability": probability}
            if display_names[class_name] != class_name:
                entry["name"] = display_names[class_name]
            classes.append(entry)
        element = json.dumps({"file": file, "top": classes, "error": error})
        print(",\n" if index else "[\n", element, sep="", end="")
    print("\n]")


def _print_table(
    predictions: Iterable[Prediction],
    files: Sequence[str],
    display_names: dict[str, str],
    top_k: int,
) -> None:
    """Streams `predictions` to stdout as a table with one row per file.

    Args:
        predictions: The prediction for each file.
        files: All file paths, which determine the width of the first column.
        display_names: Human-readable names, by class name.
        top_k: Number of class columns.
    """
    file_width = _compute_column_width(["file", *files])
    class_width = len("100.0% ") + _compute_column_width(display_names.values())
    widths = [file_width] + [class_width] * top_k
    _print_row(["file"] + [f"rank {rank}" for rank in range(1, top_k + 1)], widths)
    for file, probabilities, error in predictions:
        if error:
            _print_row([file, "unreadable"], widths)
            continue
        classes = [
            f"{probability:6.1%} {display_names[class_name]}"
            for class_name, probability in probabilities.items()
        ]
        _print_row([file, *classes], widths)


def _compute_column_width(values: Iterable[str]) -> int:
    """Returns the terminal width of the widest of `values`, up to `_MAX_COLUMN_WIDTH`."""
    max_width = max(cell_len(escape_control_characters(value)) for value in values)
    return min(max_width, _MAX_COLUMN_WIDTH)


def _print_row(values: Sequence[str], widths: Sequence[int]) -> None:
    padded_values = []
    for value, width in zip(map(escape_control_characters, values), widths, strict=False):
        padded_values.append(value + " " * (width - cell_len(value)))
    print("  ".join(padded_values).rstrip())

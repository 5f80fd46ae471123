"""Compute a run's classification error on its test split, or on another dataset."""

import argparse
import json

from hopejax.analysis import evaluate
from hopejax.commands.model_arguments import add_model_arguments, load_selected_model
from hopejax.inference.statistics import CLASS_TABLE_HEADER, ClassMetrics, format_class_rows
from hopejax.runs.metrics import should_report_top5
from hopejax.support.text import escape_control_characters

_MAX_PRINTED_CONFUSIONS = 5
_MAX_PRINTED_CLASSES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `hopejax evaluate` to `parser`."""
    add_model_arguments(parser)
    parser.add_argument(
        "dataset",
        nargs="?",
        metavar="DATASET",
        help="Dataset name or path (default: the run's test split).",
    )
    parser.add_argument(
        "--data-dir",
        metavar="DIR",
        help="Directory of the named datasets (default: the run's config.data_dir).",
    )
    parser.add_argument(
        "--labels",
        default="",
        help="Label source of DATASET, with the same values as config.labels.",
    )
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")


def run_command(arguments: argparse.Namespace) -> None:
    """Evaluates a run on `arguments.dataset`, and prints its errors overall and by class."""
    model = load_selected_model(arguments)
    result = evaluate(
        model, arguments.dataset, data_dir=arguments.data_dir, labels=arguments.labels
    )
    if arguments.json:
        classes = [entry._asdict() for entry in result.classes]
        print(json.dumps(result._asdict() | {"classes": classes}))
        return
    exclusions = f", excluding {result.unreadable} unreadable" if result.unreadable else ""
    top5 = (
        f", top-5 error {result.top5_error:.2f}%" if should_report_top5(model.class_names) else ""
    )
    print(
        f"Top-1 error {result.error:.2f}%{top5}, loss {result.loss:.4f}, "
        f"on {result.scored} images: {escape_control_characters(result.images)}{exclusions}"
    )
    for true_class, predicted_class, count in result.confusions[:_MAX_PRINTED_CONFUSIONS]:
        line = f"{count:7} x {true_class} misclassified as {predicted_class}"
        print(escape_control_characters(line))
    lower, upper = result.error_interval
    print(f"95% confidence interval of the top-1 error: {lower:.2f}% to {upper:.2f}%\n")
    readable_names = dict(zip(model.class_names, model.readable_names, strict=True))
    _print_classes([entry._replace(name=readable_names[entry.name]) for entry in result.classes])


def _print_classes(classes: list[ClassMetrics]) -> None:
    rows = format_class_rows(classes)[:_MAX_PRINTED_CLASSES]
    # The name is last, because its width in a terminal is not its length.
    for name, recall, precision, image_count in (CLASS_TABLE_HEADER, *rows):
        print(f"{recall:>7} {precision:>10} {image_count:>8}  {escape_control_characters(name)}")
    if len(classes) > len(rows):
        print(
            f"The {len(rows)} of {len(classes):,} classes with the lowest recall. --json has all."
        )

"""Write a self-contained HTML report on one run, a comparison of several, or a sweep.

hopejax report runs/sweep
hopejax report results --config.dataset=cifar100 --plot=learning_rate --output=errors.png

For a sweep, --config.FIELD=VALUE selects the results with that value.
"""

import argparse
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase

from hopejax.analysis.report import write_report
from hopejax.errors import HopejaxError
from hopejax.runs.paths import REPORT_FILE, validate_output_path
from hopejax.support.disk import expand_local_path
from hopejax.support.text import escape_control_characters
from hopejax.sweeps.experiments import find_result_directory
from hopejax.sweeps.plots import plot_sweep
from hopejax.sweeps.report import write_sweep_report

ACCEPTS_CONFIG_OVERRIDES = True

_PLOT_DPI = 150


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `hopejax report` to `parser`."""
    parser.add_argument(
        "directories",
        nargs="+",
        metavar="RUN",
        help="Run directory, sweep directory, or directory of result files.",
    )
    parser.add_argument(
        "--output",
        metavar="FILE",
        help="Output file (default: RUN/report.html, comparison.html for several runs, or "
        "FIELD.png with --plot).",
    )
    mode_group = parser.add_mutually_exclusive_group()
    mode_group.add_argument(
        "--images",
        action="store_true",
        help="Embed the test images of the most confident mistakes, read from the dataset.",
    )
    mode_group.add_argument(
        "--plot",
        metavar="FIELD",
        help="Write only an image of a sweep's error against this config field.",
    )


def run_command(arguments: argparse.Namespace) -> None:
    """Writes the report or the plot on `arguments.directories` to `arguments.output`."""
    output_path = _write_plot(arguments) if arguments.plot else _write_html(arguments)
    print(f"Report: {escape_control_characters(output_path.resolve())}")


def _write_html(arguments: argparse.Namespace) -> Path:
    directories = arguments.directories
    filters = arguments.config_overrides
    if arguments.output:
        output_path = expand_local_path(arguments.output)
    elif len(directories) > 1:
        output_path = expand_local_path("comparison.html")
    else:
        output_path = expand_local_path(directories[0]) / REPORT_FILE
    if filters or any(map(find_result_directory, directories)):
        write_sweep_report(directories, output_path, filters=filters, images=arguments.images)
    else:
        write_report(directories, output_path, images=arguments.images)
    return output_path


def _write_plot(arguments: argparse.Namespace) -> Path:
    directories = arguments.directories
    if len(directories) > 1:
        raise HopejaxError(f"--plot requires one directory, got {len(directories)}.")
    output_path = validate_output_path(arguments.output or f"{arguments.plot}.png")
    if output_path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise HopejaxError(
            f"--output must be an image file, such as .png, .svg or .pdf, got {output_path}."
        )
    figure = plot_sweep(directories[0], arguments.plot, filters=arguments.config_overrides)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_path, dpi=_PLOT_DPI)
    return output_path

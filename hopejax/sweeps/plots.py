"""Plots of a sweep's results against a config field. They do not use pyplot's global state."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from hopejax.analysis.plot_style import LineStyle, add_legend, format_frame, get_line_style
from hopejax.analysis.run_plots import get_metric_title
from hopejax.errors import HopejaxError
from hopejax.runs.config_names import list_varied_fields
from hopejax.support.sampling import sample_evenly
from hopejax.sweeps.curves import Curves, find_curves
from hopejax.sweeps.experiments import ConfigResults, find_result_directory, load_experiments

_CONTROL_DASHES = (4, 2)
_MAX_TICKS = 7
_MIN_LOG_SCALE_RATIO = 4
_MAX_TICK_CHARACTERS = 36  # Longer tick labels overlap unless they are rotated.
_LINE_WIDTH = 84  # In characters, for the title and the legend.


def plot_sweep(
    directory: str | Path,
    field: str,
    *,
    metric: str = "test_error",
    filters: Mapping[str, Any] | None = None,
) -> Figure:
    """Plots the last epoch's error against a swept config field, from result files alone.

    Each curve joins the configs that differ only in `field`, so each variant has its own. A point
    is the mean over seeds, with its 95% t interval. A cross at the top marks a diverged seed. A
    variant on which `field` has no effect is a horizontal line.

    Args:
        directory: A directory of result files, or a sweep directory that has them in results/.
        field: The config field on the x axis, such as "learning_rate".
        metric: The key of metrics.jsonl to plot, such as "train_loss" or "cosine/projection_1".
        filters: The value that each of these config fields must have, if it has an effect.

    Returns:
        A matplotlib figure with a panel for each dataset and split on which `field` was swept.

    Raises:
        HopejaxError: If no result file matches `filters` or has `metric`, or if no two configs
            differ only in `field`.

    Examples:
        >>> plot_sweep("runs/sweep", "learning_rate").savefig("errors.png")  # doctest: +SKIP
    """
    result_directory = find_result_directory(directory)
    if result_directory is None:
        raise HopejaxError(f"directory must contain a sweep's result files, got {directory}.")
    experiments = load_experiments(result_directory, filters or {})
    configs = [config for experiment in experiments for config in experiment.configs]
    if not any(config.compute_interval(metric).seed_count for config in configs):
        raise HopejaxError(f"metric must be a key of the results' last epoch, got {metric!r}.")
    panels = []
    for experiment in experiments:
        curves = find_curves(experiment.configs, field)
        if curves:
            panels.append((experiment, curves))
    if not panels:
        varied_fields = list_varied_fields(config.settings for config in configs)
        raise HopejaxError(
            f"field must be the only difference between two configs in {result_directory}, got "
            f"{field!r}. The configs differ in: {', '.join(varied_fields) or 'nothing'}."
        )

    heights = [_compute_panel_height(curves) for _, curves in panels]
    figure = Figure(figsize=(6.4, sum(heights)), layout="constrained")
    subfigures = figure.subfigures(len(panels), squeeze=False, height_ratios=heights)
    for subfigure, (experiment, curves) in zip(subfigures.flat, panels, strict=True):
        axes = subfigure.add_subplot()
        draw_sweep_curves(axes, curves, metric)
        axes.set_ylabel(get_metric_title(metric, experiment.split_name), parse_math=False)
        title = "\n".join([experiment.dataset, *textwrap.wrap(curves.note, _LINE_WIDTH)])
        axes.set_title(title, fontsize="small", parse_math=False)
        if len(curves.configs_by_label) > 1:
            _add_curve_legend(subfigure, curves)
    return figure


def _compute_panel_height(curves: Curves) -> float:
    """Computes the height in inches of a panel, with room for the note and labels of `curves`."""
    texts = [curves.note, *curves.configs_by_label]
    return 3.6 + 0.2 * sum(len(textwrap.wrap(text, _LINE_WIDTH)) for text in texts)


def _add_curve_legend(subfigure: SubFigure, curves: Curves) -> None:
    styles = get_curve_styles(curves)
    handles = [Line2D([], [], color=color, dashes=dashes) for color, dashes in styles.values()]
    labels = [textwrap.fill(label, _LINE_WIDTH) for label in styles]
    add_legend(subfigure, handles, labels, ncols=1, fontsize="small")


def get_curve_styles(curves: Curves) -> dict[str, LineStyle]:
    """Returns the style of each of `curves` by label. A horizontal line is dashed."""
    styles = {}
    for index, (label, configs) in enumerate(curves.configs_by_label.items()):
        dashes = () if curves.field in configs[0].settings else _CONTROL_DASHES
        styles[label] = LineStyle(get_line_style(index).color, dashes)
    return styles


def draw_sweep_curves(axes: Axes, curves: Curves, metric: str) -> None:
    """Draws the mean and the confidence interval of `metric` along `curves` on `axes`."""
    field = curves.field
    all_settings = [c.settings for configs in curves.configs_by_label.values() for c in configs]
    values = sorted({settings[field] for settings in all_settings if field in settings})
    is_numeric = type(values[0]) in (int, float)
    positions = dict(zip(values, values if is_numeric else range(len(values)), strict=True))
    if is_numeric:
        _set_numeric_scale(axes, values)
    for index, configs in enumerate(curves.configs_by_label.values()):
        color = get_line_style(index).color
        means, margins = _compute_means_and_margins(configs, metric)
        if field not in configs[0].settings:
            axes.axhline(means[0], color=color, dashes=_CONTROL_DASHES)
            axes.axhspan(means[0] - margins[0], means[0] + margins[0], color=color, alpha=0.08)
            continue
        x = np.array([positions[config.settings[field]] for config in configs])
        line_format = "o-" if is_numeric else "o"
        axes.errorbar(x, means, margins, fmt=line_format, color=color, markersize=4, capsize=3)
        diverged_x = x[[config.diverged_count > 0 for config in configs]]
        heights = np.full(len(diverged_x), 0.97 - 0.04 * index)  # In fractions of the axes.
        axes.plot(diverged_x, heights, "x", color=color, transform=axes.get_xaxis_transform())

    tick_values = sample_evenly(values, _MAX_TICKS) if is_numeric else values
    labels = [f"{value:g}" if is_numeric else str(value) or '""' for value in tick_values]
    axes.set_xticks([positions[value] for value in tick_values], labels, parse_math=False)
    if len(labels) * max(map(len, labels)) > _MAX_TICK_CHARACTERS:
        axes.tick_params("x", labelrotation=30, labelrotation_mode="xtick")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.margins(x=0.08)
    format_frame(axes, field)


def _compute_means_and_margins(configs: Sequence[ConfigResults], metric: str) -> np.ndarray:
    """Returns an array (2, configs) of the means and margins of `metric`, with NaN if undefined."""
    return np.array([config.compute_interval(metric)[:2] for config in configs], float).T


def _set_numeric_scale(axes: Axes, values: Sequence[float]) -> None:
    """Makes the x axis of `axes` logarithmic if the sorted, positive `values` span a wide range."""
    positive_values = [value for value in values if value > 0]
    if not positive_values or values[-1] < _MIN_LOG_SCALE_RATIO * positive_values[0]:
        return
    if values[0] > 0:
        axes.set_xscale("log")
    else:  # This scale is linear near 0, so it can show beta=0.
        axes.set_xscale("symlog", linthresh=positive_values[0], linscale=0.5)

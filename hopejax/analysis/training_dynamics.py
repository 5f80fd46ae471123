"""Plots of kernel statistics during training. They do not use pyplot's global state."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from hopejax.analysis.bands import (
    Band,
    History,
    draw_band,
    extract_values,
    merge_bands,
    reduce_to_band,
)
from hopejax.analysis.plot_style import add_legend, format_axes, get_line_style
from hopejax.core.signal_statistics import SignalStats
from hopejax.runs.metrics import get_kernel_metrics

_MAX_DEFAULT_KERNELS = 24
_MAX_LABEL_LENGTH = 16
_LAYER_SUFFIX = re.compile(r"\[\d+\]$")


class PanelSpec(NamedTuple):
    """Specifies one panel of a kernel's training dynamics plot.

    Attributes:
        title: Title of the panel.
        line_metric: The metric that is drawn as a line.
        band_metrics: The metrics at the lower and upper edge of a band. Empty for no band.
        allow_log_scale: Whether the y axis may be logarithmic.
    """

    title: str
    line_metric: str
    band_metrics: tuple[str, ...] = ()
    allow_log_scale: bool = False


KERNEL_PANELS = (
    PanelSpec(
        "|cos| between filters (mean to max)",
        "mean_cosine",
        ("mean_cosine", "max_cosine"),
        allow_log_scale=True,
    ),
    PanelSpec(
        "Singular values", "median_singular_value", ("min_singular_value", "max_singular_value")
    ),
    PanelSpec("Filter L2 norms", "median_length", ("min_length", "max_length")),
)
# Only a run with a penalty records these metrics.
GRADIENT_PANELS = (
    PanelSpec("Gradient norm ratio (penalty / loss)", "gradient_ratio", allow_log_scale=True),
    PanelSpec("Penalty-loss gradient angle (°)", "gradient_angle"),
)
ALL_PANELS = KERNEL_PANELS + GRADIENT_PANELS


def _wrap_label(kernel_name: str) -> str:
    if len(kernel_name) <= _MAX_LABEL_LENGTH:
        return kernel_name
    return kernel_name.replace("/", "/\n")


def _list_recorded_names(histories: Sequence[History]) -> list[str]:
    """Returns the distinct kernel and layer names in the first record of each of `histories`."""
    names: list[str] = []
    for history in histories:
        if len(history):
            names += get_kernel_metrics(history[0], "min_length/")
    return list(dict.fromkeys(names))


def list_recorded_kernels(histories: Sequence[History]) -> list[str]:
    """Returns the names of the kernels that have statistics in `histories`, one for each run."""
    return [name for name in _list_recorded_names(histories) if not _LAYER_SUFFIX.search(name)]


def list_recorded_layers(histories: Sequence[History]) -> list[str]:
    """Returns the names "KERNEL[INDEX]" of the layers of stacked kernels in `histories`."""
    return list(filter(_LAYER_SUFFIX.search, _list_recorded_names(histories)))


def draw_dynamics(
    axes: Axes,
    histories: Sequence[Sequence[History]],
    kernel_names: Sequence[str],
    panel: PanelSpec,
) -> None:
    """Draws the metrics of `panel` against the step.

    Args:
        axes: The axes to draw on.
        histories: For each line, the dynamics records of each of its seeds.
        kernel_names: The kernels to draw. A line is the mean over them and its seeds, and its band
            contains the bands of all.
        panel: The metrics to draw.
    """
    for style_index, seed_histories in enumerate(histories):
        band = merge_bands(
            [_extract_band(history, kernel_names, panel) for history in seed_histories]
        )
        if panel.allow_log_scale:
            if np.nansum(band.line) > 0:  # A log scale cannot show 0.
                band = Band(band.x, *(np.where(edge > 0, edge, np.nan) for edge in band[1:]))
            elif len(histories) > 1:
                continue  # A line at 0 would force a linear scale on the other runs.
        draw_band(axes, band, style_index, len(histories), marker="o" if len(band.x) == 1 else "")
    format_axes(axes, "step", allow_log_scale=panel.allow_log_scale)
    if panel.line_metric == "gradient_angle":
        axes.set(ylim=(0, 180), yticks=range(0, 181, 45))


def _extract_band(history: History, kernel_names: Sequence[str], panel: PanelSpec) -> Band:
    """Returns the band of the metrics of `panel` in `history`, over all of `kernel_names`."""
    metrics = (panel.line_metric, *(panel.band_metrics or (panel.line_metric,) * 2))
    values = {
        metric: extract_values(history, [f"{metric}/{name}" for name in kernel_names])
        for metric in set(metrics)
    }
    (steps,) = extract_values(history, ["step"])
    return reduce_to_band(steps, *(values[metric] for metric in metrics))


def plot_training_dynamics(
    records: Mapping[str, History], kernels: Sequence[str] | None = None
) -> Figure:
    """Plots the kernels' cosines, singular values, norms and gradients against the step.

    Bands span the minimum to the maximum around the median, or the mean to the maximum for
    cosines.

    Args:
        records: By legend label, the result of `hopejax.recorded_dynamics` or a model's `dynamics`.
        kernels: Names of the kernels to plot, or "KERNEL[INDEX]" for one layer of a stacked
            kernel. The default is the first 24 kernels.

    Returns:
        A matplotlib figure with a row of five panels for each kernel.

    Raises:
        ValueError: If `records` has no kernels, or lacks one of `kernels`.

    Examples:
        >>> from hopejax.analysis import load_model
        >>> figure = plot_training_dynamics({"HOPE": load_model("runs/example").dynamics})
        >>> figure.axes[0].get_ylabel()
        'projection_1'
    """
    histories = list(records.values())
    recorded_names = _list_recorded_names(histories)
    if isinstance(kernels, str):
        kernels = [kernels]
    kernels = kernels or list_recorded_kernels(histories)[:_MAX_DEFAULT_KERNELS]
    if not kernels or not set(kernels) <= set(recorded_names):
        raise ValueError(
            f"kernels must be a non-empty list of recorded kernels, got {kernels}. The records "
            f"have these kernels: {', '.join(recorded_names) or 'none'}."
        )
    figure = Figure(figsize=(2.7 * len(ALL_PANELS), 2.3 * len(kernels) + 0.6), layout="constrained")
    grid = figure.subplots(len(kernels), len(ALL_PANELS), squeeze=False, sharex=True)
    for row_axes, kernel_name in zip(grid, kernels, strict=True):
        row_axes[0].set_ylabel(_wrap_label(kernel_name), parse_math=False)
        for axes, panel in zip(row_axes, ALL_PANELS, strict=True):
            draw_dynamics(axes, [[history] for history in histories], [kernel_name], panel)
    for axes, panel in zip(grid[0], ALL_PANELS, strict=True):
        axes.set_title(panel.title, fontsize="medium")
    for axes in grid[:-1].flat:
        axes.set_xlabel("")
    styles = [get_line_style(run_index) for run_index in range(len(records))]
    handles = [Line2D([], [], color=style.color, dashes=style.dashes) for style in styles]
    add_legend(figure, handles, records)
    return figure


def plot_signal(measured: Mapping[str, Mapping[str, SignalStats]]) -> Figure:
    """Plots the output correlation and the explained variance of kernels as bar charts.

    Markers show the maximum correlation, and the variance that PCA and random filters explain.

    Args:
        measured: By legend label, the `hopejax.signal_stats` of each kernel by name, as
            `TrainedModel.signal_stats` returns them.

    Returns:
        A matplotlib figure with two panels.

    Raises:
        ValueError: If `measured` has no kernels.

    Examples:
        >>> import hopejax
        >>> inputs = np.random.default_rng(0).normal(size=(256, 8))
        >>> stats = hopejax.signal_stats(np.eye(8, 4), inputs)
        >>> len(plot_signal({"HOPE": {"dense": stats}}).axes)
        2
    """
    kernel_names = list(dict.fromkeys(itertools.chain.from_iterable(measured.values())))
    if not kernel_names:
        raise ValueError("measured must contain statistics of at least one kernel, got no kernels.")
    panel_width = max(4.2, 0.35 * len(kernel_names) * (len(measured) + 1))
    figure = Figure(figsize=(2 * panel_width, 3.6), layout="constrained")
    correlation_axes, variance_axes = figure.subplots(1, 2)
    marker_specs = [
        ("max |correlation|", correlation_axes, "max_correlation", "k."),
        ("PCA", variance_axes, "pca_variance_kept", "k_"),
        ("random filters", variance_axes, "random_variance_kept", "kx"),
    ]
    bar_width = 0.8 / len(measured)
    bar_handles: dict[str, Any] = {}
    marker_handles: dict[str, Any] = {}
    for run_index, (run_label, stats_by_kernel) in enumerate(measured.items()):
        color = get_line_style(run_index).color
        positions = [
            kernel_names.index(name) - 0.4 + (run_index + 0.5) * bar_width
            for name in stats_by_kernel
        ]
        values = {
            field: [getattr(stats, field) for stats in stats_by_kernel.values()]
            for field in SignalStats._fields
        }
        bar_handles[run_label] = correlation_axes.bar(
            positions, values["mean_correlation"], bar_width, color=color
        )
        variance_axes.bar(positions, values["variance_kept"], bar_width, color=color)
        for label, axes, field, marker in marker_specs:
            (marker_handles[label],) = axes.plot(positions, values[field], marker, clip_on=False)
    correlation_axes.set_title("Mean |correlation| between output channels", fontsize="medium")
    variance_axes.set_title("Explained variance of the input", fontsize="medium")
    variance_axes.yaxis.set_major_formatter(PercentFormatter(1))
    tick_labels = [_wrap_label(name) for name in kernel_names]
    for axes in figure.axes:
        axes.set_xticks(range(len(kernel_names)), tick_labels, parse_math=False)
        axes.set_ylim(0, 1.02)
        axes.spines[["top", "right"]].set_visible(False)
    add_legend(
        figure,
        handles=[*bar_handles.values(), *marker_handles.values()],
        labels=[*bar_handles, *marker_handles],
    )
    return figure

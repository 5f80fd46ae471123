"""Line styles, axis formatting and legends that the plots and the report share."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator, NullFormatter


class LineStyle(NamedTuple):
    """Holds the color and dash pattern of one run's lines.

    Attributes:
        color: Hexadecimal RGB color.
        dashes: Alternating lengths of dashes and gaps. Empty for a solid line.
    """

    color: str
    dashes: tuple[float, ...]


LINE_STYLES = [
    LineStyle(to_hex(colormaps["tab10"](color_index)), dashes)
    for dashes in [(), (4, 2), (1, 1.5), (4, 1.5, 1, 1.5)]
    for color_index in range(10)
]


def get_line_style(run_index: int) -> LineStyle:
    """Returns the style of the run at `run_index`. The styles repeat after 40 runs."""
    return LINE_STYLES[run_index % len(LINE_STYLES)]


def create_integer_locator() -> MaxNLocator:
    """Creates a tick locator that places at most 7 ticks, at integer positions."""
    return MaxNLocator(6, steps=[1, 2, 5], integer=True, min_n_ticks=1)


def format_axes(axes: Axes, xlabel: str, *, allow_log_scale: bool) -> None:
    """Sets the scale, ticks and grid of `axes` for the data that has been drawn on it.

    Args:
        axes: Axes whose x values are integers, such as steps or epochs.
        xlabel: Label of the x axis.
        allow_log_scale: Whether to use a logarithmic y axis if the values are positive and span
            more than a factor of 10. Otherwise the y axis is linear and starts at 0.
    """
    y_min, y_max = axes.dataLim.intervaly
    if allow_log_scale and 0 < 10 * y_min < y_max:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if y_max < 300 * y_min else (1,)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, 1.06 * y_max if y_max > 0 else 1)
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.xaxis.set_major_locator(create_integer_locator())
    format_frame(axes, xlabel)


def format_frame(axes: Axes, xlabel: str) -> None:
    """Labels the x axis of `axes` with `xlabel`, and sets its spines and grid."""
    axes.set_xlabel(xlabel)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def add_legend(
    figure: Figure | SubFigure,
    handles: Sequence,
    labels: Iterable[str],
    ncols: int = 4,
    **kwargs: Any,
) -> None:
    """Adds a legend of `handles` and their `labels` below the panels of `figure`.

    The labels are not parsed as mathtext. `ncols` and `kwargs` are passed to `Figure.legend`.
    """
    legend = figure.legend(
        handles, list(labels), loc="outside lower center", ncols=ncols, frameon=False, **kwargs
    )
    for text in legend.get_texts():
        text.set_parse_math(False)

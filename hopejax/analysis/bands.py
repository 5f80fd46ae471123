"""A line with a band around it, which summarizes the records of several seeds or kernels."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from hopejax.analysis.plot_style import get_line_style

History = Sequence[Mapping[str, Any]]


class Band(NamedTuple):
    """Holds a line and the edges of its band, as arrays of equal length. NaN is a missing value.

    Attributes:
        x: Epochs, steps or layer numbers, in ascending order.
        line: The values of the line.
        lower: The band's lower edge.
        upper: The band's upper edge.
    """

    x: np.ndarray
    line: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def extract_values(history: History, keys: Sequence[str]) -> np.ndarray:
    """Returns an array (keys, records) of the values in `history`, with NaN for missing `keys`."""
    values = [[record.get(key, np.nan) for record in history] for key in keys]
    return np.array(values, float)


def reduce_to_band(
    x: np.ndarray, lines: np.ndarray, lowers: np.ndarray, uppers: np.ndarray
) -> Band:
    """Returns the band at `x` around the mean of `lines`, which contains `lowers` and `uppers`.

    Those three arrays have the shape (series, len(x)). NaN values are ignored.
    """
    counts = np.count_nonzero(~np.isnan(lines), axis=0)
    means = np.nansum(lines, axis=0) / np.where(counts, counts, np.nan)
    return Band(x, means, np.fmin.reduce(lowers), np.fmax.reduce(uppers))


def merge_bands(bands: Sequence[Band]) -> Band:
    """Returns the mean of the lines of `bands`, with a band that contains all of them.

    Seeds can record their dynamics at different steps, so all are interpolated to the x values of
    the band that ends last.
    """
    nonempty_bands = [band for band in bands if len(band.x)]
    if not nonempty_bands:
        return bands[0]
    x = max((band.x for band in nonempty_bands), key=np.max)
    interpolated = [
        [np.interp(x, band.x, values, left=np.nan, right=np.nan) for values in band[1:]]
        for band in nonempty_bands
    ]
    return reduce_to_band(x, *np.swapaxes(interpolated, 0, 1))


def draw_band(
    axes: Axes, band: Band, style_index: int, band_count: int, **line_kwargs: Any
) -> None:
    """Draws `band` on `axes` in the line style at `style_index`.

    The larger the chart's `band_count`, the more transparent the band. `line_kwargs` are passed
    to `Axes.plot`.
    """
    color, dashes = get_line_style(style_index)
    axes.plot(band.x, band.line, color=color, dashes=dashes, markersize=3.5, **line_kwargs)
    if np.any(band.lower < band.upper):
        alpha = min(0.18, 0.6 / band_count)
        axes.fill_between(band.x, band.lower, band.upper, color=color, alpha=alpha, linewidth=0)

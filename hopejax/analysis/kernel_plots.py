"""Plots of kernels. They do not use pyplot's global state."""

import itertools
import math
from collections.abc import Iterable, Mapping

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from matplotlib import colormaps
from matplotlib.animation import FuncAnimation
from matplotlib.figure import Figure

from hopejax.analysis.plot_style import create_integer_locator
from hopejax.core.masks import unbox
from hopejax.core.penalties import filter_correlations

COSINE_COLORMAP = colormaps["magma"].with_extremes(bad="0.6")
_MAX_PANELS_PER_ROW = 4
_MAX_FILTERS_PER_ROW = 10
_MOSAIC_BORDER_COLOR = (0.15, 0.3, 0.6)


def compute_off_diagonal_cosines(kernel: ArrayLike) -> np.ma.MaskedArray:
    """Computes the absolute cosines (M, M) between the filters of `kernel` (..., M).

    The diagonal and NaN entries are masked.
    """
    cosines = np.asarray(filter_correlations(jnp.asarray(unbox(kernel))))
    return np.ma.masked_array(cosines, np.eye(len(cosines), dtype=bool) | np.isnan(cosines))


def compute_color_limit(matrices: Iterable[np.ma.MaskedArray]) -> float:
    """Returns the largest unmasked value of `matrices`, or 1 if that is 0 or there is none."""
    return max(matrix.filled(0).max() for matrix in matrices) or 1


def plot_correlations(kernels: Mapping[str, ArrayLike]) -> Figure:
    """Plots the absolute cosine similarities between each kernel's filters (the paper's Figure 3).

    All panels share a color scale from 0 to the largest off-diagonal value. The diagonal is gray.

    Args:
        kernels: Kernels (..., M) with M filters, by panel title.

    Returns:
        A matplotlib figure with an M x M heat map for each kernel.

    Raises:
        ValueError: If `kernels` is empty.

    Examples:
        >>> figure = plot_correlations({"identity": np.eye(4)})
        >>> figure.axes[0].get_title().splitlines()
        ['identity', 'mean 0']
    """
    if not kernels:
        raise ValueError("kernels must contain at least one kernel, got no kernels.")
    matrices = {title: compute_off_diagonal_cosines(kernel) for title, kernel in kernels.items()}
    vmax = compute_color_limit(matrices.values())
    row_count, column_count = _compute_grid_shape(len(matrices), _MAX_PANELS_PER_ROW)
    figure = Figure(figsize=(3.1 * column_count + 0.9, 3.3 * row_count), layout="compressed")
    for position, (title, matrix) in enumerate(matrices.items(), 1):
        axes = figure.add_subplot(
            row_count, column_count, position, xlabel="filter", ylabel="filter"
        )
        image = axes.imshow(matrix, COSINE_COLORMAP, vmin=0, vmax=vmax, interpolation="nearest")
        axes.set_title(_format_title(title, matrix), fontsize="medium", parse_math=False)
        axes.xaxis.set_major_locator(create_integer_locator())
        axes.yaxis.set_major_locator(create_integer_locator())
    figure.colorbar(image, ax=figure.axes, label="|cos|", shrink=1 / row_count)
    return figure


def _compute_grid_shape(panel_count: int, max_columns: int) -> tuple[int, int]:
    """Computes the (rows, columns) of a compact grid for `panel_count` panels.

    The grid has at most `max_columns` columns.
    """
    row_count = math.ceil(panel_count / max_columns)
    return row_count, math.ceil(panel_count / row_count)


def _format_title(title: str, matrix: np.ma.MaskedArray) -> str:
    return f"{title}\nmean {matrix.mean():.2g}" if matrix.count() else title


def animate_correlations(frames: Mapping[int, Mapping[str, ArrayLike]]) -> FuncAnimation:
    """Animates `plot_correlations` over training steps, with one color scale for all frames.

    Args:
        frames: For each step, the kernels (..., M) by panel title.

    Returns:
        A matplotlib animation. `to_jshtml()` gives a player for notebooks, and `save` a file.

    Raises:
        ValueError: If `frames` has no kernels, or its steps have different titles.

    Examples:
        >>> frames = {0: {"HOPE": np.ones((4, 4))}, 100: {"HOPE": np.eye(4)}}
        >>> animate_correlations(frames).save("cosines.gif", writer="pillow")
    """
    titles = list(next(iter(frames.values()), ()))
    if not titles or any(set(kernels) != set(titles) for kernels in frames.values()):
        title_sets = sorted({tuple(sorted(kernels)) for kernels in frames.values()})
        raise ValueError(
            f"frames must have the same non-empty set of kernels at every step, got {title_sets}."
        )
    matrices_by_step = {
        step: [compute_off_diagonal_cosines(kernels[title]) for title in titles]
        for step, kernels in frames.items()
    }
    first_step = next(iter(frames))
    figure = plot_correlations(frames[first_step])
    vmax = compute_color_limit(itertools.chain.from_iterable(matrices_by_step.values()))
    heading = figure.suptitle("step", fontsize="medium")

    def draw_frame(step: int) -> list:
        heading.set_text(f"step {step}")
        for axes, title, matrix in zip(figure.axes, titles, matrices_by_step[step], strict=False):
            axes.images[0].set(data=matrix, clim=(0, vmax))
            axes.title.set_text(_format_title(title, matrix))
        return []

    draw_frame(first_step)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # Otherwise the panels shift between frames.
    return FuncAnimation(figure, draw_frame, list(frames), interval=300)


def _convert_filters_to_rgb(kernel: np.ndarray) -> np.ndarray:
    """Converts `kernel` (H, W, 1 or 3, M) to RGB images (M, H, W, 3) with values in [0, 1]."""
    max_weights = np.abs(kernel).max((0, 1, 2))
    images = np.moveaxis(0.5 + 0.5 * kernel / np.where(max_weights > 0, max_weights, 1), -1, 0)
    return np.broadcast_to(images, (*images.shape[:3], 3))


def build_filter_mosaic(kernel: np.ndarray, column_count: int) -> np.ndarray:
    """Tiles the filters of `kernel` (H, W, 1 or 3, M) into an RGB image, `column_count` per row.

    Each filter is scaled by its largest absolute weight. The filters are separated by blue borders
    of one pixel.
    """
    padding = [(0, -kernel.shape[-1] % column_count), (0, 1), (0, 1), (0, 0)]
    tiles = np.pad(_convert_filters_to_rgb(kernel), padding, constant_values=np.nan)
    tiles = np.where(np.isnan(tiles), _MOSAIC_BORDER_COLOR, tiles)
    rows = tiles.reshape(-1, column_count, *tiles.shape[1:]).swapaxes(1, 2)
    return rows.reshape(-1, column_count * tiles.shape[2], 3)


def plot_filters(kernel: ArrayLike, title: str = "") -> Figure:
    """Plots the filters of a first-layer kernel as images.

    Each filter is scaled by its largest absolute weight. A weight of 0 is mid-gray.

    Args:
        kernel: A convolution kernel (H, W, 1 or 3, M).
        title: Title of the figure.

    Returns:
        A matplotlib figure with a panel for each of the M filters.

    Raises:
        ValueError: If `kernel` has another shape.

    Examples:
        >>> kernel = np.random.default_rng(0).normal(size=(3, 3, 3, 4))
        >>> len(plot_filters(kernel).axes)
        4
    """
    weights = np.asarray(unbox(kernel), np.float32)
    if weights.ndim != 4 or weights.shape[2] not in (1, 3) or not weights.size:
        raise ValueError(
            f"kernel must be non-empty and have shape (H, W, 1 or 3, M), got {weights.shape}."
        )
    images = _convert_filters_to_rgb(weights)
    row_count, column_count = _compute_grid_shape(len(images), _MAX_FILTERS_PER_ROW)
    width = max(3, 0.75 * column_count)
    height = 0.75 * row_count + (0.3 if title else 0)
    figure = Figure(figsize=(width, height), layout="compressed")
    for position, image in enumerate(images, 1):
        axes = figure.add_subplot(row_count, column_count, position, xticks=[], yticks=[])
        axes.imshow(image, interpolation="nearest")
    if title:
        figure.suptitle(title, fontsize="medium", parse_math=False)
    return figure

"""Plots of training curves and augmentations. They do not use pyplot's global state."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hopejax import augment
from hopejax.analysis.bands import (
    History,
    draw_band,
    extract_values,
    merge_bands,
    reduce_to_band,
)
from hopejax.analysis.plot_style import add_legend, format_axes
from hopejax.runs.metrics import COSINE_PREFIX, MAX_COSINE_PREFIX

METRIC_TITLES = {
    "test_error": "Test error (%)",
    "test_top5_error": "Test top-5 error (%)",
    "train_error": "Training error (%)",
    "train_loss": "Training loss",
    "loss": "Training loss by step",
    "test_loss": "Test loss",
    "learning_rate": "Learning rate",
    "beta": "Penalty coefficient (beta)",
}
_MAX_EPOCHS_WITH_MARKERS = 20
_LOG_SCALE_PREFIXES = (COSINE_PREFIX, MAX_COSINE_PREFIX, "mean_cosine/", "penalty/")


def get_metric_title(metric: str, split_name: str = "test") -> str:
    """Returns the title of the key `metric`, for runs that were evaluated on `split_name`."""
    if metric in METRIC_TITLES:
        return METRIC_TITLES[metric].replace("Test", split_name.capitalize())
    if metric.startswith(COSINE_PREFIX):
        return metric.replace(COSINE_PREFIX, "Mean |cos|, ", 1)
    return metric


def draw_curves(axes: Axes, histories: Sequence[Sequence[History]], keys: Sequence[str]) -> None:
    """Draws metrics against the epoch, or against the step for records of dynamics.jsonl.

    Args:
        axes: The axes to draw on.
        histories: For each line, the records of each of its seeds. A line whose records lack
            `keys` is empty, so that it has the same style in all panels.
        keys: The metrics to draw. A line is the mean over them and its seeds, and has a band that
            spans their range.
    """
    first_records = [history[0] for seeds in histories for history in seeds if len(history)]
    x_key = "epoch" if all("epoch" in record for record in first_records) else "step"
    for style_index, seed_histories in enumerate(histories):
        bands = []
        for history in seed_histories:
            values = extract_values(history, keys)
            is_present = ~np.isnan(values).all(axis=0)
            x = extract_values(history, [x_key])[0, is_present]
            values = values[:, is_present]
            bands.append(reduce_to_band(x, values, values, values))
        band = merge_bands(bands)
        marker = "o" if len(band.x) <= _MAX_EPOCHS_WITH_MARKERS else ""
        # A line at 0 lies on the edge of the axes.
        draw_band(axes, band, style_index, len(histories), marker=marker, clip_on=False)
    format_axes(axes, x_key, allow_log_scale=keys[0].startswith(_LOG_SCALE_PREFIXES))


def draw_layer_profile(
    axes: Axes, histories: Sequence[Sequence[History]], keys: Sequence[str]
) -> None:
    """Draws the last record's value of each of `keys` on `axes`, against its number from 1.

    `histories` is as in `draw_curves`.
    """
    numbers = np.arange(1, len(keys) + 1)
    for style_index, seed_histories in enumerate(histories):
        last_records = [history[-1] if history else {} for history in seed_histories]
        values = extract_values(last_records, keys).T
        band = reduce_to_band(numbers, values, values, values)
        draw_band(axes, band, style_index, len(histories), marker="o", clip_on=False)
    format_axes(axes, "layer number", allow_log_scale=True)


def plot_curves(
    histories: Mapping[str, History], metrics: Sequence[str] = ("train_loss", "test_error")
) -> Figure:
    """Plots metrics against the epoch, or dynamics against the step, for one or more runs.

    Args:
        histories: By legend label, the result of `train_and_evaluate`, or a model's `history` or
            `dynamics`.
        metrics: Keys of their records, such as "test_error" or "cosine/projection_1" in a history,
            and "loss" or "penalty/projection_1" in the dynamics.

    Returns:
        A matplotlib figure with a panel for each metric, and a line for each history.

    Raises:
        ValueError: If a metric is in none of the histories.

    Examples:
        >>> history = [{"epoch": 1, "test_error": 20.0}, {"epoch": 2, "test_error": 15.0}]
        >>> plot_curves({"HOPE": history}, ["test_error"]).axes[0].get_title()
        'Test error (%)'
    """
    figure = Figure(figsize=(3.4 * len(metrics), 3.2), layout="constrained")
    for position, metric in enumerate(metrics, 1):
        if not any(metric in record for history in histories.values() for record in history):
            keys = {key for history in histories.values() for record in history for key in record}
            raise ValueError(
                f"metrics must be keys of at least one history, got {metric!r}. The available keys "
                f"are: {', '.join(sorted(keys)) or 'none'}."
            )
        axes = figure.add_subplot(1, len(metrics), position)
        draw_curves(axes, [[history] for history in histories.values()], [metric])
        axes.set_title(get_metric_title(metric), fontsize="medium", parse_math=False)
    add_legend(figure, axes.lines, histories)
    return figure


def plot_augmentations(images: ArrayLike, seed: int = 0) -> Figure:
    """Plots images before and after each of the paper's augmentations (its Figure 6).

    Args:
        images: 1 to 32 images (N, H, W, 1 or 3), with values in [0, 255].
        seed: Random seed of the augmentations.

    Returns:
        A matplotlib figure with a row of originals, and a row for each augmentation.

    Raises:
        ValueError: If `images` has another shape.

    Examples:
        >>> images = np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3))
        >>> plot_augmentations(images).axes[0].get_ylabel()
        'original'
    """
    pixels = jnp.asarray(images, jnp.float32)
    if pixels.ndim != 4 or pixels.shape[3] not in (1, 3) or not 0 < len(pixels) <= 32:
        raise ValueError(
            f"images must have shape (N, H, W, 1 or 3) with N in [1, 32], got {pixels.shape}."
        )
    mean = pixels.mean((0, 1, 2))  # As in training, a shift pads with the mean color.
    rows = {"original": pixels}
    for augment_fn in augment.PAPER_OPERATIONS:
        title = augment_fn.__name__.replace("_", " ")
        rows[title] = jax.jit(augment_fn)(jax.random.key(seed), pixels - mean) + mean
    figure = Figure(figsize=(0.9 * len(pixels) + 1, 0.9 * len(rows)), layout="compressed")
    grid = figure.subplots(len(rows), len(pixels), squeeze=False)
    for row_axes, (title, row_pixels) in zip(grid, rows.items(), strict=True):
        row_axes[0].set_ylabel(title, rotation=0, ha="right", va="center")
        row_images = np.clip(np.asarray(row_pixels) / 255, 0, 1)
        for axes, image in zip(row_axes, row_images, strict=True):
            axes.imshow(image, "gray", vmin=0, vmax=1, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
    return figure

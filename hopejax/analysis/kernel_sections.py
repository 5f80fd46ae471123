"""The sections of the HTML report on the trained kernels: their filters, cosines and outputs."""

from collections.abc import Iterator, Sequence

import numpy as np

from hopejax.analysis.kernel_plots import COSINE_COLORMAP, build_filter_mosaic, compute_color_limit
from hopejax.analysis.markup import Html, build_element, build_png_image, render_long_table
from hopejax.analysis.report_data import RunSummary
from hopejax.analysis.report_elements import (
    build_run_label,
    format_kernel_name,
    get_split_name,
    sort_kernel_names,
)
from hopejax.config.fields import get_active_fields
from hopejax.models.kernels import get_natural_sort_key
from hopejax.runs.metrics import get_kernel_metrics

_MAX_MOSAIC_FILTERS = 400
_MOSAIC_COLUMN_COUNT = 20
# The header and the format of each column, by metric.
_SIGNAL_COLUMNS = {
    "mean_correlation": ("Mean |correlation|", ".2f"),
    "max_correlation": ("Max |correlation|", ".2f"),
    "variance_kept": ("Explained variance", ".1%"),
    "pca_variance_kept": ("Explained by PCA", ".1%"),
    "random_variance_kept": ("Explained by random filters", ".1%"),
}


def render_unsupervised_filters(runs: Sequence[RunSummary]) -> Iterator[Html]:
    """Yields images of the filters of those `runs` that have unsupervised features."""
    runs_with_features = [run for run in runs if run.feature_params]
    if runs_with_features:
        yield build_element("h2", "Filters of the unsupervised features")
    for run in runs_with_features:
        if len(runs) > 1:
            yield build_element("h3", build_run_label(run))
        projection = run.feature_params["projection"]
        if "patch_projection" in get_active_fields(run.metadata.config):
            yield _build_mosaic_figure("Projection filters.", projection)
        effective_kernel = projection @ run.feature_params["kernel"]
        yield _build_mosaic_figure("Effective input filter of each feature.", effective_kernel)


def _build_mosaic_figure(caption: str, kernel: np.ndarray) -> Html:
    if kernel.shape[2] != 3:
        kernel = kernel.mean(2, keepdims=True)
    mosaic = build_filter_mosaic(kernel[..., :_MAX_MOSAIC_FILTERS], _MOSAIC_COLUMN_COUNT)
    truncation_note = ""
    if kernel.shape[-1] > _MAX_MOSAIC_FILTERS:
        truncation_note = f" These are the first {_MAX_MOSAIC_FILTERS} of {kernel.shape[-1]}."
    return build_element(
        "figure",
        build_png_image(mosaic, caption, css_class="filters"),
        build_element("figcaption", caption, truncation_note),
    )


def render_pairwise_cosines(runs: Sequence[RunSummary]) -> Iterator[Html]:
    """Yields heat maps of the cosines between the filters of each of `runs`."""
    if not any(run.cosines for run in runs):
        return
    kernel_count = max(len(run.filter_counts) for run in runs)
    shown_count = max(len(run.cosines) for run in runs)
    sample_note = f" These are {shown_count} evenly spaced kernels of {kernel_count}."
    yield build_element("h2", "Pairwise |cosine| between filters")
    yield build_element(
        "p",
        "The paper's Figure 3, at the latest checkpoint. The diagonal, always 1, is gray.",
        sample_note if kernel_count > shown_count else "",
    )
    if len(runs) == 1:
        run = runs[0]
        yield from _render_heatmaps([(format_kernel_name(name), run, name) for name in run.cosines])
        return
    for name in sort_kernel_names(name for run in runs for name in run.cosines):
        yield build_element("h3", format_kernel_name(name))
        yield from _render_heatmaps(
            [(build_run_label(run), run, name) for run in runs if name in run.cosines]
        )


def _render_heatmaps(entries: Sequence[tuple[str, RunSummary, str]]) -> Iterator[Html]:
    """Yields a shared color bar, and a cosine heat map for each of `entries`.

    Each entry is a tuple (caption, run, kernel name).
    """
    vmax = compute_color_limit(run.cosines[name] for _, run, name in entries)
    gradient = COSINE_COLORMAP(np.linspace(0, 1, 64)[None], bytes=True)
    color_bar = build_png_image(gradient, "Color bar from black to yellow", css_class="scale")
    yield build_element("p", "0", color_bar, f"{vmax:.2g}")
    figures = [
        _build_heatmap_figure(caption, run.cosines[name], run.filter_counts[name], vmax)
        for caption, run, name in entries
    ]
    yield build_element("div", *figures, class_="matrices")


def _build_heatmap_figure(
    caption: str, matrix: np.ma.MaskedArray, filter_count: int, vmax: float
) -> Html:
    details = ["1 filter"]
    if matrix.count():
        count_text = f"{filter_count} filters"
        if len(matrix) < filter_count:
            count_text = f"the first {len(matrix)} of {count_text}"
        details = [count_text, f"mean {matrix.mean():.2g}, max {matrix.max():.2g}"]
    pixels = COSINE_COLORMAP(matrix / vmax, bytes=True)
    return build_element(
        "figure",
        build_png_image(pixels, "Cosine matrix", css_class="matrix"),
        build_element("figcaption", caption, *(build_element("div", text) for text in details)),
    )


def render_signal_stats(runs: Sequence[RunSummary]) -> Iterator[Html]:
    """Yields a table of the signal statistics in the last evaluation of each of `runs`."""
    entries = [
        (name, run)
        for run in runs
        if run.history
        for name in get_kernel_metrics(run.history[-1], "variance_kept/")
    ]
    if not entries:
        return
    is_comparison = len(runs) > 1
    header = ["Kernel", "Run"] if is_comparison else ["Kernel"]
    header += [title for title, _ in _SIGNAL_COLUMNS.values()]
    rows = []
    for name, run in sorted(entries, key=lambda entry: get_natural_sort_key(entry[0])):
        row = [format_kernel_name(name)]
        if is_comparison:
            row.append(build_run_label(run))
        for metric, (_, format_spec) in _SIGNAL_COLUMNS.items():
            row.append(format(run.history[-1][f"{metric}/{name}"], format_spec))
        rows.append(row)
    yield build_element("h2", f"Projection statistics on {get_split_name(runs)} images")
    yield build_element(
        "p",
        "The correlation between output channels, and the fraction of the input variance that "
        "lies in the span of the filters (the signal of the paper's Eq. 1). PCA is the upper "
        "bound.",
    )
    yield from render_long_table(header, rows, "rows")

"""The sections of the HTML report with charts against the epoch or the step."""

from collections.abc import Iterator, Sequence

from hopejax.analysis.bands import History
from hopejax.analysis.markup import Html, build_element
from hopejax.analysis.report_data import RunGroup, list_runs
from hopejax.analysis.report_elements import (
    build_chart,
    format_kernel_name,
    get_split_name,
    render_legend,
    should_show_top5_error,
    sort_kernel_names,
)
from hopejax.analysis.run_plots import (
    METRIC_TITLES,
    draw_curves,
    draw_layer_profile,
    get_metric_title,
)
from hopejax.analysis.training_dynamics import (
    ALL_PANELS,
    KERNEL_PANELS,
    draw_dynamics,
    list_recorded_kernels,
    list_recorded_layers,
)
from hopejax.runs.metrics import COSINE_PREFIX, get_kernel_metrics

# With more kernels, a section summarizes them.
_MAX_COSINE_KERNELS = 6
_MAX_DYNAMICS_KERNELS = 3  # Each kernel has up to five charts.

# For each line of a chart, the records of each of its seeds.
_SeedHistories = Sequence[Sequence[History]]


def render_training_curves(groups: Sequence[RunGroup]) -> Iterator[Html]:
    """Yields charts of the errors, losses and schedules of `groups`."""
    runs = list_runs(groups)
    histories = _get_histories(groups)
    charts = []
    for metric in METRIC_TITLES:
        if metric == "test_top5_error" and not should_show_top5_error(runs):
            continue
        title = get_metric_title(metric, get_split_name(runs))
        if _has_key(histories, metric):
            charts.append(build_chart(title, draw_curves, histories, [metric]))
        elif _has_key(_get_dynamics(groups), metric):
            charts.append(build_chart(title, draw_curves, _get_dynamics(groups), [metric]))
    if not charts:
        return
    yield build_element("h2", "Training curves")
    if len(runs) > len(groups):
        yield build_element("p", "A line is the mean over seeds, and its band is their range.")
    yield from render_legend(groups)
    yield build_element("div", *charts, class_="charts")


def render_mean_cosines(groups: Sequence[RunGroup]) -> Iterator[Html]:
    """Yields a chart of the mean cosine for each kernel of `groups`, or a summary of many."""
    histories = _get_histories(groups)
    last_records = [run.history[-1] for run in list_runs(groups) if run.history]
    kernel_names = sort_kernel_names(
        name for record in last_records for name in get_kernel_metrics(record, COSINE_PREFIX)
    )
    if not kernel_names:
        return
    keys = [COSINE_PREFIX + name for name in kernel_names]
    if len(keys) <= _MAX_COSINE_KERNELS:
        charts = [
            build_chart(format_kernel_name(name), draw_curves, histories, [key])
            for name, key in zip(kernel_names, keys, strict=True)
        ]
    else:
        charts = [
            build_chart(f"Mean and range of {len(keys)} kernels", draw_curves, histories, keys),
            build_chart("By kernel, after the last epoch", draw_layer_profile, histories, keys),
        ]
    yield build_element("h2", "Mean |cosine| between filters")
    yield build_element(
        "p",
        "0 is orthogonal. For a kernel with more filters than input dimensions (a 3 x 3 patch has "
        "9 in grayscale and 27 in RGB), the cosines are between its rows.",
    )
    yield from render_legend(groups)
    yield build_element("div", *charts, class_="charts")
    if len(keys) > _MAX_COSINE_KERNELS:
        yield _build_numbered_list("The kernels' names, by number", kernel_names)


def render_dynamics(groups: Sequence[RunGroup]) -> Iterator[Html]:
    """Yields charts of the dynamics for each kernel of `groups`, or a summary of many."""
    histories = _get_dynamics(groups)
    run_dynamics = [run.dynamics for run in list_runs(groups)]
    kernel_names = sort_kernel_names(list_recorded_kernels(run_dynamics))
    if not kernel_names:
        return
    yield build_element("h2", "Training dynamics")
    yield build_element(
        "p",
        "Bands span the minimum to the maximum around the median, or the mean to the maximum for "
        "cosines. Above 90 degrees, the gradients of the penalty and the loss conflict. With "
        "several seeds or kernels, a line is their mean, and its band contains all of them.",
    )
    yield from render_legend(groups)
    names_by_heading = {format_kernel_name(name): [name] for name in kernel_names}
    if len(kernel_names) > _MAX_DYNAMICS_KERNELS:
        names_by_heading = {f"All {len(kernel_names)} kernels": kernel_names}
    for heading, names in names_by_heading.items():
        has_penalty = any(_has_key(histories, f"gradient_angle/{name}") for name in names)
        panels = ALL_PANELS if has_penalty else KERNEL_PANELS
        charts = [
            build_chart(panel.title, draw_dynamics, histories, names, panel) for panel in panels
        ]
        yield build_element("h3", heading)
        yield build_element("div", *charts, class_="charts")

    layer_names = sort_kernel_names(list_recorded_layers(run_dynamics))
    if layer_names:
        keys = [f"mean_cosine/{name}" for name in layer_names]
        title = "Mean |cos| by layer, at the last record"
        chart = build_chart(title, draw_layer_profile, histories, keys)
        yield build_element("h3", "Layers of stacked kernels")
        yield build_element("div", chart, class_="charts")
        yield _build_numbered_list("The layers' names, by number", layer_names)


def _get_histories(groups: Sequence[RunGroup]) -> _SeedHistories:
    return [[run.history for run in group.runs] for group in groups]


def _get_dynamics(groups: Sequence[RunGroup]) -> _SeedHistories:
    return [[run.dynamics for run in group.runs] for group in groups]


def _has_key(histories: _SeedHistories, key: str) -> bool:
    return any(key in record for seeds in histories for history in seeds for record in history)


def _build_numbered_list(summary: str, names: Sequence[str]) -> Html:
    items = build_element("ol", *(build_element("li", name) for name in names))
    return build_element("details", build_element("summary", summary), items)

"""Charts, legends and labels that several sections of the HTML report share."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from matplotlib.figure import Figure

from hopejax.analysis.markup import Html, build_element, build_svg_image
from hopejax.analysis.plot_style import LineStyle
from hopejax.analysis.report_data import RunGroup, RunSummary
from hopejax.models.kernels import get_natural_sort_key
from hopejax.runs.metrics import get_eval_split_name, should_report_top5


def build_chart(title: str, draw_fn: Callable[..., None], *args: Any) -> Html:
    """Builds an HTML figure with the caption `title` and a chart drawn by `draw_fn`.

    `draw_fn` is called as `draw_fn(axes, *args)`.
    """
    figure = Figure(figsize=(3.8, 2.5))
    # The margins are fixed, because a layout engine would double the rendering time.
    draw_fn(figure.add_axes((0.16, 0.18, 0.81, 0.77)), *args)
    image = build_svg_image(figure, f"Chart: {title}")
    return build_element("figure", build_element("figcaption", title), image)


def build_label(name: str, line_style: LineStyle) -> Html:
    """Builds a legend entry: a sample of `line_style`, followed by `name`."""
    color, dashes = line_style
    dash_array = " ".join(str(2 * length) for length in dashes) or "none"
    path = build_element(
        "path", d="M0 2H26", stroke=color, stroke_width=3, stroke_dasharray=dash_array
    )
    sample = build_element("svg", path, width=26, height=4)
    return build_element("span", sample, build_element("bdi", name), class_="run")


def build_run_label(run: RunSummary | RunGroup) -> Html:
    """Builds the legend entry of `run`, which is one run or a group of seeds."""
    return build_label(run.name, run.line_style)


def render_legend(groups: Sequence[RunGroup]) -> Iterator[Html]:
    """Yields the legend of `groups`, unless there is only one."""
    if len(groups) > 1:
        yield build_element("div", *map(build_run_label, groups), class_="legend")


def should_show_top5_error(runs: Sequence[RunSummary]) -> bool:
    """Returns whether all `runs` have enough classes for a top-5 error."""
    return all(should_report_top5(run.metadata.class_names) for run in runs)


def get_split_name(runs: Sequence[RunSummary]) -> str:
    """Returns the evaluation split of `runs`: "test", "validation" or "test or validation"."""
    return " or ".join(sorted({get_eval_split_name(run.metadata.config) for run in runs}))


def sort_kernel_names(names: Iterable[str]) -> list[str]:
    """Deduplicates `names`, and sorts them so that "model_10" follows "model_9"."""
    return sorted(dict.fromkeys(names), key=get_natural_sort_key)


def format_kernel_name(name: str) -> str:
    """Returns `name`, with a built-in name such as "projection_1" as "Projection 1"."""
    return re.sub(r"^projection_(\d+)$", r"Projection \1", name)

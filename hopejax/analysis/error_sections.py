"""The sections of the HTML report that show a run's errors by class and by image."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from hopejax.analysis.markup import (
    Html,
    build_element,
    build_png_image,
    build_table,
    render_long_table,
)
from hopejax.analysis.mistake_images import read_mistake_images
from hopejax.analysis.report_data import RunSummary
from hopejax.analysis.report_elements import build_run_label
from hopejax.data import Dataset
from hopejax.inference.statistics import (
    CLASS_TABLE_HEADER,
    compute_class_metrics,
    format_class_rows,
)
from hopejax.runs.error_analysis import ErrorAnalysis
from hopejax.runs.metrics import list_top_confusions

_MAX_CLASSES = 20
_MAX_CONFUSIONS = 8


def render_confusions(runs: Sequence[RunSummary]) -> Iterator[Html]:
    """Yields a table of the most frequent errors of each of `runs`."""
    runs_with_errors = [run for run in runs if run.confusions]
    if not runs_with_errors:
        return
    max_count = max(run.confusions[0][2] for run in runs_with_errors)
    figures = []
    for run in runs_with_errors:
        children = [_build_confusion_table(run, max_count)]
        if len(runs) > 1:
            children.insert(0, build_element("figcaption", build_run_label(run)))
        figures.append(build_element("figure", *children))
    yield build_element("h2", "Most confused classes")
    yield build_element("div", *figures, class_="charts")


def _build_confusion_table(run: RunSummary, max_count: int) -> Html:
    """Builds a table of the most frequent errors of `run`, with a bar for each count.

    A count of `max_count` has a bar of full width.
    """
    class_names = run.metadata.readable_names
    rows = []
    for true_label, predicted_label, count in run.confusions[:_MAX_CONFUSIONS]:
        style = f"width: {4 * count / max_count:.2f}rem; background: {run.line_style.color}"
        bar = build_element("span", class_="bar", style=style)
        count_cell = build_element("span", bar, count, class_="count")
        rows.append([class_names[true_label], class_names[predicted_label], count_cell])
    return build_table(["True class", "Predicted class", "Images"], rows)


def render_error_analyses(runs: Sequence[RunSummary], images: bool | Dataset) -> Iterator[Html]:
    """Yields the error analysis of each of `runs`. `images` is as in `write_report`."""
    if any(run.error_analysis for run in runs):
        yield build_element("h2", "Error analysis")
    for run in runs:
        if run.error_analysis is None:
            continue
        thumbnails = {}
        if images:
            dataset = images if isinstance(images, Dataset) else None
            thumbnails = read_mistake_images(run.directory, run.error_analysis, dataset)
        class_names = run.metadata.readable_names
        elements = render_error_analysis(run.error_analysis, class_names, thumbnails)
        if len(runs) == 1:
            yield from elements
        else:
            summary = build_element("summary", build_run_label(run))
            yield build_element("details", summary, *elements)


def render_error_analysis(
    analysis: ErrorAnalysis, class_names: Sequence[str], thumbnails: Mapping[int, np.ndarray]
) -> Iterator[Html]:
    """Yields the HTML elements that show `analysis`, whose labels index `class_names`.

    `thumbnails` has the images to embed, by the index of their mistake.
    """
    yield from _render_confusion_matrix(analysis.confusion_counts, class_names)
    yield from _render_class_metrics(analysis.confusion_counts, class_names)
    yield from _render_mistakes(analysis, class_names, thumbnails)


def _render_confusion_matrix(
    confusion_counts: np.ndarray, class_names: Sequence[str]
) -> Iterator[Html]:
    """Yields the confusion matrix of at most `_MAX_CLASSES` classes, with its description.

    If there are more classes, it has those of the most frequent errors, and one column for the
    rest.
    """
    description = "Rows are true classes, and columns are predicted classes."
    shown_labels = list(range(len(class_names)))
    column_names = list(class_names)
    if len(class_names) > _MAX_CLASSES:
        confused_labels = [
            label for row in list_top_confusions(confusion_counts) for label in row[:2]
        ]
        shown_labels = list(dict.fromkeys(confused_labels))[:_MAX_CLASSES]
        column_names = [*(class_names[label] for label in shown_labels), "(all others)"]
        description += f" Of {len(class_names):,} classes, these have the most frequent errors."
    if not shown_labels:
        return

    # The last row and column collect the classes that are not shown.
    indices = np.full(len(class_names), len(shown_labels))
    indices[shown_labels] = range(len(shown_labels))
    matrix = np.zeros((len(shown_labels) + 1,) * 2, int)
    labels, predictions, counts = confusion_counts.T
    np.add.at(matrix, (indices[labels], indices[predictions]), counts)

    header = [_build_class_header(name, "col") for name in ("", *column_names)]
    rows = [build_element("tr", *header)]
    for row_index, label in enumerate(shown_labels):
        row = matrix[row_index, : len(column_names)]
        cells = [
            _build_count_cell(count, row.sum(), is_correct=column_index == row_index)
            for column_index, count in enumerate(row)
        ]
        rows.append(build_element("tr", _build_class_header(class_names[label], "row"), *cells))
    yield build_element("h3", "Confusion matrix")
    yield build_element("p", description)
    yield build_element("div", build_element("table", *rows, class_="confusion"), class_="scroll")


def _build_class_header(name: str, scope: str) -> Html:
    return build_element("th", build_element("bdi", name), scope=scope, title=name)


def _build_count_cell(count: int, row_total: int, is_correct: bool) -> Html:
    if not count:
        return build_element("td")
    color = "9 105 218" if is_correct else "207 34 46"
    opacity = 0.6 * math.sqrt(count / row_total)  # The root keeps rare errors visible.
    return build_element("td", count, style=f"background: rgb({color} / {opacity:.2f})")


def _render_class_metrics(
    confusion_counts: np.ndarray, class_names: Sequence[str]
) -> Iterator[Html]:
    rows = format_class_rows(compute_class_metrics(confusion_counts, class_names))
    yield build_element("h3", "Precision and recall")
    yield build_element("p", "The lowest recall is first.")
    yield from render_long_table(CLASS_TABLE_HEADER, rows, "classes")


def _render_mistakes(
    analysis: ErrorAnalysis, class_names: Sequence[str], thumbnails: Mapping[int, np.ndarray]
) -> Iterator[Html]:
    figures = []
    for index, (label, prediction) in enumerate(analysis.mistake_classes):
        confidence = analysis.mistake_confidences[index]
        caption = build_element(
            "figcaption",
            build_element("div", "True: ", build_element("bdi", class_names[label])),
            build_element("div", "Predicted: ", build_element("bdi", class_names[prediction])),
            build_element("div", f"Confidence: {confidence:.1%}"),
            build_element("small", analysis.mistake_locations[index]),
        )
        image = Html()
        if index in thumbnails:
            image = build_png_image(thumbnails[index], "Misclassified image", css_class="mistake")
        figures.append(build_element("figure", image, caption))
    if figures:
        yield build_element("h3", "Most confident mistakes")
        hint = "" if thumbnails else " To embed them, run hopejax report with --images."
        yield build_element("p", "Check these images for wrong labels.", hint)
        yield build_element("div", *figures, class_="mistakes")

import re

import numpy as np
import pytest
from scipy.stats.contingency import crosstab

from hopejax.analysis.error_sections import render_error_analysis
from hopejax.runs.error_analysis import ErrorAnalysis


def render_predictions(labels, predictions, class_count):
    pairs, counts = np.unique([labels, predictions], axis=1, return_counts=True)
    confusion_counts = np.vstack([pairs, counts]).T[np.argsort(-counts)]
    analysis = ErrorAnalysis(1, 0, confusion_counts, *[np.zeros(0)] * 4)
    return "".join(
        render_error_analysis(analysis, [str(label) for label in range(class_count)], {})
    )


def parse_confusion_matrix(page):
    """Returns the labels of the rows, and the counts."""
    rows = re.findall(r'scope="row" title="(\d+)"(.*?)</tr>', page)
    cells = [re.findall(r"<td[^>]*>(\d*)</td>", markup) for _, markup in rows]
    return [int(label) for label, _ in rows], [[int(x or 0) for x in row] for row in cells]


@pytest.mark.parametrize("class_count", [2, 20, 21, 1000])
def test_render_error_analysis_shows_counts_of_scipy(class_count):
    rng = np.random.default_rng(class_count)
    labels, guesses = rng.integers(0, class_count, (2, 10_000))
    predictions = np.where(rng.random(len(labels)) < 0.7, labels, guesses)
    page = render_predictions(labels, predictions, class_count)
    shown_labels, actual = parse_confusion_matrix(page)

    matrix = crosstab(labels, predictions, levels=[range(class_count)] * 2).count
    expected = matrix[np.ix_(shown_labels, shown_labels)]
    if class_count > 20:
        expected = np.column_stack([expected, matrix[shown_labels].sum(1) - expected.sum(1)])
        error_counts = matrix - np.diag(matrix.diagonal())
        assert error_counts[shown_labels[0], shown_labels[1]] == error_counts.max()
    assert min(class_count, 10) <= len(shown_labels) <= 20
    np.testing.assert_array_equal(actual, expected)
    assert len(re.findall(r"<tr><td>", page)) == class_count  # Each class has a row of metrics.


def test_render_error_analysis_with_many_classes_and_no_errors_has_only_metrics():
    page = render_predictions(range(30), range(30), 30)
    assert re.findall("<h3>(.*?)</h3>", page) == ["Precision and recall"]

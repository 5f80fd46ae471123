import numpy as np
import pytest
from scipy import stats

from hopejax.inference.statistics import (
    ClassMetrics,
    compute_class_metrics,
    compute_error_interval,
    format_class_rows,
)


@pytest.mark.parametrize("image_count", [1, 7, 300, 50_000])
def test_compute_error_interval_matches_scipy_and_contains_error(image_count):
    for error_count in {0, 1, image_count // 3, image_count}:
        error = 100 * error_count / image_count
        lower, upper = compute_error_interval(error, image_count)
        expected = stats.binomtest(error_count, image_count).proportion_ci(method="wilson")
        assert (lower, upper) == pytest.approx(100 * np.array(expected), abs=1e-9)
        assert 0 <= lower <= error <= upper <= 100


@pytest.mark.parametrize("class_count", [2, 10, 1000])
def test_compute_class_metrics_on_random_predictions_matches_definitions(class_count):
    rng = np.random.default_rng(class_count)
    labels, guesses = rng.integers(0, class_count, (2, 200))
    predictions = np.where(rng.random(200) < 0.5, labels, guesses)
    pairs, counts = np.unique([labels, predictions], axis=1, return_counts=True)
    classes = compute_class_metrics(np.vstack([pairs, counts]).T, range(class_count))

    assert [entry.name for entry in classes] == sorted({*labels, *predictions})
    for label, image_count, precision, recall in classes:
        assert image_count == np.sum(labels == label)
        for actual, others in (
            (precision, labels[predictions == label]),
            (recall, predictions[labels == label]),
        ):
            assert actual == (
                pytest.approx(100 * np.mean(others == label)) if len(others) else None
            )


def test_format_class_rows_sorts_by_recall_with_undefined_last():
    classes = [
        ClassMetrics("no images", 0, 0.0, None),
        ClassMetrics("frequent", 1200, 75.0, 50.0),
        ClassMetrics("never predicted", 3, None, 0.0),
    ]
    assert format_class_rows(classes) == [
        ("never predicted", "0.0%", "n/a", "3"),
        ("frequent", "50.0%", "75.0%", "1,200"),
        ("no images", "n/a", "0.0%", "0"),
    ]

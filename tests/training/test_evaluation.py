from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special

from hopejax.data import ArraySplit
from hopejax.runs.train_state import InferenceState
from hopejax.training.distributed import DeviceMesh
from hopejax.training.evaluation import Evaluator
from tests.helpers.runs import create_tiny_config

pytestmark = pytest.mark.slow


def evaluate_logits(logits, labels, batch_size=8):
    """Evaluates a stub network that uses an image's only pixel as the row index into `logits`."""
    adapter = SimpleNamespace(
        image_shape=(1, 1, 1),
        predict=lambda variables, images: variables["params"][images.astype(int).ravel()],
    )
    images = np.arange(len(labels), dtype=np.uint8).reshape(-1, 1, 1, 1)
    config = create_tiny_config(batch_size=batch_size)
    evaluator = Evaluator(adapter, ArraySplit(images, np.int32(labels)), DeviceMesh(), config)
    return evaluator(InferenceState(logits, {}, {"mean": 0, "deviation": 1}))


@pytest.mark.parametrize(
    ("image_count", "class_count", "batch_size"), [(13, 9, 8), (3, 3, 50), (101, 12, 7)]
)
def test_evaluator_tied_logits_matches_stable_sort(image_count, class_count, batch_size):
    rng = np.random.RandomState(image_count)
    logits = rng.randint(0, 4, (image_count, class_count)).astype(np.float32)
    labels = rng.randint(0, class_count, image_count)
    metrics = evaluate_logits(logits, labels, batch_size)

    ranking = np.argsort(-logits, axis=1, kind="stable")
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(image_count), labels]
    is_top5_error = (ranking[:, :5] != labels[:, None]).all(1)
    assert metrics.test_count == image_count
    assert metrics.test_error == pytest.approx(100 * np.mean(ranking[:, 0] != labels))
    assert metrics.test_top5_error == pytest.approx(100 * is_top5_error.mean())
    assert metrics.test_loss == pytest.approx(losses.mean(), rel=1e-5)
    counts = {(label, prediction): count for label, prediction, count in metrics.confusion_counts}
    assert counts == Counter(zip(labels, ranking[:, 0], strict=True))
    assert list(counts.values()) == sorted(counts.values(), reverse=True)

    indices, classes, confidences = metrics.mistakes
    is_wrong = ranking[:, 0] != labels
    expected_confidences = special.softmax(logits, axis=1).max(1)
    assert is_wrong[indices].all()
    np.testing.assert_array_equal(classes.T, [labels[indices], ranking[indices, 0]])
    assert confidences == pytest.approx(expected_confidences[indices])
    assert confidences == pytest.approx(np.sort(expected_confidences[is_wrong])[::-1][:12])


def test_evaluator_saturated_confidences_orders_mistakes_by_loss():
    logits = np.float32([[0, 50], [0, 90], [90, 0], [0, 70]])
    assert evaluate_logits(logits, [0, 0, 0, 0]).mistakes.indices.tolist() == [1, 3, 0]


def test_evaluator_nan_logits_counts_errors():
    assert evaluate_logits(np.full((4, 6), np.nan), [0, 1, 2, 3])[:2] == (100, 100)

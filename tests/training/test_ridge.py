import numpy as np
import pytest
from scipy.special import softmax

from hopejax.training.ridge import fit_ridge_classifier


def sample_features(labels, seed=0, separation=1.0):
    """Samples Gaussian classes whose features have very different means and scales."""
    means = separation * np.random.default_rng(0).standard_normal((3, 12))
    noise = np.random.default_rng(seed).standard_normal((len(labels), 12))
    return np.float32((means[labels] + noise) * np.geomspace(1, 4, 12) + 30)


def compute_logits(layer, features):
    return features @ layer["kernel"] + layer["bias"]


def test_fit_ridge_classifier_with_integer_weights_matches_least_squares_on_repeated_examples():
    labels = np.arange(30) % 3
    features = sample_features(labels)
    class_weights = np.array([1, 3, 2])
    logits = compute_logits(fit_ridge_classifier(features, labels, class_weights), features)

    repeated = np.float64(features).repeat(class_weights[labels], 0)
    stddev = np.sqrt(repeated.var(0) + 0.01 * repeated.var(0).mean())
    design = np.column_stack([(features - repeated.mean(0)) / stddev, np.ones(30)])
    system = np.vstack([design.repeat(class_weights[labels], 0), 12**0.5 * np.eye(12, 13)])
    targets = np.vstack([np.eye(3)[labels].repeat(class_weights[labels], 0), np.zeros((12, 3))])
    scores = design @ np.linalg.lstsq(system, targets)[0]
    np.testing.assert_allclose(logits / logits.sum(1, keepdims=True), scores, atol=1e-4)


def test_fit_ridge_classifier_on_overlapping_classes_has_calibrated_confidence():
    labels = np.arange(3000) % 3
    # With so few examples, the confidence that fits the training predictions is far too high.
    layer = fit_ridge_classifier(sample_features(labels[:45], 1, 0.4), labels[:45], np.ones(3))
    probabilities = softmax(compute_logits(layer, sample_features(labels, 2, 0.4)), 1)
    accuracy = np.mean(probabilities.argmax(1) == labels)
    assert 0.5 < accuracy < 0.9
    assert probabilities.max(1).mean() == pytest.approx(accuracy, abs=0.08)


@pytest.mark.parametrize("labels", [[0], [0, 1], [1, 1, 1], [0, 0, 2]])
@pytest.mark.parametrize("is_constant", [False, True])
def test_fit_ridge_classifier_on_degenerate_data_is_finite(labels, is_constant):
    features = sample_features(np.array(labels)) * (not is_constant)
    layer = fit_ridge_classifier(features, np.array(labels), np.ones(3))
    assert np.isfinite(compute_logits(layer, features)).all()

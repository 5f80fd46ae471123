"""Fits a linear classifier to frozen features in closed form, by ridge regression."""

import numpy as np
import scipy

_VARIANCE_FLOOR = 0.01  # Relative to the mean variance. It limits the scale of sparse features.
_MAX_CALIBRATION_EXAMPLES = 2048
_LOGIT_SCALE_BOUNDS = (1, 1000)


def fit_ridge_classifier(
    features: np.ndarray, labels: np.ndarray, class_weights: np.ndarray
) -> dict[str, np.ndarray]:
    """Regresses one-hot labels on standardized features, and scales the outputs to logits.

    The L2 coefficient is the number of features, which is the mean squared norm of a standardized
    example. The logits' scale minimizes the cross-entropy of the leave-one-out predictions.

    Args:
        features: Float32 features (N, F).
        labels: Class indices (N,).
        class_weights: The weight of an example of each class, with a mean of about 1 over `labels`.

    Returns:
        The float32 "kernel" (F, classes) and "bias" (classes,), for unstandardized features.

    Examples:
        >>> features = np.float32([[0, 1], [1, 1], [8, 1], [9, 1]])
        >>> layer = fit_ridge_classifier(features, np.array([0, 0, 1, 1]), np.ones(2))
        >>> (features @ layer["kernel"] + layer["bias"]).argmax(1).tolist()
        [0, 0, 1, 1]
    """
    example_count, feature_count = features.shape
    weights = class_weights[labels].astype(np.float32)
    total_weight = weights.sum()
    mean = weights @ features / total_weight
    # The rows are scaled by the roots of their weights, so that ordinary products are weighted.
    roots = np.sqrt(weights)
    inputs = features - mean
    inputs *= roots[:, None]
    variance = np.einsum("nf,nf->f", inputs, inputs) / total_weight
    stddev = np.sqrt(variance + (_VARIANCE_FLOOR * variance.mean() or 1))
    inputs /= stddev

    shape = (len(class_weights), example_count)
    targets = scipy.sparse.csr_array((roots, (labels, np.arange(example_count))), shape)
    priors = targets @ roots / total_weight
    gram_factor = scipy.linalg.cho_factor(inputs.T @ inputs + feature_count * np.eye(feature_count))
    coefficients = scipy.linalg.cho_solve(gram_factor, (targets @ inputs).T)
    kernel = coefficients / stddev[:, None]
    bias = priors - mean @ kernel

    sample = np.random.RandomState(0).permutation(example_count)[:_MAX_CALIBRATION_EXAMPLES]
    leverages = (inputs[sample].T * scipy.linalg.cho_solve(gram_factor, inputs[sample].T)).sum(0)
    leverages += weights[sample] / total_weight  # the bias's term
    one_hot = labels[sample, None] == np.arange(len(class_weights))
    residuals = one_hot - (features[sample] @ kernel + bias)
    held_out_scores = one_hot - residuals / np.maximum(1 - leverages, 1e-6)[:, None]
    scale = _fit_logit_scale(held_out_scores, one_hot, weights[sample])
    return {"kernel": np.float32(scale * kernel), "bias": np.float32(scale * bias)}


def _fit_logit_scale(scores: np.ndarray, one_hot: np.ndarray, weights: np.ndarray) -> float:
    """Returns the factor on `scores` (N, classes) that minimizes their weighted cross-entropy.

    `one_hot` holds the labels, and `weights` (N,) the weight of each example.
    """
    # As in Platt scaling, smoothing keeps the scale finite if no example is misclassified.
    smoothing = 1 / len(scores)
    targets = (1 - smoothing) * one_hot + smoothing / one_hot.shape[1]

    def compute_loss(scale: float) -> float:
        return -weights @ (targets * scipy.special.log_softmax(scale * scores, 1)).sum(1)

    return scipy.optimize.minimize_scalar(compute_loss, bounds=_LOGIT_SCALE_BOUNDS).x

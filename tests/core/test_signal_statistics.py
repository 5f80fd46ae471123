import jax
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import hopejax


@pytest.mark.parametrize(
    "strides, padding", [((1, 1), "SAME"), ((2, 2), "SAME"), ((2, 1), ((1, 1), (0, 2)))]
)
def test_signal_stats_with_strides_and_padding_matches_convolution(strides, padding, normal):
    images = normal(9, 6, 7, 2).cumsum(1) + 3
    kernel = normal(3, 2, 2, 4)

    def compute_outputs(filters):
        layout = "NHWC", "HWIO", "NHWC"
        filters = np.float32(filters).reshape(3, 2, 2, -1)
        features = jax.lax.conv_general_dilated(
            images, filters, strides, padding, dimension_numbers=layout
        )
        return np.asarray(features, np.float64).reshape(-1, features.shape[-1])

    stats = hopejax.signal_stats(kernel, images, strides=strides, padding=padding)
    correlations = np.abs(np.corrcoef(compute_outputs(kernel).T))
    assert_allclose(stats.correlations, correlations, atol=1e-5)
    pairs = correlations[np.triu_indices(4, 1)]
    covariance = np.cov(compute_outputs(np.eye(12)).T, ddof=0)
    retained_variance = compute_outputs(scipy.linalg.orth(kernel.reshape(12, 4))).var(0).sum()
    pca_variance = np.linalg.eigvalsh(covariance)[-4:].sum()
    fractions = np.array([retained_variance, pca_variance]) / covariance.trace()
    assert_allclose(stats[:5], [pairs.mean(), pairs.max(), *fractions, 4 / 12], rtol=1e-4)


def test_signal_stats_with_duplicate_and_zero_filters_depends_on_span(normal):
    inputs = normal(200, 6) @ normal(6, 6)
    principal = np.linalg.eigh(np.cov(inputs.T))[1][:, -2:]
    pca_stats = hopejax.signal_stats(principal, inputs)
    assert pca_stats.max_correlation < 1e-6
    assert pca_stats.variance_kept == pytest.approx(pca_stats.pca_variance_kept)
    degenerate = hopejax.signal_stats(principal @ [[1, 2, 0, 0], [0, 0, 1e-9, 0]], inputs)
    assert degenerate.variance_kept == pytest.approx(pca_stats.variance_kept)
    assert_allclose(degenerate.correlations[0], [1, 1, 0, 0], atol=1e-6)
    with pytest.raises(ValueError, match="must have nonzero variance"):
        hopejax.signal_stats(principal, inputs[:1])


@pytest.mark.parametrize(
    "options, message",
    [
        ({"strides": 1.5}, "strides must be a positive integer"),
        ({"padding": 1}, "a pair"),
        ({"padding": "VALID"}, "smaller"),
    ],
)
def test_signal_stats_with_invalid_strides_or_padding_raises(options, message, normal):
    with pytest.raises(ValueError, match=message):
        hopejax.signal_stats(normal(3, 3, 2, 4), normal(5, 2, 2, 2), **options)

"""Tests fitting on data from a known distribution."""

import itertools

import numpy as np
import pytest
from scipy import linalg, optimize

from hopejax import fit_mixture
from hopejax.unsupervised.fitting import fit_patch_layer
from tests.helpers.mixtures import create_random_model, normalize_rows, sample_vectors
from tests.helpers.patches import extract_normalized_patches

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(3))
def test_fit_mixture_on_synthetic_data_recovers_subspace_and_components(seed):
    true_model = create_random_model((24,), 6, np.array([40, 60, 80, 150, 400]), seed)
    x = sample_vectors(true_model, 6000, noise=0.02, seed=seed)
    model = fit_mixture(x, 5, 6, seed=seed)
    assert linalg.subspace_angles(model.projection, true_model.projection).max() < 0.03
    np.testing.assert_allclose(model.projection.T @ model.projection, np.eye(6), atol=2e-3)
    actual = np.asarray(model.projection @ model.means).T
    expected = (true_model.projection @ true_model.means).T
    _, permutation = optimize.linear_sum_assignment(
        normalize_rows(expected) @ normalize_rows(actual).T, maximize=True
    )
    assert (normalize_rows(expected) * normalize_rows(actual[permutation])).sum(1).min() > 0.999
    kappas = [np.linalg.norm(means, axis=1) for means in (actual[permutation], expected)]
    np.testing.assert_allclose(*kappas, rtol=0.1)
    np.testing.assert_allclose(
        np.exp(model.log_weights[permutation]), np.exp(true_model.log_weights), atol=0.02
    )
    np.testing.assert_allclose(model.noise_variance, 0.02**2, rtol=0.1)
    np.testing.assert_allclose(np.mean(model.features(x) > 0), 0.05, atol=0.003)


def test_fit_mixture_with_learned_projection_prefers_clusters_to_noise():
    """A noise direction and a clustered direction have equal variance, so PCA mixes them."""
    rng = np.random.default_rng(0)
    corners = np.array(list(itertools.product([-1, 1], [-0.7, 0.7], [-0.4, 0.4])))
    signal = corners[rng.integers(8, size=4000)] + 0.03 * rng.normal(size=(4000, 3))
    x = np.column_stack([signal, 0.43 * rng.normal(size=4000), 0.01 * rng.normal(size=4000)])
    pca = fit_mixture(x, 8, 3, noise_variance=0.1, learning_rate=0)
    hope = fit_mixture(x, 8, 3, noise_variance=0.1, learning_rate=0.02)
    assert linalg.subspace_angles(pca.projection, np.eye(5, 3)).max() > 0.25
    assert linalg.subspace_angles(hope.projection, np.eye(5, 3)).max() < 0.05
    assert hope.log_likelihood(x).mean() > pca.log_likelihood(x).mean() + 0.5


def test_fit_mixture_with_duplicate_low_rank_vectors_is_finite():
    x = np.repeat(np.eye(3, 24), 2000, axis=0)
    x[::7] = 0
    model = fit_mixture(x, 5, 6)
    assert all(np.isfinite(field).all() for field in model)
    np.testing.assert_array_equal(np.isnan(model.log_likelihood(x)), ~x.any(1))


@pytest.mark.parametrize("method", ["kmeans", "spherical_kmeans"])
def test_fit_patch_layer_with_kmeans_converges_to_cluster_means(method):
    rng = np.random.default_rng(0)
    images = rng.normal(size=(4, 2, 2, 2))[np.arange(3000) % 4]
    images += 0.3 * rng.normal(size=images.shape)
    basis, kernel, bias = map(np.asarray, fit_patch_layer(method, images, (2, 2, 2, 8), 4, 0.3, 0))
    centers = (basis.reshape(8, 8) @ kernel).T
    x = extract_normalized_patches(images, (2, 2))[0][:, 0, 0]
    nearest = np.linalg.norm(x[:, None] - centers, axis=2).argmin(1)
    means = np.stack([x[nearest == k].mean(0) for k in range(4)])
    np.testing.assert_allclose(
        centers, means if method == "kmeans" else normalize_rows(means), atol=0.01
    )
    np.testing.assert_array_equal((x @ centers.T + bias).argmax(1), nearest)
    np.testing.assert_allclose((x @ centers.T + bias > 0).mean(), 0.3, atol=0.01)


@pytest.mark.parametrize(
    ("shape", "overrides", "message"),
    [
        ((50,), {}, r"must be non-empty vectors \(N, D\)"),
        ((0, 4), {}, "got shape"),
        ((50, 4), {"dimensions": 5}, r"dimensions must be in \[2, 4\] .* got 5"),
        ((50, 4), {"dimensions": 1}, r"dimensions must be in \[2, 4\] .* got 1"),
        ((50, 4), {"components": 51}, "at least 51 nonzero vectors, got 50"),
        ((50, 4), {"components": 10**6}, r"components must be in \[1, 16384\]"),
        ((3, 9000), {}, "at most 8,192 values"),
        ((50, 4), {"active": 0}, r"active must be in \(0, 1\]"),
        ((50, 4), {"noise_variance": np.nan}, "noise_variance must be"),
        ((50, 4), {"fill_value": np.nan}, "finite"),
        ((50, 4), {"fill_value": 0}, "nonzero vectors, got 0"),
        ((5, 8, 8, 1), {"patch": (3, 3), "fill_value": 9}, "non-constant patches, got 0"),
        ((5, 8, 8, 1), {"patch": 3}, "a height and a width"),
        ((5, 8, 8), {"patch": (3, 3)}, r"\(N, H, W, C\)"),
        ((5, 1, 8, 8), {"patch": (3, 3)}, "at least 3 x 3"),
    ],
)
def test_fit_mixture_with_invalid_arguments_raises(shape, overrides, message):
    arguments = {"components": 2, "dimensions": 2} | overrides
    with pytest.raises(ValueError, match=message):
        fit_mixture(np.full(shape, arguments.pop("fill_value", 1.0)), **arguments)

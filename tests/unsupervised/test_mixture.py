"""Tests the fitted model against SciPy and the HOPE layers."""

import pickle

import jax
import numpy as np
import pytest
import scipy.sparse
from scipy import linalg, special, stats

import hopejax
from tests.helpers.mixtures import (
    create_random_model,
    get_components,
    normalize_rows,
    sample_vectors,
)
from tests.helpers.patches import extract_normalized_patches

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("size", "dimensions", "kappas"),
    [(5, 2, [0.01, 3, 50]), (20, 20, [1, 60]), (36, 20, [13, 1e4]), (600, 500, [300, 2e4])],
)
def test_log_likelihood_matches_scipy(size, dimensions, kappas):
    model = create_random_model((size,), dimensions, np.array(kappas))
    x = sample_vectors(model, 50, noise=0.05)
    basis = model.projection.astype(np.float64)
    log_densities = [
        component.logpdf(normalize_rows(x @ basis)) for component in get_components(model)
    ]
    expected = special.logsumexp(np.stack(log_densities, 1) + model.log_weights, 1)
    expected += stats.norm(0, 0.1).logpdf(x @ linalg.null_space(basis.T)).sum(1)
    actual = model.log_likelihood(x * np.geomspace(1e-6, 1e6, 50)[:, None])
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4 + 5e-7 * max(kappas))


def test_layer_params_in_hope_dense_reproduce_features():
    model = create_random_model((12,), 4, np.array([5, 9, 20]))
    x = sample_vectors(model, 30, 0.1).reshape(5, 6, 12)
    expected = np.asarray(model.features(x))
    kappas = np.linalg.norm(model.means, axis=0)
    peaks = np.array([component.logpdf(component.mu) for component in get_components(model)])
    phi = model.log_weights + peaks - kappas + x @ model.projection @ model.means
    np.testing.assert_allclose(expected, np.maximum(phi - model.threshold, 0), atol=1e-4)
    assert 0.2 < (expected > 0).mean() < 0.9
    outputs = hopejax.HopeDense(3, 4).apply({"params": model.layer_params(7)}, 7 * x)
    np.testing.assert_allclose(np.maximum(outputs, 0), expected, atol=1e-4)


def test_layer_params_in_hope_conv_reproduce_patch_and_pooled_features():
    model = create_random_model((3, 2, 3), 5, np.array([4, 6, 8, 10]))
    images = np.random.default_rng(0).integers(0, 256, (3, 7, 7, 3), np.uint8)
    images[0, :4] = 77
    patches, norms = extract_normalized_patches(images, (3, 2))
    vector_model = model._replace(projection=model.projection.reshape(18, 5))
    features = np.asarray(model.features(images))
    assert features.shape == (3, 5, 6, 4) and (features > 0).any()
    np.testing.assert_allclose(features, vector_model.features(patches), atol=1e-4)
    np.testing.assert_allclose(
        model.log_likelihood(images), vector_model.log_likelihood(patches), 1e-4
    )

    layer = hopejax.HopeConv(4, 5, (3, 2), model_kernel_size=(1, 1))
    params = model.layer_params(norms[1, 2, 3, 0])
    outputs = layer.apply({"params": params}, images.astype(np.float32))
    np.testing.assert_allclose(np.maximum(outputs[1, 3, 3], 0), features[1, 2, 3], atol=1e-4)

    rows = (slice(3), slice(2, 5))
    columns = (slice(3), slice(3, 6))
    sums = [features[:, y, x].sum((1, 2)) for y in rows for x in columns]
    np.testing.assert_allclose(model.pooled_features(images), np.hstack(sums), atol=1e-3)


@pytest.mark.parametrize("intensity", [0.1, 1 / 3, 254, -1e7])
def test_mixture_with_constant_patch_treats_rounding_error_as_zero(intensity):
    model = create_random_model((6, 6, 1), 5, np.array([4, 6]))
    assert np.isnan(model.log_likelihood(np.full((6, 6, 1), intensity, np.float32))).all()


def test_mixture_after_pickling_has_gradient_of_finite_differences():
    model = pickle.loads(pickle.dumps(create_random_model((6,), 3, np.array([2, 5]))))
    x = sample_vectors(model, 40, 0.1)

    def compute_score(model):
        return model.log_likelihood(x).mean()

    gradient = jax.jit(jax.grad(compute_score))(model).means
    step = 0.01 * np.eye(3, 2, dtype=np.float32)
    upper = compute_score(model._replace(means=model.means + step))
    lower = compute_score(model._replace(means=model.means - step))
    np.testing.assert_allclose((upper - lower) / 2, (gradient * step).sum(), rtol=0.01, atol=1e-6)


def test_mixture_with_wrong_input_shape_raises():
    vector_model = create_random_model((4,), 2, np.array([3]))
    patch_model = create_random_model((3, 3, 1), 2, np.array([3]))
    for method, shape in [
        (vector_model.features, (5, 3)),
        (vector_model.pooled_features, (1, 3, 3, 4)),
        (patch_model.log_likelihood, (2, 2, 5, 1)),
        (patch_model.features, (2, 5, 5)),
    ]:
        with pytest.raises(ValueError, match=r"must be real|requires a model fitted with patch"):
            method(np.ones(shape))


def test_mixture_with_sparse_matrix_raises_with_its_shape():
    matrix = scipy.sparse.csr_array(np.eye(20, 6))
    model = hopejax.HopeMixture(np.eye(6, 2), np.eye(2), np.zeros(2), 1.0, 0.0, 1.0)
    for function in (
        lambda inputs: hopejax.fit_mixture(inputs, 2, 2),
        lambda inputs: hopejax.signal_stats(model.projection, inputs),
        model.features,
    ):
        with pytest.raises(TypeError, match=r"sparse csr_array of shape \(20, 6\)"):
            function(matrix)

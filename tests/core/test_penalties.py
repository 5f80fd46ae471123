import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from hopejax import filter_correlations, orthogonal_penalty, orthogonal_penalty_grad
from hopejax.penalty import PENALTIES
from tests.helpers import reference


def test_orthogonal_penalty_of_opposite_filters_is_one_with_zero_gradient():
    kernel = jnp.array([[1, -1], [0, 0]])
    assert orthogonal_penalty(kernel) == pytest.approx(1)
    assert_allclose(orthogonal_penalty_grad(kernel), 0, atol=1e-6)


@pytest.mark.parametrize("shape", [(6, 4), (3, 2, 5), (3, 3, 2, 4), (2, 2, 2, 3, 4), (3, 3, 3, 64)])
def test_orthogonal_penalty_matches_pairwise_reference(shape, normal):
    kernel = normal(*shape)
    assert filter_correlations(kernel).shape == (shape[-1], shape[-1])
    assert_allclose(filter_correlations(kernel), reference.compute_correlations(kernel), atol=1e-6)
    assert_allclose(orthogonal_penalty(kernel), reference.compute_penalty(kernel), rtol=1e-5)
    assert_allclose(orthogonal_penalty_grad(kernel), reference.compute_gradient(kernel), atol=1e-5)


def test_orthogonal_penalty_autodiff_matches_closed_form(normal):
    kernel = normal(3, 3, 2, 4)
    assert_array_equal(jax.grad(orthogonal_penalty)(kernel), orthogonal_penalty_grad(kernel))


def compute_gram_error(u):
    return u.T @ u - np.eye(u.shape[1])


NUMPY_PENALTIES = {
    "hope": reference.compute_penalty,
    "soft_orthogonality": lambda u: np.linalg.norm(compute_gram_error(u), "fro") ** 2,
    "mutual_coherence": lambda u: np.triu(reference.compute_correlations(u), 1).max(),
    "srip": lambda u: np.linalg.norm(compute_gram_error(u), 2),
    # For a dense layer, this equals soft orthogonality.
    "operator": lambda u: np.linalg.norm(compute_gram_error(u), "fro") ** 2,
}


@pytest.mark.parametrize("name", PENALTIES)
@pytest.mark.parametrize("scale", [0.3, 1.0])  # SRIP's extreme eigenvalue is negative, positive.
def test_penalties_in_float64_match_numpy_and_finite_differences(name, scale, normal):
    reference_fn = NUMPY_PENALTIES[name]
    kernel = scale * normal(6, 4).astype("float64")
    deltas = 1e-6 * np.eye(24).reshape(24, 6, 4)
    slopes = [
        (reference_fn(kernel + delta) - reference_fn(kernel - delta)) / 2e-6 for delta in deltas
    ]
    with jax.enable_x64():
        value, gradient = jax.value_and_grad(PENALTIES[name])(kernel)
    assert_allclose(value, reference_fn(kernel), rtol=1e-12)
    assert_allclose(np.ravel(gradient), slopes, atol=1e-6)


@pytest.mark.parametrize(
    "kernel",
    [
        np.eye(6, 4),
        [[1, 3], [2, 0], [3, -1]],
        [[np.cos(0.3), -np.sin(0.3)], [np.sin(0.3), np.cos(0.3)]],
        functools.reduce(np.kron, [[[1, 1], [1, -1]]] * 5) / np.sqrt(32),
    ],
)
def test_orthogonal_penalty_of_orthogonal_filters_has_zero_gradient(kernel):
    kernel = np.float32(kernel)
    assert orthogonal_penalty(kernel) == 0
    assert not orthogonal_penalty_grad(kernel).any()


@pytest.mark.parametrize("name", PENALTIES)
def test_penalty_gradient_is_zero_at_orthonormal_and_finite_at_zero(name):
    function = jax.value_and_grad(PENALTIES[name])
    value, gradient = function(jnp.eye(6, 4))
    assert value == 0
    assert not gradient.any()
    assert all(np.isfinite(part).all() for part in function(jnp.zeros((6, 4))))


def test_orthogonal_penalty_with_zero_filter_ignores_it(normal):
    kernel = normal(6, 4)
    kernel[:, 0] = 0
    gradient = orthogonal_penalty_grad(kernel)
    assert_allclose(orthogonal_penalty(kernel), reference.compute_penalty(kernel[:, 1:]), rtol=1e-5)
    assert_allclose(gradient[:, 1:], reference.compute_gradient(kernel[:, 1:]), atol=1e-6)
    assert not gradient[:, 0].any()


def test_orthogonal_penalty_of_single_filter_is_zero(normal):
    kernel = normal(6, 1)
    assert orthogonal_penalty(kernel) == 0
    assert not orthogonal_penalty_grad(kernel).any()


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 2**16),
    order=st.permutations(range(4)),
    signs=st.lists(st.sampled_from([-1, 1]), min_size=4, max_size=4),
    powers=st.lists(st.sampled_from([-25, -20, -3, 0, 1, 20, 25]), min_size=4, max_size=4),
)
def test_orthogonal_penalty_is_invariant_to_filter_scale_sign_and_order(seed, order, signs, powers):
    kernel = np.random.default_rng(seed).standard_normal((6, 4), "float32")
    factors = np.float32(signs * 10.0 ** np.array(powers))
    transformed = kernel[:, order] * factors
    assert_allclose(orthogonal_penalty(transformed), orthogonal_penalty(kernel), rtol=1e-5)
    expected = np.asarray(orthogonal_penalty_grad(kernel))[:, order]
    assert_allclose(orthogonal_penalty_grad(transformed) * factors, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "magnitude"), [("float32", 3e38), ("float32", 2e-38), ("float16", 1e-6)]
)
def test_orthogonal_penalty_at_dtype_limits_is_finite(dtype, magnitude, normal):
    kernel = (np.tanh(normal(6, 4)) * magnitude).astype(dtype)
    assert np.isfinite(orthogonal_penalty(kernel))
    assert np.isfinite(orthogonal_penalty_grad(kernel)).all()


def test_orthogonal_penalty_with_nan_propagates_it(normal):
    kernel = normal(6, 4)
    kernel[0, 0] = np.nan
    assert np.isnan(orthogonal_penalty(kernel))
    assert np.isnan(orthogonal_penalty_grad(kernel)).any()


def test_orthogonal_penalty_of_bfloat16_kernel_computes_in_float32(normal):
    kernel = jnp.asarray(normal(3, 3, 2, 4), jnp.bfloat16)
    assert_allclose(filter_correlations(kernel), reference.compute_correlations(kernel), atol=1e-6)
    assert_allclose(orthogonal_penalty(kernel), reference.compute_penalty(kernel), rtol=1e-6)
    gradient = orthogonal_penalty_grad(kernel)
    assert gradient.dtype == jnp.bfloat16
    assert_allclose(np.float32(gradient), reference.compute_gradient(kernel), rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("name", PENALTIES)
def test_penalty_matmuls_use_highest_precision(name):
    with jax.default_matmul_precision("tensorfloat32"):
        program = jax.jit(jax.value_and_grad(PENALTIES[name])).lower(jnp.ones((6, 4))).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products
    assert all("[HIGHEST, HIGHEST]" in line for line in products)


@pytest.mark.parametrize("shape", [(), (4,), (0, 4)])
def test_orthogonal_penalty_with_invalid_shape_raises(shape):
    with pytest.raises(ValueError, match=re.escape(str(shape))):
        orthogonal_penalty(np.ones(shape))


def test_orthogonal_penalty_with_complex_kernel_raises():
    with pytest.raises(ValueError, match="must be real"):
        orthogonal_penalty(np.ones((2, 2), "complex64"))

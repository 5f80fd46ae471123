import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from jax.sharding import AxisType
from numpy.testing import assert_allclose, assert_array_equal

import hopejax
from hopejax import KernelAxes

pytestmark = pytest.mark.slow


def compute_gram_error(matrix):
    u = np.asarray(matrix, np.float64).reshape(-1, matrix.shape[-1])
    gram = u.T @ u if u.shape[0] >= u.shape[1] else u @ u.T
    return np.abs(gram - np.eye(len(gram))).max()


def compute_polar_factor(matrix):
    return scipy.linalg.polar(np.asarray(matrix, np.float64))[0]


def apply_step(tx, params, grads):
    return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])


@pytest.mark.parametrize("shape", [(40, 12), (12, 40)])
def test_stiefel_at_any_learning_rate_matches_polar_retraction(shape, normal):
    u = compute_polar_factor(normal(*shape))
    gradient = normal(*shape)
    is_tall = shape[0] > shape[1]
    v = u if is_tall else u.T
    g = gradient if is_tall else gradient.T
    tangent = (g - v @ v.T @ g) + v @ (v.T @ g - g.T @ v) / 2
    for learning_rate in (1e-5, 1e-3, 0.01, 0.1, 10, 1e4):
        after = apply_step(
            hopejax.stiefel(optax.sgd(learning_rate), True), u.astype("f4"), gradient
        )
        expected = compute_polar_factor(v - learning_rate * tangent)
        assert_allclose(after, expected if is_tall else expected.T, atol=5e-6)
        assert compute_gram_error(after) < 3e-6


@pytest.mark.parametrize("optimizer", [optax.sgd, optax.adam, optax.contrib.muon])
def test_stiefel_with_noisy_gradients_converges_to_principal_subspace(optimizer, normal):
    variances = np.geomspace(4, 0.1, 24)
    steps = 10_000
    mixing = (np.sqrt(variances)[:, None] * compute_polar_factor(normal(24, 24))).astype("f4")
    tx = hopejax.stiefel(optimizer(optax.linear_schedule(0.03, 0, steps)), "u")

    def train_step(carry, key):
        params, state = carry
        batch = jax.random.normal(key, (16, 24)) @ mixing
        grads = jax.grad(lambda params: -jnp.square(batch @ params["u"]).sum() / 16)(params)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), params["u"]

    initial = hopejax.orthonormalize({"u": normal(24, 6)}, "u")
    keys = jax.random.split(jax.random.key(0), steps)
    history = np.asarray(jax.lax.scan(train_step, (initial, tx.init(initial)), keys)[1], np.float64)
    assert np.abs(history.mT @ history - np.eye(6)).max() < 3e-6
    assert np.square(mixing @ history[-1]).sum() > 0.999 * variances[:6].sum()


def test_stiefel_with_gradient_normal_to_manifold_leaves_kernel_unchanged(normal):
    u = np.eye(8, 3, dtype="f4")
    coefficients = normal(3, 3)
    after = apply_step(
        hopejax.stiefel(optax.adam(0.1), True), u, u @ (coefficients + coefficients.T)
    )
    assert_array_equal(after, u)


def test_stiefel_from_any_kernel_is_orthonormal_after_first_update(normal):
    ill_conditioned = normal(40, 12) * np.geomspace(1, 1e-4, 12, dtype="f4")
    for initial in (
        normal(40, 12),
        1e-5 * normal(40, 12),
        ill_conditioned,
        np.zeros((40, 12), "f4"),
    ):
        after = apply_step(hopejax.stiefel(optax.adam(1e-6), True), initial, normal(40, 12))
        assert compute_gram_error(after) < 3e-6


def test_orthonormalize_returns_polar_factor_at_any_rank(normal):
    params = {"a": normal(3, 3, 2, 5), "rank_one": np.ones((6, 4), "f4"), "bias": normal(5)}
    after = hopejax.orthonormalize(params, "^a|rank_one")
    assert_allclose(
        after["a"].reshape(18, 5), compute_polar_factor(params["a"].reshape(18, 5)), atol=2e-6
    )
    assert compute_gram_error(after["rank_one"]) < 1e-6 and after["bias"] is params["bias"]


def test_stiefel_with_frozen_and_unselected_leaves_matches_inner_optimizer(normal):
    params = {"stack": normal(2, 6, 3), "bfloat16": jnp.bfloat16(normal(6, 3)), "bias": normal(3)}
    grads = params | {"stack": normal(2, 6, 3) * np.float32([0, 1])[:, None, None]}
    tx = hopejax.stiefel(optax.sgd(0.01), "stack|bfloat16", axes={"stack": KernelAxes(stack=0)})
    after = apply_step(tx, params, grads)
    assert_array_equal(after["stack"][0], params["stack"][0])
    assert compute_gram_error(after["stack"][1]) < 3e-6
    assert after["bfloat16"].dtype == jnp.bfloat16 and compute_gram_error(after["bfloat16"]) < 0.03
    assert_allclose(after["bias"], 0.99 * params["bias"], rtol=1e-6)


def test_stiefel_with_custom_axes_matches_default_layout(normal):
    u = normal(2, 4, 6)
    gradient = normal(2, 4, 6)

    @jax.jit(static_argnames="axes")
    def compute_updated_kernel(u, gradient, axes):
        initial = hopejax.orthonormalize(u, True, axes=axes)
        return apply_step(hopejax.stiefel(optax.sgd(0.1), True, axes=axes), initial, gradient)

    halves = [
        compute_updated_kernel(u[..., part], gradient[..., part], None)
        for part in (np.s_[:3], np.s_[3:])
    ]
    assert_allclose(
        compute_updated_kernel(u, gradient, KernelAxes(groups=2)), np.dstack(halves), atol=2e-6
    )
    transposed = compute_updated_kernel(u[..., :3].T, gradient[..., :3].T, KernelAxes(filters=0))
    assert_allclose(transposed.T, halves[0], atol=2e-6)


@jax.jit
def run_recorded_step(params, grads):
    tx = optax.chain(hopejax.record_dynamics(0.1, True), hopejax.stiefel(optax.adam(0.1), True))
    params = hopejax.orthonormalize(params, True)
    updates, state = tx.update(grads, tx.init(params), params)
    return optax.apply_updates(params, updates), state


@pytest.mark.parametrize(
    "axis_type, set_mesh",
    [(AxisType.Auto, True), (AxisType.Explicit, False), (AxisType.Explicit, True)],
)
def test_stiefel_and_recorder_with_sharded_kernels_match_unsharded(axis_type, set_mesh, normal):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type, axis_type))
    arrays = (normal(8, 4), normal(8, 4))
    sharded = jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("a", "b")))
    with jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        after, state = run_recorded_step(*sharded)
    expected, expected_state = run_recorded_step(*arrays)
    assert_allclose(after, expected, atol=1e-5)
    assert after.sharding.is_equivalent_to(sharded[0].sharding, 2)
    (record,) = hopejax.recorded_dynamics(state)
    (expected_record,) = hopejax.recorded_dynamics(expected_state)
    assert record["max_singular_value/"] == pytest.approx(
        expected_record["max_singular_value/"], rel=1e-5
    )


def test_stiefel_with_unsupported_optimizer_raises(normal):
    params = {"kernel": normal(4, 2)}
    for optimizer in (
        optax.lookahead(optax.sgd(0.1), 2, 0.5),
        optax.contrib.schedule_free_sgd(0.1),
    ):
        with pytest.raises(ValueError, match="averages two sets"):
            hopejax.stiefel(optimizer, True).init(params)
    tx = hopejax.stiefel(optax.lbfgs(), True)
    with pytest.raises(ValueError, match="evaluates value_fn"):
        tx.update(params, tx.init(params), params, value=0.0, grad=params, value_fn=len)
    with pytest.raises(TypeError, match=r"stiefel\(\), must be an optax transformation"):
        hopejax.stiefel(0.1)


@pytest.mark.parametrize("shape", [(40, 12), (12, 40)])
def test_stiefel_with_huge_or_singular_step_stays_orthonormal(shape, normal):
    def apply_update(kernel, update):
        optimizer = optax.stateless(lambda *_: update)
        return apply_step(hopejax.stiefel(optimizer, True), kernel, kernel)

    kernel = compute_polar_factor(normal(*shape)).astype("f4")
    direction = normal(*shape)
    for scale in (1e6, 1e8, 1e12, 1e25, 5e37):
        after = apply_update(kernel, direction * np.float32(scale))
        assert_allclose(after, compute_polar_factor(direction), atol=5e-6)
        assert compute_gram_error(apply_update(kernel, np.full(shape, scale, "f4"))) < 3e-6
    assert compute_gram_error(apply_update(kernel, -kernel)) < 3e-6
    assert compute_gram_error(apply_update(kernel, jnp.bfloat16(direction))) < 3e-6
    assert np.isnan(apply_update(kernel, direction * np.float32(np.inf))).all()


STIEFEL = hopejax.stiefel(optax.sgd(0.1), True)


PLATEAU = optax.contrib.reduce_on_plateau(factor=0.5, patience=1)


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.contrib.schedule_free(STIEFEL, 0.1), "ScheduleFree wraps"),
        (optax.chain(STIEFEL, PLATEAU), "ReduceLROnPlateau is chained after"),
        (optax.chain(optax.masked(STIEFEL, True), optax.chain(PLATEAU)), "chained after"),
        (optax.named_chain(("b", STIEFEL), ("a", optax.ema(0.9))), "Ema is chained after"),
    ],
)
def test_stiefel_with_update_modified_outside_raises(tx, message, normal):
    kernel = normal(4, 2)
    with pytest.raises(ValueError, match=message):
        jax.jit(tx.update)(kernel, tx.init(kernel), kernel, value=1.0)


def test_stiefel_inside_lookahead_raises(normal):
    params = optax.LookaheadParams.init_synced(normal(4, 2))
    tx = optax.lookahead(STIEFEL, 2, 0.5)
    with pytest.raises(ValueError, match="Lookahead wraps"):
        tx.update(params.fast, tx.init(params), params)


def test_stiefel_with_plateau_before_or_inside_stays_orthonormal(normal):
    inner = hopejax.stiefel(optax.chain(optax.sgd(0.1), PLATEAU), True)
    tx = optax.chain(PLATEAU, inner, optax.zero_nans())
    kernel = normal(6, 3)
    state = tx.init(kernel)
    update = jax.jit(tx.update)
    for _ in range(4):
        updates, state = update(normal(6, 3), state, kernel, value=1.0)
        kernel = optax.apply_updates(kernel, updates)
        assert compute_gram_error(kernel) < 3e-6
    assert state[1][1].scale < 1

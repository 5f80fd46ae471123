"""Tests `hope` and `normalize_filters`, alone and with optax wrappers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hopejax
from hopejax.core.masks import PROJECTION_KERNEL
from tests.helpers import reference


def compute_first_update(tx, grads, params):
    return jax.jit(tx.update)(grads, tx.init(params), params)[0]


def normalize_kernel(kernel):
    kernel = np.asarray(kernel, "float64")
    return kernel / np.linalg.norm(kernel.reshape(-1, kernel.shape[-1]), axis=0)


def test_hope_with_momentum_and_schedule_matches_reference_update(tree_factory):
    params = tree_factory()
    tx = hopejax.hope(optax.sgd(0.05, momentum=0.9), lambda count: 0.3 / (1 + count))
    state = tx.init(params)
    update = jax.jit(tx.update)
    kernel = params[PROJECTION_KERNEL].astype("float64")
    velocity = 0
    for count in range(10):
        grads = tree_factory()
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
        velocity = (
            0.9 * velocity
            + grads[PROJECTION_KERNEL]
            + 0.3 / (1 + count) * reference.compute_gradient(kernel)
        )
        kernel = normalize_kernel(kernel - 0.05 * velocity)
    assert_allclose(params[PROJECTION_KERNEL], kernel, atol=1e-5)


def create_hope_sgd(beta):
    return hopejax.hope(optax.sgd(1.0), beta)


LABELS = {PROJECTION_KERNEL: "hope", "kernel": "plain", "bias": "hope", "none": None}


OPTIMIZER_FACTORIES = {
    "bare": lambda: create_hope_sgd(0.5),
    "masked": lambda: optax.chain(
        optax.masked(create_hope_sgd(0.5), jax.tree.map("hope".__eq__, LABELS)),
        optax.masked(optax.sgd(1.0), jax.tree.map("plain".__eq__, LABELS)),
    ),
    "partition": lambda: optax.partition(
        {"hope": create_hope_sgd(0.5), "plain": optax.sgd(1.0)}, LABELS
    ),
    "inject": lambda: optax.inject_hyperparams(hopejax.hope)(optax.sgd(1.0), beta=0.5),
    "inject_each": lambda: optax.chain(
        optax.inject_hyperparams(hopejax.add_orthogonal_penalty)(optax.linear_schedule(0.5, 0, 1)),
        optax.sgd(1.0),
        optax.inject_hyperparams(hopejax.normalize_filters)(),
    ),
    "multi_steps": lambda: optax.MultiSteps(create_hope_sgd(0.5), 2),
}


@pytest.mark.parametrize("wrapper", OPTIMIZER_FACTORIES)
def test_hope_inside_optax_wrappers_constrains_only_projections(wrapper, tree_factory):
    params = tree_factory()
    grads = tree_factory()
    tx = OPTIMIZER_FACTORIES[wrapper]()
    state = tx.init(params)
    update = jax.jit(tx.update)
    updates, state = update(grads, state, params)
    if wrapper == "multi_steps":
        assert not updates[PROJECTION_KERNEL].any()
        updates, state = update(grads, state, params)
    expected = normalize_kernel(
        params[PROJECTION_KERNEL]
        - grads[PROJECTION_KERNEL]
        - 0.5 * reference.compute_gradient(params[PROJECTION_KERNEL])
    )
    assert_allclose(params[PROJECTION_KERNEL] + updates[PROJECTION_KERNEL], expected, atol=1e-6)
    assert_array_equal(updates["kernel"], -grads["kernel"])
    assert_array_equal(updates["bias"], -grads["bias"])
    assert updates["none"] is None


def test_hope_with_custom_penalty_and_no_normalization_adds_its_gradient(tree_factory):
    params = tree_factory()
    grads = tree_factory()

    def penalize_center(kernel):
        return jnp.square(kernel[1, 1]).sum()

    tx = hopejax.hope(optax.identity(), 0.5, penalty=penalize_center, normalize=False)
    expected = grads[PROJECTION_KERNEL].copy()
    expected[1, 1] += params[PROJECTION_KERNEL][1, 1]
    assert_allclose(compute_first_update(tx, grads, params)[PROJECTION_KERNEL], expected, atol=1e-6)


@pytest.mark.parametrize("optimizer", [optax.sgd, optax.adamw, optax.contrib.muon])
def test_hope_with_each_optimizer_converges_to_orthonormal_filters(optimizer, normal):
    params = {PROJECTION_KERNEL: normal(12, 4) + 1}
    tx = hopejax.hope(optimizer(optax.linear_schedule(0.05, 0, 100)), 1.0)

    def train_step(_, carry):
        params, state = carry
        updates, state = tx.update(optax.tree.zeros_like(params), state, params)
        return optax.apply_updates(params, updates), state

    kernel = jax.lax.fori_loop(0, 100, train_step, (params, tx.init(params)))[0][PROJECTION_KERNEL]
    assert_allclose(kernel.T @ kernel, np.eye(4), atol=0.02)


def test_normalize_filters_with_extreme_norms_preserves_directions(normal):
    directions = normalize_kernel(normal(6, 4)) * [0, 1, 1, 1]
    params = {PROJECTION_KERNEL: np.float32(directions * [1, 1e-20, 1e20, 1])}
    zeros = {PROJECTION_KERNEL: np.zeros((6, 4), "float32")}
    after_hope = optax.apply_updates(
        params, compute_first_update(create_hope_sgd(0.1), zeros, params)
    )
    assert np.isfinite(after_hope[PROJECTION_KERNEL]).all()
    assert np.isfinite(hopejax.orthogonal_penalty_grad(after_hope[PROJECTION_KERNEL])).all()
    tx = hopejax.normalize_filters()
    for _ in range(7):
        radial_updates = {PROJECTION_KERNEL: params[PROJECTION_KERNEL] / 8}
        params = optax.apply_updates(params, tx.update(radial_updates, tx.init(params), params)[0])
    assert_allclose(params[PROJECTION_KERNEL], directions, atol=1e-3)


@pytest.mark.parametrize("grad_dtype", ["bfloat16", "float32"])
def test_hope_with_bfloat16_params_preserves_gradient_dtype(grad_dtype, normal):
    params = {PROJECTION_KERNEL: jnp.asarray(normalize_kernel(normal(6, 4)), "bfloat16")}
    grads = {PROJECTION_KERNEL: jnp.zeros((6, 4), grad_dtype)}
    updates = compute_first_update(
        create_hope_sgd(optax.constant_schedule(jnp.float32(0.1))), grads, params
    )
    assert updates[PROJECTION_KERNEL].dtype == grad_dtype
    kernel = np.float64(params[PROJECTION_KERNEL])
    expected = normalize_kernel(kernel - 0.1 * reference.compute_gradient(kernel))
    assert_allclose(kernel + np.float64(updates[PROJECTION_KERNEL]), expected, atol=2e-3)


@pytest.mark.parametrize(
    "tx", [hopejax.add_orthogonal_penalty(0.1), hopejax.normalize_filters(), create_hope_sgd(0.1)]
)
def test_update_without_params_raises(tx, tree_factory):
    with pytest.raises(ValueError, match="params is required"):
        tx.update(tree_factory(), tx.init(tree_factory()))


def test_hope_update_lowers_to_two_matmuls(tree_factory):
    tx = create_hope_sgd(0.1)
    program = (
        jax.jit(tx.update).lower(tree_factory(), tx.init(tree_factory()), tree_factory()).as_text()
    )
    assert program.count("stablehlo.dot_general") == 2


@pytest.mark.parametrize(
    ("create_fn", "error", "message"),
    [
        (functools.partial(create_hope_sgd, -0.1), ValueError, "at least 0"),
        (functools.partial(create_hope_sgd, float("nan")), ValueError, "finite"),
        (lambda: hopejax.hope(0.1, optax.sgd(0.1)), TypeError, "optimizer"),
        (lambda: hopejax.add_orthogonal_penalty("kernel"), TypeError, "number or a schedule"),
        (lambda: hopejax.add_orthogonal_penalty(1, penalty="srip"), TypeError, "hopejax.srip"),
    ],
)
def test_transform_with_invalid_arguments_raises(create_fn, error, message):
    with pytest.raises(error, match=message):
        create_fn()


def run_steps(tx, params, grads, steps, state=None):
    def train_step(_, carry):
        params, state = carry
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, steps, train_step, (params, state or tx.init(params)))[0]


def compute_norms(kernel):
    return np.linalg.norm(np.reshape(kernel, (-1, kernel.shape[-1])), axis=0)


@pytest.mark.slow
def test_hope_by_default_preserves_kernel_norms_and_normalizes_projections(normal):
    def create_params():
        return {
            "kernel": normal(3, 3, 2, 4) * np.float32([1e-6, 0.1, 1, 50]),
            PROJECTION_KERNEL: normal(6, 4),
        }

    params = create_params()
    tx = hopejax.hope(optax.adamw(0.01), 0.01, "kernel")
    grads = create_params()
    state = tx.init(create_params())  # Other weights, as when a checkpoint is loaded after `init`.
    after = run_steps(tx, params, grads, 200, state)
    assert_allclose(compute_norms(after["kernel"]), compute_norms(params["kernel"]), rtol=1e-5)
    assert_allclose(compute_norms(after[PROJECTION_KERNEL]), 1, rtol=1e-5)
    assert np.abs(after["kernel"] - params["kernel"])[..., 2].max() > 0.1


@pytest.mark.slow
def test_hope_with_extreme_filter_norms_keeps_them(normal):
    scales = np.float32([1e-22, 1e20, 1])
    params = {"kernel": normal(6, 3) * scales}
    after = run_steps(hopejax.hope(optax.sgd(0.1), 0.0, True), params, params, 2)
    expected = compute_norms(np.float64(params["kernel"]))
    assert_allclose(compute_norms(np.float64(after["kernel"])), expected, rtol=1e-5)


@pytest.mark.slow
def test_hope_with_zero_kernel_matches_inner_optimizer(normal):
    params = {"kernel": np.zeros((6, 4), "float32")}
    grads = {"kernel": normal(6, 4) / 100}
    expected = run_steps(optax.sgd(0.1), params, grads, 5)
    actual = run_steps(hopejax.hope(optax.sgd(0.1), 1, True), params, grads, 5)
    assert_allclose(actual["kernel"], expected["kernel"], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("normalize", [None, True])
def test_hope_with_zero_update_leaves_kernel_unchanged(normal, normalize):
    params = {"frozen": normal(6, 4), "zero_rate": normal(6, 4), "trained": normal(6, 4)}
    transforms = {
        "frozen": optax.set_to_zero(),
        "zero_rate": optax.adamw(0.0),
        "trained": optax.sgd(0.1),
    }
    inner = optax.partition(transforms, {name: name for name in params})
    after = run_steps(hopejax.hope(inner, 0.1, True, normalize=normalize), params, params, 2)
    assert_array_equal(after["frozen"], params["frozen"])
    assert_array_equal(after["zero_rate"], params["zero_rate"])
    expected_norms = 1 if normalize else compute_norms(params["trained"])
    assert_allclose(compute_norms(after["trained"]), expected_norms, rtol=1e-5)


@pytest.mark.slow
def test_hope_with_overcomplete_kernel_orthogonalizes_rows(normal):
    params = {"kernel": normal(3, 3, 1, 32) / 3}
    zeros = {"kernel": jnp.zeros((3, 3, 1, 32))}
    tx = hopejax.add_orthogonal_penalty(1.0, "kernel")
    expected = reference.compute_gradient(params["kernel"].reshape(9, 32).T).T.reshape(3, 3, 1, 32)
    assert_allclose(tx.update(zeros, tx.init(params), params)[0]["kernel"], expected, atol=1e-5)

    tx = hopejax.hope(optax.adam(optax.linear_schedule(0.01, 0, 300)), 0.01, "kernel")
    after = run_steps(tx, params, zeros, 300)
    assert hopejax.orthogonality_report(after, "kernel")["kernel"].max_cosine < 0.01
    assert np.triu(reference.compute_correlations(after["kernel"]), 1).max() < 0.95


@pytest.mark.slow
def test_hope_with_lookahead_works_inside_it_and_raises_around_it(normal):
    fast = {PROJECTION_KERNEL: normal(6, 4)}
    params = optax.LookaheadParams.init_synced(fast)
    for initial_params in (params, fast):
        with pytest.raises(ValueError, match=r"optax\.lookahead\(hopejax\.hope"):
            hopejax.hope(optax.lookahead(optax.sgd(0.1), 5, 0.5), 1.0).init(initial_params)
    tx = optax.lookahead(hopejax.hope(optax.sgd(0.1), 1.0, normalize=False), 5, 0.5)
    updates, _ = tx.update({PROJECTION_KERNEL: jnp.zeros((6, 4))}, tx.init(params), params)
    assert_allclose(
        updates.fast[PROJECTION_KERNEL],
        -0.1 * reference.compute_gradient(fast[PROJECTION_KERNEL]),
        atol=1e-6,
    )


@pytest.mark.slow
def test_hope_with_unsupported_optimizer_or_tree_raises(normal):
    params = {PROJECTION_KERNEL: normal(6, 4)}
    with pytest.raises(ValueError, match="normalize=False"):
        hopejax.hope(optax.contrib.schedule_free_adamw(0.1), 0.1).init(params)
    hopejax.hope(optax.contrib.schedule_free_adamw(0.1), 0.1, normalize=False).init(params)
    tx = hopejax.hope(optax.lbfgs(), 0.1)
    with pytest.raises(ValueError, match="to the loss"):
        tx.update(params, tx.init(params), params, value=1.0, grad=params, value_fn=optax.tree.sum)
    with pytest.raises(ValueError, match="which is not in params"):
        tx.update(params, tx.init(params), {"params": params})


@pytest.mark.slow
def test_hope_state_with_adam_has_unambiguous_count(normal):
    params = {"kernel": normal(6, 4)}
    tx = hopejax.hope(optax.adam(0.1), 0.1, "kernel")
    _, state = jax.jit(tx.update)(params, tx.init(params), params)
    assert optax.tree.get(state, "count") == 1

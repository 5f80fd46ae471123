import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hopejax
from hopejax.core.masks import PROJECTION_KERNEL
from hopejax.penalty import PENALTIES
from tests.helpers import reference


def test_beta_schedule_on_first_update_is_evaluated_at_zero(tree_factory):
    params = tree_factory()
    grads = tree_factory()
    tx = hopejax.add_orthogonal_penalty(optax.linear_schedule(2.0, 0.0, 1))
    updates, state = tx.update(grads, tx.init(params), params)
    assert_allclose(
        updates[PROJECTION_KERNEL],
        grads[PROJECTION_KERNEL] + 2 * reference.compute_gradient(params[PROJECTION_KERNEL]),
        atol=1e-5,
    )
    assert_array_equal(
        tx.update(grads, state, params)[0][PROJECTION_KERNEL], grads[PROJECTION_KERNEL]
    )


def test_custom_penalty_with_overcomplete_kernel_warns_once(normal):
    params = {"a": {PROJECTION_KERNEL: normal(3, 3, 3, 64)}, "b": {PROJECTION_KERNEL: normal(4, 4)}}
    tx = optax.inject_hyperparams(hopejax.hope, "penalty")(optax.sgd(0.1), 0.1, penalty=jnp.sum)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        updates, _ = jax.jit(tx.update)(params, tx.init(params), params)
    (message,) = [
        str(warning.message)
        for warning in caught
        if warning.category is hopejax.TooManyFiltersWarning
    ]
    assert f"a/{PROJECTION_KERNEL} (64 filters in 27 dimensions)" in message
    assert "b/" not in message
    assert np.isfinite(updates["a"][PROJECTION_KERNEL]).all()


def test_penalty_for_kernels_of_equal_shape_is_traced_once(normal):
    traced_shapes = []

    def record_trace(kernel):
        traced_shapes.append(kernel.shape)
        return kernel.sum()

    params = [{PROJECTION_KERNEL: normal(6, 2 + i % 2)} for i in range(10)]
    tx = hopejax.add_orthogonal_penalty(0.1, penalty=record_trace)
    jax.eval_shape(tx.update, params, tx.init(params), params)
    assert traced_shapes == [(6, 2), (6, 3)]


@pytest.mark.slow
@pytest.mark.parametrize("name", PENALTIES)
def test_builtin_penalty_with_overcomplete_kernel_applies_to_rows(name, normal):
    wide = normal(3, 5)
    tx = hopejax.add_orthogonal_penalty(1.0, True, penalty=PENALTIES[name])
    updates, _ = jax.jit(tx.update)([0 * wide], tx.init([wide]), [wide])
    assert_allclose(updates[0], jax.jit(jax.grad(PENALTIES[name]))(wide.T).T, atol=1e-5)


def test_add_orthogonal_penalty_with_beta_dict_applies_first_match(normal):
    params = {name: normal(5, 3) for name in ("a1", "a2", "b")}
    tx = hopejax.add_orthogonal_penalty({"a2": 0.0, "a": lambda step: 2.0 + step, "": 0.5}, True)
    state = tx.init(params)
    for step in range(2):
        grads, state = tx.update(optax.tree.zeros_like(params), state, params)
        for name, beta in {"a1": 2 + step, "a2": 0, "b": 0.5}.items():
            assert_allclose(grads[name], beta * reference.compute_gradient(params[name]), atol=1e-5)
    for beta, message in [
        ({"a": 1}, "no entry for b"),
        ({"c": 1}, "beta key 'c' must match"),
        ({"": -1}, "at least"),
    ]:
        with pytest.raises(ValueError, match=message):
            hopejax.hope(optax.sgd(0.1), beta, True).init(params)

import pickle

import jax
import numpy as np
import optax
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import hopejax
from tests.helpers import reference


def run_training(tx, params, state, grads):
    def train_step(carry, gradient):
        params, state = carry
        updates, state = tx.update({"u": gradient}, state, params)
        return (optax.apply_updates(params, updates), state), params["u"]

    return jax.lax.scan(train_step, (params, state), grads)


def test_record_dynamics_matches_numpy_and_preserves_updates(normal):
    beta = optax.linear_schedule(0.1, 0.7, 6)
    params = {"u": normal(2, 3, 4)}
    grads = normal(7, 2, 3, 4)
    hope_tx = hopejax.hope(optax.sgd(0.05), beta, "u", normalize=False)
    tx = optax.chain(hopejax.record_dynamics(beta, "u", every=3), hope_tx)
    (_, state), kernels = run_training(tx, params, tx.init(params), grads)
    assert_allclose(
        kernels, run_training(hope_tx, params, hope_tx.init(params), grads)[1], rtol=1e-6
    )
    records = hopejax.recorded_dynamics(state)
    assert [record["step"] for record in records] == [0, 3, 6]
    for record in records:
        u = np.asarray(kernels[record["step"]])
        gradient = grads[record["step"]]
        penalty_gradient = 0.1 * (1 + record["step"]) * reference.compute_gradient(u)
        norm = np.linalg.norm
        cosines = reference.compute_correlations(u)[np.triu_indices(4, 1)]
        cosine = np.vdot(penalty_gradient, gradient) / norm(penalty_gradient) / norm(gradient)
        expected = {"mean_cosine": cosines.mean(), "max_cosine": cosines.max()}
        expected |= {"gradient_ratio": norm(penalty_gradient) / norm(gradient)}
        expected |= {"gradient_angle": np.degrees(np.arccos(cosine))}
        for name, values in [
            ("singular_value", scipy.linalg.svdvals(u.reshape(6, 4))),
            ("length", norm(u.reshape(6, 4), axis=0)),
        ]:
            expected |= {
                f"{statistic}_{name}": getattr(np, statistic)(values)
                for statistic in ("min", "median", "max")
            }
        expected = {"step": record["step"]} | {f"{key}/u": value for key, value in expected.items()}
        assert record == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "capacity, steps", [(4, [0, 8, 16]), (5, [0, 8, 16]), (6, range(0, 21, 4))]
)
def test_record_dynamics_at_capacity_subsamples_across_pickling(capacity, steps, normal):
    params = {"u": normal(5, 3)}
    grads = normal(21, 5, 3)
    recorder = hopejax.record_dynamics(mask="u", every=2, capacity=capacity)
    tx = optax.chain(recorder, optax.sgd(1.0))
    update = jax.jit(tx.update)
    state = tx.init(params)
    max_norms = []
    for gradient in grads:
        max_norms.append(np.linalg.norm(params["u"], axis=0).max())
        updates, state = update({"u": gradient}, pickle.loads(pickle.dumps(state)), params)
        params = optax.apply_updates(params, updates)
    records = hopejax.recorded_dynamics(state)
    assert [record["step"] for record in records] == list(steps)
    assert_allclose(
        [record["max_length/u"] for record in records], np.take(max_norms, steps), rtol=1e-5
    )
    assert records[0]["gradient_ratio/u"] == 0 and "gradient_angle/u" not in records[0]


def test_recorded_dynamics_with_vmapped_state_lists_each_member(normal):
    tx = optax.chain(hopejax.record_dynamics(0.1, "u", every=2), optax.sgd(0.1))
    kernels = normal(2, 5, 3)
    grads = normal(3, 5, 3)

    def train_member(kernel):
        return run_training(tx, {"u": kernel}, tx.init({"u": kernel}), grads)[0][1]

    members = hopejax.recorded_dynamics(jax.vmap(train_member)(kernels))
    for records, kernel in zip(members, kernels, strict=True):
        assert [record["step"] for record in records] == [0, 2]
        for record, step_kernel in zip(
            records, (kernel, kernel - 0.1 * grads[:2].sum(0)), strict=True
        ):
            expected = np.linalg.norm(step_kernel, 2)
            assert record["max_singular_value/u"] == pytest.approx(expected, rel=1e-5)


def test_record_dynamics_detailed_describes_each_stacked_layer(normal):
    params = {"u": normal(2, 5, 6)}
    grads = {"u": normal(2, 5, 6)[::-1] + 1}

    def record_step(params, grads, axes):
        tx = hopejax.record_dynamics(0.1, "u", axes=axes, detailed=True)
        return hopejax.recorded_dynamics(tx.update(grads, tx.init(params), params)[1])[0]

    record = record_step(params, grads, hopejax.KernelAxes(stack=0, groups=2))
    penalties = []
    for index, kernel in enumerate(params["u"]):
        expected = record_step(
            {"u": kernel}, {"u": grads["u"][index]}, hopejax.KernelAxes(groups=2)
        )
        del expected["step"]
        assert {key: record[f"{key}[{index}]"] for key in expected} == pytest.approx(expected, 1e-4)
        penalties.append(sum(map(reference.compute_penalty, np.split(kernel, 2, axis=1))))
    actual_penalties = [record[f"penalty/u{suffix}"] for suffix in ("", "[0]", "[1]")]
    assert_allclose(actual_penalties, [sum(penalties), *penalties], rtol=1e-5)


def test_record_dynamics_by_default_keeps_the_released_state_shape(normal):
    tx = hopejax.record_dynamics(mask="u", axes=hopejax.KernelAxes(stack=0))
    assert tx.init({"u": normal(2, 5, 6)}).records["u"].shape == (500, 10)


def test_record_dynamics_with_missing_state_or_invalid_options_raises():
    with pytest.raises(ValueError, match="must contain a DynamicsState"):
        hopejax.recorded_dynamics(optax.sgd(0.1).init({}))
    for options in ({"every": 0}, {"every": 2.5}, {"capacity": 1}):
        with pytest.raises(ValueError, match=r"(every|capacity) must be an integer in"):
            hopejax.record_dynamics(**options)

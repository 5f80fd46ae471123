import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hopejax.surgery.ranks import (
    RankOption,
    allocate_ranks,
    compute_budget,
    compute_layer_samples,
    list_rank_options,
    sample_output_gradients,
)


@pytest.mark.parametrize(
    ("budget", "expected_ranks"), [(80, {}), (50, {"b": 1}), (30, {"a": 2, "b": 1})]
)
def test_allocate_ranks_minimizes_loss_within_budget(budget, expected_ranks):
    options = [RankOption(0, 40), RankOption(1, 10), RankOption(2, 20), RankOption(3, 30)]
    losses = {"a": np.array([99, 50, 20, 9, 0.0]), "b": np.array([9, 3, 1, 0.1, 0])}
    assert allocate_ranks({"a": options, "b": options}, losses, budget) == expected_ranks


@pytest.mark.parametrize("stride", [1, 2])
def test_sample_output_gradients_matches_autodiff(stride):
    output_gradients = np.random.default_rng(0).standard_normal((1, 1, 4, 2), np.float32)

    def sum_columns(partial_sums):
        padded = jnp.pad(partial_sums, ((1, 1), (0, 0), (0, 0)))
        return sum(padded[column : column + 4 * stride : stride, column] for column in range(3))

    @jax.jit
    def compute_gradients(partial_sums):
        _, vjp_fn = jax.vjp(sum_columns, partial_sums)
        return vjp_fn(output_gradients[0, 0])[0]

    expected = np.asarray(compute_gradients(np.zeros((4 * stride, 3, 2), np.float32)))
    actual = sample_output_gradients(output_gradients, 99, seed=0, num_columns=3, stride=stride)
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, rtol=1e-5)


def test_sample_output_gradients_without_positions_returns_gradients():
    gradients = np.arange(6, dtype=np.float32).reshape(3, 2)
    np.testing.assert_array_equal(sample_output_gradients(gradients, 99, seed=0), gradients)


@pytest.mark.parametrize(("width", "expected_ranks"), [(8, [0, 1, 2, 3]), (96, [*range(33), 40])])
def test_list_rank_options_for_square_kernel_stops_below_half_rank(width, expected_ranks):
    options = list_rank_options(width * width, 2 * width, width)
    assert [option.rank for option in options] == expected_ranks


def test_compute_budget_subtracts_other_layers_and_rejects_unreachable_fraction():
    options = {"a": [RankOption(0, 80), RankOption(1, 10)]}
    assert compute_budget(options, total_cost=100, compute=0.5) == 30
    with pytest.raises(ValueError, match=r"compute must be >= 0.3 for .*, got 0.25"):
        compute_budget(options, total_cost=100, compute=0.25)


def test_compute_layer_samples_follows_chain_rule():
    def compute_scalar(hook):
        hidden = hook("first", 2.0, jnp.float32(3 * 2.0))
        return 5 * hook("second", hidden, hidden**2)

    samples = jax.jit(lambda: compute_layer_samples(compute_scalar))()
    assert samples == {"first": (2, 60), "second": (6, 5)}

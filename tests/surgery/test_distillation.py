import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict

import hopejax
from hopejax.surgery.distillation import distill_model

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
INPUTS = RNG.standard_normal((64, 4), np.float32)
KERNEL = RNG.standard_normal((4, 2), np.float32) @ RNG.standard_normal((2, 3), np.float32)
TEACHER = (nn.Dense(3, use_bias=False), {"params": {"kernel": KERNEL}})


class Student(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        x = nn.BatchNorm(not train, use_bias=False, use_scale=False, name="norm")(x)
        x = hopejax.Projection(4, (), name="unpaired")(nn.Dropout(0.5)(x, deterministic=not train))
        return hopejax.HopeDense(3, 2, use_bias=False, name="pair")(x)


def create_variables(dtype=np.float32):
    pair = {
        "projection": {"projection_kernel": np.eye(4, 2, dtype=dtype)},
        "model": {"kernel": np.eye(2, 3, dtype=dtype)},
    }
    params = {"pair": pair, "unpaired": {"projection_kernel": np.eye(4, dtype=dtype)}}
    statistics = {"mean": np.zeros(4, np.float32), "var": np.ones(4, np.float32)}
    return {"params": params, "batch_stats": {"norm": statistics}}


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-3), (jnp.bfloat16, 0.03)])
def test_distill_model_recovers_low_rank_teacher_with_orthonormal_projection(dtype, tolerance):
    variables = FrozenDict(create_variables(dtype))
    result = distill_model(Student(), variables, *TEACHER, INPUTS, steps=400, learning_rate=0.1)
    assert isinstance(result, FrozenDict)
    assert {leaf.dtype for leaf in jax.tree.leaves(result["params"])} == {np.dtype(dtype)}
    pair = jax.tree.map(np.float32, result["params"]["pair"])
    projection = pair["projection"]["projection_kernel"]
    np.testing.assert_allclose(projection @ pair["model"]["kernel"], KERNEL, atol=tolerance)
    np.testing.assert_allclose(projection.T @ projection, np.eye(2), atol=tolerance)
    assert_trees_equal(result["batch_stats"], variables["batch_stats"])
    assert_trees_equal(result["params"]["unpaired"], variables["params"]["unpaired"])
    assert_trees_equal(variables, FrozenDict(create_variables(dtype)))


def test_distill_model_with_diverging_training_returns_initial_weights(caplog):
    variables = create_variables()
    result = distill_model(Student(), variables, *TEACHER, INPUTS, steps=20, learning_rate=1e6)
    assert_trees_equal(result, variables)
    assert "keeps its initial weights" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"steps": -1}, ValueError, "steps must be >= 0, got -1"),
        ({"steps": 1e3}, TypeError, "steps must be an integer, got 1000.0"),
        ({"batch_size": 0}, ValueError, "batch_size must be >= 1, got 0"),
        ({"learning_rate": np.nan}, ValueError, "learning_rate must be positive .* got nan"),
        ({"teacher": nn.Dense}, TypeError, "teacher must be a flax.linen.Module"),
        ({"teacher_variables": {"kernel": KERNEL}}, TypeError, r"'params', got \['kernel'\]"),
        (
            {
                "teacher": nn.Dense(1, use_bias=False),
                "teacher_variables": {"params": {"kernel": KERNEL[:, :1]}},
            },
            ValueError,
            r"same shapes, got \[\(32, 3\)\] and \[\(32, 1\)\]",
        ),
    ],
)
def test_distill_model_with_invalid_argument_raises(arguments, error_type, message):
    defaults = {"teacher": TEACHER[0], "teacher_variables": TEACHER[1], "inputs": INPUTS}
    with pytest.raises(error_type, match=message):
        distill_model(Student(), create_variables(), **defaults | arguments)

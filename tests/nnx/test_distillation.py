import jax
import numpy as np
import pytest
from flax import nnx

from hopejax.nnx import HopeDense
from hopejax.nnx.distillation import distill_model

pytestmark = pytest.mark.slow

INPUTS = np.random.default_rng(0).standard_normal((8, 16, 4), np.float32)


class Stack(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.layers = nnx.vmap(lambda rngs: HopeDense(4, 4, 2, rngs=rngs))(rngs.split(3))

    def __call__(self, x, offset):
        apply_layers = nnx.scan(lambda x, layer: x + layer(x), out_axes=nnx.Carry)
        return apply_layers(self.dropout(self.norm(x)), self.layers) + offset


def copy_arrays(model, variable_filter=...):
    state = nnx.state(model, nnx.All(variable_filter, nnx.Not(nnx.RngKey)))
    return [np.array(leaf) for leaf in jax.tree.leaves(state)]


def test_distill_model_with_stacked_student_trains_a_copy_in_evaluation_mode(caplog):
    caplog.set_level("INFO", "hopejax")
    teacher = Stack(nnx.Rngs(0))
    student = nnx.clone(teacher)
    student.layers.model.kernel[...] *= 0.5
    before = copy_arrays(student) + copy_arrays(teacher)
    result = distill_model(
        student, teacher, list(INPUTS), steps=200, learning_rate=0.02, call_kwargs={"offset": 1}
    )

    np.testing.assert_equal(copy_arrays(student) + copy_arrays(teacher), before)
    other_variables = nnx.Not(nnx.Param)
    np.testing.assert_equal(*[copy_arrays(model, other_variables) for model in (result, student)])
    assert not any(model.dropout.deterministic for model in (student, teacher, result))
    kernels = np.asarray(result.layers.projection.projection_kernel[...])
    np.testing.assert_allclose(kernels.mT @ kernels - np.eye(2), 0, atol=1e-5)

    call_model = nnx.jit(lambda model: model(INPUTS[0], 0))
    for model in (student, teacher, result):
        model.eval()
    initial_error = np.square(call_model(student) - call_model(teacher)).mean()
    assert np.square(call_model(result) - call_model(teacher)).mean() < initial_error / 20
    assert f"inputs from {initial_error:.3g} to" in caplog.text


def test_distill_model_with_class_instead_of_instance_raises():
    with pytest.raises(TypeError, match="student must be a callable"):
        distill_model(Stack, Stack, INPUTS)

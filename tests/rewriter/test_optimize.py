import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import hopejax
from hopejax import ops
from tests.helpers.arrays import sample_normal
from tests.helpers.convolutions import compute_reference_conv
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.rewriting import list_primitive_names

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cpu_target")]

IMAGES = sample_normal(4, 6, 5, 3)


def assert_trees_close(actual, expected):
    jax.tree.map(lambda *arrays: np.testing.assert_allclose(*arrays, atol=2e-5), actual, expected)


class LinenNetwork(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(not train)(nn.Conv(4, (3, 3), 2)(x)))
        x = nn.Dropout(0.5, deterministic=not train)(x)
        return nn.Dense(2)(hopejax.HopeConv(4, 2, (1, 1), (1, 1))(x))


def test_linen_module_gives_same_gradients_and_batch_stats():
    model = LinenNetwork()
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), IMAGES, False))
    variables = jax.tree.map(lambda leaf: sample_normal(*leaf.shape), shapes)

    def compute_gradients(apply_fn):
        def compute_loss(variables):
            rngs = {"dropout": jax.random.key(0)}
            y, updates = apply_fn(variables, IMAGES, True, rngs=rngs, mutable="batch_stats")
            return jnp.tanh(y).mean(), updates

        return jax.jit(jax.grad(compute_loss, has_aux=True))(variables)

    actual = compute_gradients(hopejax.optimize_for_cpu(model.apply))
    assert_trees_close(actual, compute_gradients(model.apply))


class NnxNetwork(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(
            3, 4, (2, 2), kernel_init=lambda _, shape, __: sample_normal(*shape), rngs=rngs
        )
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.same_norm = self.norm

    def __call__(self, x):
        x = self.same_norm(nnx.relu(self.norm(self.conv(x))))
        if not self.norm.use_running_average:
            self.maxima = nnx.Intermediate(x.max())
        return x


@pytest.mark.parametrize(
    "call_optimized",
    [
        lambda model: hopejax.optimize_for_cpu(model)(IMAGES),
        lambda model: hopejax.optimize_for_cpu(model.__call__)(IMAGES),
        lambda model: hopejax.optimize_for_cpu(lambda model: model(IMAGES))(model=model),
    ],
    ids=["module", "method", "argument"],
)
def test_nnx_module_keeps_updated_and_new_variables(call_optimized):
    results = []
    for call_fn in (call_optimized, lambda model: model(IMAGES)):
        model = NnxNetwork(nnx.Rngs(0))
        results.append(
            (nnx.jit(call_fn, graph=True, graph_updates=True)(model), nnx.state(model, graph=True))
        )
    assert "maxima" in results[0][1]
    assert_trees_close(*results)


def test_nnx_module_from_enclosing_scope_is_rewritten():
    model = NnxNetwork(nnx.Rngs(0))
    model.eval()
    assert "conv_general_dilated" not in list_primitive_names(
        hopejax.optimize_for_cpu(model), IMAGES
    )


def test_equinox_module_under_vmap_gives_same_gradients():
    layers = [
        eqx.nn.Conv2d(3, 4, 2, key=jax.random.key(0)),
        eqx.nn.Lambda(jax.nn.relu),
        eqx.nn.MaxPool2d(2, 2),
    ]
    model = eqx.nn.Sequential(layers)

    def compute_loss(model):
        return jax.vmap(model)(IMAGES.transpose(0, 3, 1, 2)).var()

    optimized_fn = hopejax.optimize_for_cpu(compute_loss)
    names = list_primitive_names(lambda: optimized_fn(model))
    assert not {"conv_general_dilated", "reduce_window_max"} & set(names)
    actual = eqx.filter_jit(eqx.filter_grad(optimized_fn))(model)
    assert_trees_close(actual, eqx.filter_jit(eqx.filter_grad(compute_loss))(model))


def test_results_that_are_not_arrays_are_returned_unchanged():
    optimized_fn = hopejax.optimize_for_cpu(lambda x, name: {name: ("text", 3, None, x.T)})
    with jax.checking_leaks():
        *others, array = optimized_fn(jnp.arange(6).reshape(2, 3), "key")["key"]
    assert others == ["text", 3, None]
    assert array.tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize("platform", ["gpu", "portable"])
def test_function_on_other_platform_is_called_directly(platform):
    result = object()
    with ops.use_target_platform(platform):
        assert hopejax.optimize_for_cpu(lambda: [result])()[0] is result
        names = list_primitive_names(
            hopejax.optimize_for_cpu(compute_reference_conv), IMAGES, sample_normal(3, 3, 3, 2)
        )
    assert names == ["conv_general_dilated"]


def test_argument_that_is_not_callable_raises_type_error():
    with pytest.raises(TypeError, match="function must be callable, got dict"):
        hopejax.optimize_for_cpu({})


def test_documented_example_gives_the_gradients_of_flax():
    page = (REPOSITORY_ROOT / "docs/optimize-for-cpu.md").read_text("utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    namespace = {}
    exec(example, namespace)
    namespace["apply_fn"] = namespace["model"].apply
    expected = jax.jit(jax.grad(namespace["compute_loss"]))(namespace["variables"])
    assert_trees_close(namespace["gradients"], expected)

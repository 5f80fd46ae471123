"""Tests `factorize_model` and `collapse_model` for Linen against the original modules."""

import functools
import inspect
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict, freeze

import hopejax
from hopejax import collapse_model, factorize_model
from tests.helpers.surgery import assert_close, assert_orthonormal, create_inputs, fill_randomly

KEY = jax.random.key(0)


def create_variables(module, x):
    return fill_randomly(jax.eval_shape(module.init, KEY, x))


def apply_module(module, variables, x, **kwargs):
    return jax.jit(functools.partial(module.apply, **kwargs))(variables, x)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadDotProductAttention(2, use_bias=False)(x)
        return nn.remat(nn.Dense)(6, name="dense")(x), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, x):
        stack = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return stack(name="blocks")(x, None)[0]


class Autoencoder(nn.Module):
    width: int = 5

    def setup(self):
        self.encoder = nn.Dense(self.width)
        self.norm = nn.BatchNorm()
        self.dropout = nn.Dropout(0.5)

    def encode(self, x):
        return self.encoder(x)

    def __call__(self, x, train=False):
        hidden = self.dropout(self.norm(self.encode(x), not train), deterministic=not train)
        return hidden @ self.encoder.variables["params"]["kernel"].T


class Unusual(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(4, (3, 3), feature_group_count=2, use_bias=False, name="grouped")(x)
        x = nn.ConvTranspose(4, (2, 2), name="transposed")(x)
        x = nn.Conv(4, (1, 2), mask=np.triu(np.ones((1, 2, 4, 4))), name="masked")(x)
        x = nn.WeightNorm(nn.Dense(4, name="normalized"))(x)
        x = nn.DenseGeneral((2, 2), use_bias=False, name="heads")(x)
        signed = nn.map_variables(
            nn.Dense,
            "params",
            lambda tree: jax.tree.map(jnp.sign, tree),
            init=self.is_initializing(),
        )
        return signed(3, name="signed")(x)


@pytest.mark.parametrize("has_inputs", [False, True])
def test_factorize_model_scanned_attention_preserves_function(has_inputs):
    x = create_inputs(2, 5, 6)
    variables = freeze(create_variables(Transformer(), x))
    module, factorized = factorize_model(Transformer(), variables, inputs=x if has_inputs else None)
    assert isinstance(factorized, FrozenDict)
    assert_close(apply_module(module, factorized, x), apply_module(Transformer(), variables, x))
    assert_orthonormal(factorized["params"], count=5)
    plain, collapsed = collapse_model(module, factorized)
    assert plain == Transformer()
    jax.tree.map(assert_close, collapsed, variables)


@pytest.mark.parametrize(
    ("has_inputs", "expected_paths"),
    [(False, {"grouped", "transposed", "masked", "signed"}), (True, {"grouped", "heads"})],
)
def test_factorize_model_unusual_layers_preserve_function(has_inputs, expected_paths, caplog):
    x = create_inputs(1, 4, 4, 4)
    variables = create_variables(Unusual(), x)
    module, factorized = factorize_model(Unusual(), variables, inputs=x if has_inputs else None)
    assert set(module.ranks) == expected_paths
    assert caplog.text.count("Skipped") == 6 - len(expected_paths)
    assert_close(apply_module(module, factorized, x), apply_module(Unusual(), variables, x))


def test_factorize_model_float64_numpy_parameters_with_inputs_preserve_function():
    x = create_inputs(3, 4)
    kernel = np.random.default_rng(0).normal(size=(4, 6))
    layer = nn.Dense(6, use_bias=False)
    module, variables = factorize_model(layer, {"params": {"kernel": kernel}}, inputs=x)
    assert_close(apply_module(module, variables, x), x @ kernel)


def test_factorize_model_standard_layer_does_not_multiply_factors():
    x = create_inputs(1, 4, 4, 16)
    layer = nn.Conv(16, (3, 3), use_bias=False)
    module, variables = factorize_model(layer, create_variables(layer, x), rank=2)
    assert "3x3x16x16" not in jax.jit(module.apply).lower(variables, x).as_text()
    hope_layer = hopejax.HopeConv(16, 2, model_kernel_size=(1, 1), use_bias=False)
    assert_close(apply_module(module, variables, x), apply_module(hope_layer, variables, x))


def test_factorize_model_keeps_methods_random_streams_statistics_and_tied_kernels():
    x = create_inputs(4, 6)
    original = Autoencoder()
    variables = create_variables(original, x)
    module, factorized = factorize_model(original, variables)
    options = {"train": True, "rngs": {"dropout": KEY}, "mutable": ["batch_stats"]}
    expected = apply_module(original, variables, x, **options)
    jax.tree.map(assert_close, apply_module(module, factorized, x, **options), expected)
    encoded = original.apply(variables, x, method="encode")
    for method in ["encode", Autoencoder.encode, module.encode, lambda m, x: m.encoder(x)]:
        assert_close(module.apply(factorized, x, method=method), encoded)
    assert_close(module.bind(factorized).encode(x), encoded)
    assert module.width == 5
    assert inspect.signature(module.__call__) == inspect.signature(original.__call__)
    assert pickle.loads(pickle.dumps(module)).ranks == module.ranks
    with pytest.raises(ValueError, match="variables that factorize_model returned"):
        module.apply(variables, x)


def test_factorize_model_ranks_rebuild_structure_from_shapes_and_init():
    x = create_inputs(4, 6)
    module, variables = factorize_model(
        Autoencoder(), create_variables(Autoencoder(), x), variance=0.7
    )
    shapes = jax.eval_shape(Autoencoder().init, KEY, x)
    rebuilt, abstract = factorize_model(Autoencoder(), shapes, rank=module.ranks)
    assert rebuilt == module
    initialized = jax.jit(module.init)(KEY, x)
    assert_orthonormal(initialized["params"], count=1)
    for tree in (abstract, initialized):
        assert jax.tree.map(np.shape, tree) == jax.tree.map(np.shape, variables)


def test_factorize_model_keeps_partitioning():
    kernel_init = nn.with_logical_partitioning(nn.initializers.normal(), ("embed", "mlp"))
    layer = nn.Dense(6, kernel_init=kernel_init)
    x = create_inputs(2, 4)
    variables = create_variables(layer, x)
    module, factorized = factorize_model(layer, variables)
    specs = nn.get_partition_spec(factorized)["params"]
    assert specs["projection"]["projection_kernel"] == jax.P("embed", None)
    assert specs["model"]["kernel"] == jax.P(None, "mlp")
    assert_close(apply_module(module, factorized, x), apply_module(layer, variables, x))
    assert jax.tree.structure(collapse_model(module, factorized)[1]) == jax.tree.structure(
        variables
    )


class Handwritten(nn.Module):
    model_padding: str = "VALID"

    @nn.compact
    def __call__(self, x):
        x = hopejax.HopeConv(4, 2, padding=1, strides=2, model_padding=self.model_padding)(x)
        return nn.Dense(3)(hopejax.HopeDense(5, 2)(x))


def test_collapse_model_handwritten_layers_preserve_function():
    x = create_inputs(1, 8, 7, 3)
    variables = create_variables(Handwritten(), x)
    expected = apply_module(Handwritten(), variables, x)
    module, collapsed = collapse_model(*factorize_model(Handwritten(), variables), inputs=x)
    assert collapsed["params"]["HopeConv_0"]["kernel"].shape == (7, 7, 3, 4)
    assert_close(apply_module(module, collapsed, x), expected)
    assert_close(apply_module(*factorize_model(module, collapsed), x), expected)
    assert_close(apply_module(*collapse_model(Handwritten(), variables, mask="Dense"), x), expected)


@pytest.mark.parametrize("has_inputs", [False, True])
def test_collapse_model_inexact_pair_raises_with_path(has_inputs):
    x = create_inputs(1, 8, 8, 3)
    module = Handwritten("SAME")
    with pytest.raises(ValueError, match=r"pair at 'HopeConv_0'.*at the borders"):
        collapse_model(module, create_variables(module, x), inputs=x if has_inputs else None)


def test_factorize_model_with_params_instead_of_variables_raises():
    with pytest.raises(TypeError, match=r"with the key 'params', got \['kernel'\]"):
        factorize_model(nn.Dense(2), {"kernel": np.eye(2)})


def test_factorize_model_with_outlier_examples_keeps_their_layers_rank():
    class TwoLayers(nn.Module):
        @nn.compact
        def __call__(self, x, y):
            return nn.Dense(24)(x), nn.Dense(24)(y)

    rng = np.random.default_rng(0)
    x = np.float32(rng.standard_normal((2000, 24)) * 0.8 ** np.arange(24))
    y = x.copy()
    y[:20, 0] = 100  # As in a transformer's register tokens.
    layer = {"kernel": np.eye(24, dtype=np.float32), "bias": np.zeros(24, np.float32)}
    variables = {"params": {"Dense_0": layer, "Dense_1": layer}}
    module, _ = factorize_model(TwoLayers(), variables, compute=0.5, inputs=(x, y))
    assert abs(module.ranks["Dense_0"] - module.ranks["Dense_1"]) <= 1

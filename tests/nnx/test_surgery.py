"""Tests `factorize_model` and `collapse_model` for NNX against Flax's own layers."""

import json
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import hopejax
from hopejax.nnx import HopeConv, HopeDense, collapse_model, factorize_model, get_ranks
from tests.helpers.surgery import assert_close, assert_orthonormal, create_inputs, fill_randomly


def create_model(create_fn, *args, **kwargs):
    graphdef, state = nnx.split(
        nnx.eval_shape(lambda: create_fn(*args, rngs=nnx.Rngs(0), **kwargs))
    )
    return nnx.merge(graphdef, fill_randomly(state))


@nnx.jit
def call_model(model, x):
    return model(x)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 6, decode=False, use_bias=False, rngs=rngs)
        self.dense = nnx.Linear(6, 6, rngs=rngs)

    def __call__(self, x):
        return x + self.dense(self.attention(x))


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.vmap(Block)(rngs.split(3))

    def __call__(self, x):
        return nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.blocks)


class ConvNet(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Conv(6, 12, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(12, rngs=rngs)
        self.second = nnx.Conv(12, 12, (3, 3), strides=2, rngs=rngs)
        self.depthwise = nnx.Conv(12, 12, (3, 3), feature_group_count=12, rngs=rngs)

    def __call__(self, x, *, scale=1.0):
        return scale * self.depthwise(self.second(nnx.relu(self.norm(self.first(x)))))


@pytest.mark.parametrize(
    ("options", "rank"),
    [
        ({"kernel_size": 3, "padding": "CAUSAL", "kernel_dilation": 2, "use_bias": False}, None),
        ({"kernel_size": (3, 2), "strides": 2, "feature_group_count": 2}, None),
        ({"kernel_size": (2, 3, 2), "padding": "REFLECT", "use_bias": False}, 99),
        ({"kernel_size": (3, 2), "strides": (2, 3), "padding": "CIRCULAR"}, (99, "separable")),
        (
            {"kernel_size": (2, 3), "padding": ((1, 2), 1), "input_dilation": (2, 3)},
            (99, "separable"),
        ),
    ],
)
def test_factorize_model_convolution_at_full_rank_preserves_function(options, rank):
    layer = create_model(nnx.Conv, 4, 6, **options)
    x = create_inputs(2, *[5] * len(layer.kernel_size), 4)
    small = factorize_model(layer, rank=rank)
    assert_close(call_model(small, x), call_model(layer, x))
    assert_orthonormal(nnx.state(small), count=1)
    assert (small.bias is None) == (layer.bias is None)
    plain = collapse_model(small)
    assert nnx.graphdef(plain) == nnx.graphdef(layer)
    assert_close(plain.kernel[...], layer.kernel[...])


def test_factorize_model_separable_rank_does_not_separate_dense_axes():
    layer = create_model(nnx.LinearGeneral, (2, 3, 4), 5, axis=(-3, -2, -1))
    x = create_inputs(2, 2, 3, 4)
    small = factorize_model(layer, rank=(99, "separable"))
    assert get_ranks(small) == {"": 5}
    assert_close(call_model(small, x), call_model(layer, x))


def test_factorize_model_abstract_parameters_accept_only_full_variance():
    layer = nnx.eval_shape(lambda: nnx.Linear(5, 9, rngs=nnx.Rngs(0)))
    assert get_ranks(factorize_model(layer, variance=1.0)) == {"": 5}
    with pytest.raises(ValueError, match=r"^variance=0\.5 requires concrete"):
        factorize_model(layer, variance=0.5)


def test_factorize_model_scanned_attention_preserves_function():
    model = create_model(Transformer)
    x = create_inputs(2, 5, 6)
    small = factorize_model(model)
    assert_close(call_model(small, x), call_model(model, x))
    assert_orthonormal(nnx.state(small), count=5)
    assert type(model.blocks.dense) is nnx.Linear


def test_factorize_model_stack_with_inputs_uses_each_layers_inputs():
    model = create_model(Transformer).blocks.dense
    subspaces = create_inputs(3, 2, 6)
    x = create_inputs(3, 4000, 2, seed=1) @ subspaces + 1

    class Ensemble(nnx.Module):
        def __init__(self):
            self.layers = model

        def __call__(self, x):
            return nnx.vmap(lambda layer, x: layer(x))(self.layers, x)

    expected = call_model(Ensemble(), x)
    small = factorize_model(Ensemble(), variance=0.99, inputs=x)
    assert get_ranks(small) == {"layers": 2}
    np.testing.assert_allclose(call_model(small, x), expected, atol=0.01)


def test_factorize_model_dilated_groups_with_inputs_preserve_outputs():
    layer = create_model(
        nnx.Conv, 4, 8, 2, padding="VALID", kernel_dilation=2, feature_group_count=2, use_bias=False
    )
    # The patches of each group span two directions: one for each tap.
    x = create_inputs(64, 40, 1) * np.float32([1, 2, -3, 1])
    expected = call_model(layer, x)
    with_inputs = call_model(factorize_model(layer, rank=2, inputs=x), x)
    np.testing.assert_allclose(with_inputs, expected, atol=0.01)
    assert np.abs(call_model(factorize_model(layer, rank=2), x) - expected).max() > 0.1


def test_factorize_model_rank_gives_truncated_svd():
    layer = create_model(nnx.Linear, 5, 9)
    left, values, right = np.linalg.svd(layer.kernel[...], full_matrices=False)
    expected = left[:, :2] * values[:2] @ right[:2]
    assert_close(collapse_model(factorize_model(layer, rank=2)).kernel[...], expected)
    traced = nnx.jit(lambda layer: collapse_model(factorize_model(layer, rank=2)))(layer)
    assert_close(traced.kernel[...], expected)


@pytest.mark.slow
def test_factorize_model_compute_meets_budget_and_ranks_restore_checkpoint(tmp_path):
    model = create_model(ConvNet)
    x = create_inputs(2, 8, 8, 6)
    model.first.kernel.set_value(create_inputs(3, 1, 6, 1) * create_inputs(3, 1, 12))
    model.norm.var.set_value(np.ones(12, np.float32))
    statistics = np.array(model.norm.mean[...])
    small = factorize_model(model, compute=0.25, inputs=x, call_kwargs={"scale": 2.0})
    np.testing.assert_array_equal([small.norm.mean[...], model.norm.mean[...]], [statistics] * 2)
    assert type(small.depthwise) is nnx.Conv
    cost = 16 * small.depthwise.kernel.size
    for layer, size in [(small.first, 8), (small.second, 4)]:
        width = 8 if layer.factorization.separable else size
        cost += size * width * layer.projection_kernel.size + size**2 * layer.model.kernel.size
    assert 0.2 < cost / (64 * 648 + 16 * 1296 + 16 * 108) <= 0.25
    assert get_ranks(small)["first"] == (1, "separable")

    ranks = json.loads(json.dumps(get_ranks(small)))
    abstract = nnx.eval_shape(lambda: factorize_model(ConvNet(nnx.Rngs(1)), rank=ranks))
    graphdef, state = nnx.split(abstract)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(small))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graphdef, checkpointer.restore(tmp_path / "state", state))
    assert_close(call_model(restored, x), call_model(small, x))


@pytest.mark.slow
def test_factorize_model_result_trains_under_stiefel_without_mask():
    layer = create_model(
        lambda rngs: nnx.vmap(lambda rngs: nnx.Linear(6, 4, use_bias=False, rngs=rngs))(
            rngs.split(3)
        )
    )
    params = nnx.state(factorize_model(layer, rank=2))
    optimizer = hopejax.stiefel(optax.sgd(0.1))

    @jax.jit
    def update_params(params, gradients):
        updates, _ = optimizer.update(gradients, optimizer.init(params), params)
        return optax.apply_updates(params, updates)

    updated = update_params(params, fill_randomly(params))
    assert_orthonormal(updated, count=1)
    assert not np.allclose(jax.tree.leaves(updated)[1], jax.tree.leaves(params)[1], atol=1e-3)


class DoubledLinear(nnx.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class SignedParam(nnx.Param):
    def get_value(self, **kwargs):
        return jnp.sign(super().get_value(**kwargs))


class Mixed(nnx.Module):
    def __init__(self, rngs):
        self.plain = nnx.Linear(4, 4, rngs=rngs)
        self.same = nnx.data((self.plain,))
        self.doubled = DoubledLinear(4, 4, rngs=rngs)
        self.masked = nnx.Conv(4, 4, 1, mask=jnp.ones((1, 4, 4)), rngs=rngs)
        self.transposed = nnx.ConvTranspose(4, 4, 1, rngs=rngs)
        self.pair = HopeDense(4, 4, 2, rngs=rngs)
        self.embed = nnx.Embed(4, 4, rngs=rngs)
        self.tied = nnx.Linear(4, 4, rngs=rngs)
        self.tied.kernel = self.embed.embedding
        self.signed = nnx.Linear(4, 4, rngs=rngs)
        self.signed.kernel = SignedParam(self.signed.kernel[...])


def test_factorize_model_unsupported_layers_are_logged_and_shared_layers_stay_shared(caplog):
    model = create_model(Mixed)
    with caplog.at_level(logging.INFO, "hopejax"):
        small = factorize_model(model)
    assert get_ranks(small) == {"plain": 4}
    assert small.same[0] is small.plain
    assert small.tied.kernel is small.embed.embedding
    assert_close(small.plain.kernel[...], model.plain.kernel[...])
    for message in [
        "Factorized plain: rank 4 of 4",
        "Skipped doubled: its class must inherit Linear.__call__, got DoubledLinear",
        "Skipped masked: its option mask must have the default value, got an array",
        "Skipped transposed: its type must be one of Conv, Linear, LinearGeneral",
        "Skipped pair/model: it is the model layer",
        "Skipped signed: its kernel must use the default Variable.get_value, got a SignedParam",
        "Skipped tied: its kernel must belong to this layer alone",
    ]:
        assert message in caplog.text


@pytest.mark.parametrize("has_positional_mode", [False, True])
def test_factorize_model_with_inputs_runs_in_evaluation_mode(has_positional_mode):
    class Regularized(nnx.Module):
        def __init__(self, rngs):
            self.dropout = nnx.Dropout(0.5)
            self.dense = nnx.Linear(4, 4, rngs=rngs)

        def __call__(self, x, train=True):
            assert self.dropout.deterministic and not train
            return self.dense(x)

    x = create_inputs(2, 4)
    inputs = (x, False) if has_positional_mode else x
    assert not factorize_model(create_model(Regularized), inputs=inputs).dropout.deterministic


def test_factorize_model_that_depends_on_layer_type_fails_verification():
    class Inspecting(nnx.Module):
        def __init__(self, rngs):
            self.dense = nnx.Linear(4, 4, rngs=rngs)

        def __call__(self, x):
            return self.dense(x) if isinstance(self.dense, nnx.Linear) else x

    with pytest.raises(ValueError, match="must compute the same outputs"):
        factorize_model(create_model(Inspecting), inputs=create_inputs(2, 4))


@pytest.mark.parametrize("mask", ["^first$", "first/kernel", nnx.PathContains("first")])
def test_factorize_model_mask_selects_layers(mask):
    assert get_ranks(factorize_model(create_model(ConvNet), mask=mask, rank=3)) == {"first": 3}


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_factorize_model_keeps_dtype_and_sharding(axis_type):
    mesh = jax.make_mesh((2, 2), ("rows", "columns"), (axis_type,) * 2)
    with jax.set_mesh(mesh):
        metadata = {"out_sharding": ("rows", "columns"), "tag": "large"}
        layer = nnx.Linear(
            4, 6, param_dtype=jnp.bfloat16, kernel_metadata=metadata, rngs=nnx.Rngs(0)
        )
        x = jnp.ones((2, 4), jnp.bfloat16)
        small = factorize_model(layer, rank=2, inputs=x)
        assert call_model(small, x).dtype == jnp.bfloat16
        traced = nnx.jit(lambda layer: factorize_model(layer, rank=2))(layer)
        if axis_type == jax.sharding.AxisType.Explicit:
            assert traced.model.kernel[...].sharding.spec == jax.P(None, "columns")
        kernels = [small.projection_kernel, small.model.kernel, collapse_model(small).kernel]
    expected_names = [("rows", None), (None, "columns"), ("rows", "columns")]
    for kernel, names in zip(kernels, expected_names, strict=True):
        assert (kernel.out_sharding, kernel.tag, kernel.dtype) == (names, "large", jnp.bfloat16)
        assert kernel[...].sharding.is_equivalent_to(jax.NamedSharding(mesh, jax.P(*names)), 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rank": 0}, "rank must be a positive integer"),
        ({"rank": {"first": 1.5}}, r"rank\['first'\] must be"),
        ({"rank": {"third": 1}}, "key of rank must be the path"),
        ({"rank": {"depthwise": (1, "separable")}}, "only for an ungrouped convolution"),
        ({"rank": 2, "variance": 0.5}, "at most one of"),
        ({"variance": 50}, "variance must be a fraction"),
        ({"compute": 0.5}, "requires inputs"),
        ({"call_kwargs": {"scale": 1}}, "requires inputs"),
        ({"inputs": np.zeros((0, 8, 8, 6))}, "inputs must contain at least one non-empty"),
        ({"mask": "third"}, "mask must select at least one layer"),
    ],
)
def test_factorize_model_invalid_argument_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        factorize_model(create_model(ConvNet), **arguments)


@pytest.mark.parametrize(
    "options",
    [
        {"model_kernel_size": (1, 1), "strides": 2, "feature_group_count": 2},
        {"padding": "CIRCULAR", "model_kernel_dilation": 2},
        {"padding": 1, "strides": 2, "kernel_dilation": 3, "model_padding": "VALID"},
    ],
)
def test_collapse_model_hope_conv_gives_equal_convolution(options):
    pair = create_model(HopeConv, 4, 6, 2, **options)
    x = create_inputs(1, 12, 11, 4)
    plain = collapse_model(pair)
    assert type(plain) is nnx.Conv
    assert_close(call_model(plain, x), call_model(pair, x))


def test_collapse_model_inexact_pair_raises_with_path():
    model = create_model(
        lambda rngs: nnx.Sequential(HopeDense(4, 4, 2, rngs=rngs), HopeConv(4, 4, 2, rngs=rngs))
    )
    with pytest.raises(ValueError, match=r"pair at 'layers/1'.*at the borders"):
        collapse_model(model)
    layers = collapse_model(model, mask="layers/0").layers
    assert [type(layer) for layer in layers] == [nnx.Linear, HopeConv]

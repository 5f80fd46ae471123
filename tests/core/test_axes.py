"""Tests kernel layouts: explicit `KernelAxes`, and the validation of the default."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import hopejax
from hopejax import KernelAxes
from hopejax.core.axes import select_kernels
from tests.helpers import reference

pytestmark = pytest.mark.slow


# A shape, its axes, and a function that splits such an array into its (D, M) matrices.
LAYOUTS = {
    "1-D": ((3, 2, 4), KernelAxes(), lambda kernel: [kernel.reshape(6, 4)]),
    "transposed": ((4, 6), KernelAxes(filters=0), lambda kernel: [kernel.T]),
    "permuted": (
        (4, 5, 2),
        KernelAxes(0, stack=2),
        lambda kernel: [kernel[..., 0].T, kernel[..., 1].T],
    ),
    "attention": ((8, 2, 3), KernelAxes(filters=[-2, -1]), lambda kernel: [kernel.reshape(8, 6)]),
    "per head": ((8, 2, 3), KernelAxes(stack=1), lambda kernel: [kernel[:, 0], kernel[:, 1]]),
    "scan": ((2, 3, 3, 2, 4), KernelAxes(stack=0), lambda kernel: list(kernel.reshape(2, 18, 4))),
    "two stacks": (
        (2, 3, 5, 4),
        KernelAxes(stack=(0, 1)),
        lambda kernel: list(kernel.reshape(6, 5, 4)),
    ),
    "grouped": ((3, 2, 6), KernelAxes(groups=2), lambda kernel: np.hsplit(kernel.reshape(6, 6), 2)),
    "depthwise": ((3, 1, 4), KernelAxes(groups=4), lambda kernel: np.hsplit(kernel[:, 0], 4)),
    "stacked groups": (
        (2, 5, 6),
        KernelAxes(stack=0, groups=2),
        lambda kernel: [half for layer in kernel for half in np.hsplit(layer, 2)],
    ),
}


@jax.jit(static_argnames="axes")
def run_step_and_report(params, axes):
    tx = hopejax.hope(optax.sgd(0.1), 1.0, "w", axes=axes)
    updates, _ = tx.update(jax.tree.map(jnp.zeros_like, params), tx.init(params), params)
    report = hopejax.orthogonality_report(params, "w", axes=axes)
    return optax.apply_updates(params, updates), report


@pytest.mark.parametrize("name", LAYOUTS)
def test_transforms_with_axes_constrain_each_matrix_independently(name, normal):
    shape, axes, split_fn = LAYOUTS[name]
    kernel = normal(*shape)
    matrices = split_fn(kernel)
    params, report = run_step_and_report({"w": kernel}, axes)
    for before, after in zip(matrices, split_fn(np.asarray(params["w"])), strict=True):
        updated = before - 0.1 * reference.compute_gradient(before)
        scale = np.linalg.norm(before, axis=0) / np.linalg.norm(updated, axis=0)
        assert_allclose(after, updated * scale, atol=2e-6)
    pairs = np.triu_indices(matrices[0].shape[1], 1)
    cosines = np.concatenate([reference.compute_correlations(matrix)[pairs] for matrix in matrices])
    mean = cosines.mean() if cosines.size else 0
    condition_number = max(map(np.linalg.cond, matrices))
    expected = (cosines.sum(), mean, cosines.max(initial=0), condition_number)
    assert_allclose(report["w"], expected, rtol=1e-4)


def test_axes_dict_with_several_matches_uses_the_first(normal):
    kernel = normal(4, 4)
    axes = {"^ab": KernelAxes(groups=4), "^a": KernelAxes(filters=0)}
    report = hopejax.orthogonality_report(dict.fromkeys(["a", "ab", "c"], kernel), True, axes=axes)
    expected = [reference.compute_penalty(kernel.T), 0, reference.compute_penalty(kernel)]
    assert_allclose([stats.penalty for stats in report.values()], expected, rtol=1e-5)


def stack_module(module):
    return nn.vmap(module, variable_axes={"params": 0}, split_rngs={"params": True})


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4, use_bias=False)(nn.RMSNorm()(x))


class ScanParent(nn.Module):
    @nn.compact
    def __call__(self, x):
        return stack_module(nn.Dense)(4, use_bias=False)(x)


def get_param_shapes(module):
    return jax.eval_shape(module.init, jax.random.key(0), jnp.ones((2, 4, 4, 4, 8)))


@pytest.mark.parametrize(
    ("module", "mask", "reason"),
    [
        (nn.MultiHeadAttention(2), "query/kernel", "bias has shape"),
        (nn.MultiHeadAttention(2, use_bias=False), "value", "attention layer"),
        (stack_module(nn.MultiHeadAttention)(2, use_bias=False), "out", "attention layer"),
        (stack_module(nn.Conv)(4, (3,)), "kernel", "bias has shape"),
        (stack_module(Block)(), "kernel", "RMSNorm_0/scale in the same block"),
        (ScanParent(), "kernel", "scan or vmap"),
        (stack_module(hopejax.HopeDense)(4, 2), None, "bias has shape"),
        (stack_module(hopejax.HopeConv)(4, 2, (3,)), None, "bias has shape"),
        (stack_module(hopejax.HopeConv)(4, 2, use_bias=False), None, "stack of projections"),
        (stack_module(hopejax.Projection)(2, ()), None, "stack of projections"),
    ],
)
def test_default_axes_with_stacked_or_multi_head_kernel_raise(module, mask, reason):
    with pytest.raises(ValueError, match=f"{reason}.*KernelAxes"):
        hopejax.hope(optax.sgd(0.1), 0.1, mask).init(get_param_shapes(module))


@pytest.mark.parametrize(
    ("module", "mask"),
    [
        (nn.Conv(4, (3,), use_bias=False), "kernel"),
        (nn.Conv(4, (3, 3, 3)), "kernel"),
        (hopejax.Projection(2), None),
        (hopejax.HopeConv(4, 2, (3,)), None),
        (hopejax.HopeConv(4, 2, (3, 3, 3)), None),
        (nn.MultiHeadAttention(2), "out/kernel"),
        (nn.MultiHeadAttention(2, use_bias=False), "out"),
    ],
)
def test_default_axes_with_unstacked_kernel_of_any_rank_are_accepted(module, mask):
    report = jax.eval_shape(
        lambda params: hopejax.orthogonality_report(params, mask), get_param_shapes(module)
    )
    assert len(report) == 1


@pytest.mark.parametrize(
    ("axes", "error", "message"),
    [
        (KernelAxes(stack=3), ValueError, r"axes must be in \[-3, 3\) .* got .*stack=3"),
        (KernelAxes(stack=2), ValueError, "must not repeat an axis"),
        (KernelAxes(stack=(0, 1)), ValueError, "must have an input axis"),
        (KernelAxes(groups=3), ValueError, "divisor of the 4 filters .* got 3"),
        ({"typo": KernelAxes()}, ValueError, "axes key 'typo' must match .* kernels: w"),
        (0, TypeError, "KernelAxes"),
    ],
)
def test_transform_init_with_invalid_axes_raises(axes, error, message):
    with pytest.raises(error, match=message):
        hopejax.normalize_filters("w", axes=axes).init({"w": np.ones((2, 6, 4))})


@pytest.mark.parametrize(
    ("module", "mask", "invalid_axes", "expected"),
    [
        (stack_module(nn.MultiHeadAttention)(2), "query/kernel", {"stack": 0}, (-2, -1)),
        (stack_module(nn.MultiHeadAttention)(2, use_bias=False), "query", {"stack": 0}, (-2, -1)),
        (stack_module(nn.MultiHeadAttention)(2), "key/kernel", {"filters": (-2, -1)}, (-2, -1)),
        (stack_module(nn.Conv)(4, (3,)), "kernel", {}, -1),
        (stack_module(hopejax.HopeDense)(5, 3), None, {}, -1),
    ],
)
def test_axes_that_contradict_the_bias_raise_with_complete_axes(
    module, mask, invalid_axes, expected
):
    params = get_param_shapes(module)
    filters = "" if expected == -1 else f"filters={expected}, "
    suggestion = re.escape(f"Pass axes=hopejax.KernelAxes({filters}stack=0).")
    for axes in (None, KernelAxes(**invalid_axes)):
        with pytest.raises(ValueError, match=suggestion):
            hopejax.normalize_filters(mask, axes=axes).init(params)
    hopejax.normalize_filters(mask, axes=KernelAxes(expected, stack=0)).init(params)


def test_per_head_axes_with_attention_bias_are_accepted():
    params = get_param_shapes(stack_module(nn.MultiHeadAttention)(2))
    tx = hopejax.hope(optax.sgd(0.1), 0.1, "query/kernel", axes=KernelAxes(stack=(0, -2)))
    assert tx.init(params)[2].filter_lengths["params/query/kernel"].shape == (2, 1, 2, 4)


def test_stack_with_short_parameter_names_raises():
    with pytest.raises(ValueError, match=r"KernelAxes\(stack=0\)"):
        hopejax.orthonormalize({"w": np.ones((3, 8, 4)), "b": np.ones((3, 4))}, "w")


@pytest.mark.parametrize("name", ["transposed", "attention", "scan", "stacked groups"])
def test_filter_correlations_with_axes_matches_each_matrix(name, normal):
    shape, axes, split_fn = LAYOUTS[name]
    kernel = normal(*shape)
    expected = np.squeeze([reference.compute_correlations(matrix) for matrix in split_fn(kernel)])
    actual = hopejax.filter_correlations(kernel, axes=axes)
    assert actual.shape == expected.shape
    assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    "shapes",
    [
        {"weight": (8, 4, 3, 3), "bias": (8, 1, 1)},
        {"weight": (4, 4), "bias": (4,)},
        {"weight_ih": (8, 4)},
        {"conv.weight": (8, 4, 3, 3)},
        {"w": (8, 4), "b": (8,)},
        {"kernel": (3, 3, 8, 4), "bias": (8,)},
    ],
)
def test_default_axes_with_ambiguous_filter_axis_raise(shapes):
    params = {"layer": {name: np.ones(shape) for name, shape in shapes.items()}}
    mask = next(iter(shapes))
    filter_axis = 2 if mask == "kernel" else 0
    for function in (
        hopejax.hope(optax.sgd(0.1), 0.1, mask).init,
        lambda params: hopejax.orthogonality_report(params, mask),
    ):
        with pytest.raises(ValueError, match=rf"KernelAxes\(filters={filter_axis}\)"):
            function(params)
    axes = hopejax.KernelAxes(filters=filter_axis)
    hopejax.hope(optax.sgd(0.1), 0.1, mask, axes=axes).init(params)


def test_default_axes_with_bias_on_last_axis_are_accepted():
    hopejax.normalize_filters("weight").init({"weight": np.ones((8, 4)), "bias": np.ones(4)})


@pytest.mark.parametrize(
    ("name", "shape", "model_shape", "expected"),
    [
        ("projection", (3, 3, 2, 8), (3, 3, 4, 6), KernelAxes(groups=2)),
        ("projection", (3, 2, 8), (1, 8, 6), KernelAxes()),
        ("projection_stack1", (5, 9, 8), (5, 8, 6), KernelAxes(stack=0)),
        ("projection_stack2", (5, 2, 9, 4), (5, 4, 6), KernelAxes(stack=(0, 1))),
    ],
)
def test_select_kernels_pair_without_bias_infers_axes(name, shape, model_shape, expected):
    params = {
        name: {"projection_kernel": np.ones(shape)},
        "model": {"kernel": np.ones(model_shape)},
    }
    [(_, axes)] = select_kernels(params, None, None).values()
    assert axes == expected

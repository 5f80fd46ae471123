import re
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import hopejax
from hopejax.core import masks
from hopejax.core.masks import (
    PROJECTION_KERNEL,
    flatten_with_paths,
    record_filter_selection,
    select_paths,
)
from tests.helpers import reference

ONES = np.ones((4, 2), "float32")


PARAMS = {
    "Conv_0": {"kernel": ONES, "bias": ONES[0]},
    "Dense_0": {"kernel": ONES},
    "any_name": {PROJECTION_KERNEL: ONES, f"not_{PROJECTION_KERNEL}": ONES},
}


def create_mask_by_key(params):
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (None, [f"any_name/{PROJECTION_KERNEL}"]),
        ("Conv_0/kernel", ["Conv_0/kernel"]),
        (re.compile("^dense", re.IGNORECASE), ["Dense_0/kernel"]),
        (create_mask_by_key, ["Conv_0/kernel", "Dense_0/kernel"]),
        (create_mask_by_key(PARAMS), ["Conv_0/kernel", "Dense_0/kernel"]),
        ({"Conv_0": False, "Dense_0": True, "any_name": False}, ["Dense_0/kernel"]),
    ],
)
@pytest.mark.parametrize("wrap_fn", [lambda tree: tree, nn.FrozenDict])
def test_select_paths_with_each_mask_type_returns_expected_paths(mask, expected, wrap_fn):
    assert select_paths(wrap_fn(PARAMS), mask) == expected


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ("conv", r"(?s)mask 'conv' selects no parameter.*Conv_0/bias.*Dense_0/kernel"),
        (False, "selects no parameter"),
        ("*kernel", r"mask must be a valid regular expression, got '\*kernel'"),
        ("Conv_0", r"Conv_0/bias: kernel must have an input axis.* got shape \(2,\)"),
        ({"Conv_0": False, "Dense_9": True}, "no entry for Dense_0/kernel"),
        (["Conv_0/kernel", "Dense_0/kernel"], r"Join several patterns with '\|'"),
    ],
)
def test_transform_init_with_invalid_mask_raises(mask, message):
    for tx in hopejax.add_orthogonal_penalty(0.1, mask), hopejax.normalize_filters(mask):
        with pytest.raises(ValueError, match=message):
            tx.init(PARAMS)


def test_default_mask_without_projections_raises_with_paths():
    with pytest.raises(ValueError, match=r"(?s)default mask.*Dense_0/kernel"):
        hopejax.hope(optax.sgd(0.1), 0.1).init({"Dense_0": {"kernel": ONES}})


def test_flatten_with_paths_with_list_and_named_tuple_uses_indices_and_field_names():
    class Attention(NamedTuple):
        key: Any
        value: Any

    assert list(flatten_with_paths([Attention(ONES, ONES)])) == ["0/key", "0/value"]


def test_transform_with_boxed_parameters_preserves_boxes(normal):
    kernel = normal(6, 4)
    params = {PROJECTION_KERNEL: nn.Partitioned(kernel, names=(None, "model"))}
    tx = hopejax.add_orthogonal_penalty(1.0)
    update = jax.jit(tx.update)(params, tx.init(params), params)[0][PROJECTION_KERNEL]
    assert update.names == (None, "model")
    assert_allclose(update.value, kernel + reference.compute_gradient(kernel), atol=1e-5)


@pytest.mark.parametrize("mask_type", ["regex", "function", "tree", "dict"])
def test_mask_on_nnx_model_selects_same_paths_as_linen(mask_type):
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.Conv_0 = nnx.Conv(2, 4, (3, 3), rngs=rngs)
            self.value = nnx.Linear(4, 3, rngs=rngs)

    def select_convolutions(params):
        return jax.tree.map(lambda leaf: leaf.ndim == 4, params)

    model = Model(nnx.Rngs(0))
    mask = {
        "regex": "^Conv_0/kernel$",
        "function": select_convolutions,
        "tree": select_convolutions(nnx.state(model)),
        "dict": {"Conv_0": {"kernel": True, "bias": False}, "value": False},
    }[mask_type]
    conv = np.array(model.Conv_0.kernel[...])
    dense = np.array(model.value.kernel[...])
    tx = hopejax.hope(optax.sgd(0.1), 1.0, mask, normalize=False)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    zeros = jax.tree.map(np.zeros_like, nnx.state(model))
    nnx.jit(lambda optimizer, model: optimizer.update(model, zeros))(optimizer, model)
    assert_allclose(
        model.Conv_0.kernel[...], conv - 0.1 * reference.compute_gradient(conv), atol=1e-6
    )
    assert (model.value.kernel[...] == dense).all()
    assert list(hopejax.orthogonality_report(nnx.state(model), mask)) == ["Conv_0/kernel"]


class Constrained(nnx.Param):
    pass


class Stack(nnx.Module):
    def __init__(self, constrained_index=1):
        self.layers = nnx.List([nnx.Dict(kernel=nnx.Param(ONES + np.eye(4, 2))) for _ in range(2)])
        self.layers[constrained_index] = nnx.Dict(kernel=Constrained(ONES + np.eye(4, 2), tag="a"))


@pytest.mark.parametrize(
    "mask",
    [
        nnx.PathContains(1),
        nnx.filterlib.PathIn(("layers", 1, "kernel")),
        nnx.All(nnx.PathContains("kernel"), nnx.Not(nnx.PathContains(0))),
        [nnx.PathContains("missing"), nnx.PathContains(1)],
        lambda path, value: path[1] == 1 and value.ndim == 2,
    ],
)
def test_select_paths_with_path_filter_selects_same_in_any_pytree(mask):
    plain = {"layers": [{"kernel": ONES}, {"kernel": ONES}]}
    for params in plain, Stack(), nnx.state(Stack()):
        assert select_paths(params, mask) == ["layers/1/kernel"]


@pytest.mark.parametrize(
    ("mask", "index"),
    [(Constrained, 1), (nnx.Not(Constrained), 0), (nnx.WithTag("a"), 1), ([Constrained], 1)],
)
def test_variable_filter_in_nnx_optimizer_updates_only_selected_kernel(mask, index):
    model = Stack()
    kernel = ONES + np.eye(4, 2)
    tx = hopejax.hope(optax.sgd(0.1), 1.0, mask, normalize=False)
    nnx.Optimizer(model, tx, wrt=nnx.Param).update(
        model, jax.tree.map(np.zeros_like, nnx.state(model))
    )
    expected = kernel - 0.1 * reference.compute_gradient(kernel)
    assert_allclose(model.layers[index].kernel[...], expected, atol=1e-6)
    assert (model.layers[1 - index].kernel[...] == kernel).all()


def test_variable_filter_without_variables_raises_if_unknown_or_ambiguous():
    mask = nnx.All(Constrained)
    arrays = nnx.as_pure(nnx.state(Stack()))
    with pytest.raises(ValueError, match="selects no parameter"):
        select_paths(arrays, mask)
    for index in range(2):
        record_filter_selection(nnx.state(Stack(index)), mask)
    with pytest.raises(ValueError, match="separate filter object"):
        select_paths(arrays, mask)


def test_record_filter_selection_releases_unused_filter():
    mask = nnx.All(Constrained)
    record_filter_selection(nnx.state(Stack()), mask)
    assert select_paths(nnx.as_pure(nnx.state(Stack())), mask) == ["layers/1/kernel"]
    mask_id = id(mask)
    assert mask_id in masks._variable_selections
    del mask
    assert mask_id not in masks._variable_selections


def test_select_paths_with_optional_second_parameter_calls_function_on_params():
    def create_mask(params, value=True):
        return {name: value and name == "Dense_0" for name in params}

    assert select_paths(PARAMS, create_mask) == ["Dense_0/kernel"]

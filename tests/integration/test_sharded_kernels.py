"""Tests the penalties and transformations on kernels that are sharded over devices."""

import contextlib
import functools

import jax
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import hopejax
from hopejax import KernelAxes
from hopejax.penalty import PENALTIES
from tests.helpers.arrays import sample_normal

pytestmark = pytest.mark.slow


def test_kernel_shard_inside_shard_map_raises():
    mesh = jax.make_mesh((2,), ("a",), axis_types=(AxisType.Auto,))

    def trace_orthonormalize(kernel, spec, axes=None):
        def orthonormalize_shard(kernel):
            return hopejax.orthonormalize(kernel, True, axes=axes)

        mapped = jax.shard_map(orthonormalize_shard, mesh=mesh, in_specs=spec, out_specs=spec)
        return jax.eval_shape(mapped, kernel).shape

    with pytest.raises(ValueError, match="only one shard"):
        trace_orthonormalize(sample_normal(6, 4), jax.P(None, "a"))
    assert trace_orthonormalize(sample_normal(6, 4), jax.P()) == (6, 4)
    stacked = sample_normal(2, 6, 4)
    assert trace_orthonormalize(stacked, jax.P("a"), KernelAxes(stack=0)) == stacked.shape


@jax.jit
def run_stacked_step(params):
    axes = {"1": KernelAxes(stack=0)}
    tx = hopejax.hope(optax.sgd(0.1), 1.0, mask=True, axes=axes)
    updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
    report = hopejax.orthogonality_report(params, mask=True, axes=axes)
    return optax.apply_updates(params, updates), report


def shard_array(array, axis_type, *spec):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(axis_type, axis_type))
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*spec)))


@pytest.mark.parametrize(
    ("axis_type", "set_mesh"),
    [(AxisType.Auto, False), (AxisType.Explicit, False), (AxisType.Explicit, True)],
)
def test_hope_with_sharded_kernels_matches_unsharded_and_preserves_sharding(axis_type, set_mesh):
    params = [sample_normal(3, 3, 2, 4), sample_normal(2, 6, 4, seed=1)]
    sharded = [shard_array(params[0], axis_type, None, None, "a", "b")]
    sharded.append(shard_array(params[1], axis_type, "a", "b", None))
    with jax.set_mesh(sharded[0].sharding.mesh) if set_mesh else contextlib.nullcontext():
        result = run_stacked_step(sharded)
    jax.tree.map(
        functools.partial(assert_allclose, rtol=1e-5, atol=1e-6), result, run_stacked_step(params)
    )
    for before, after in zip(sharded, result[0], strict=True):
        assert after.sharding.is_equivalent_to(before.sharding, before.ndim)


@pytest.mark.parametrize("name", PENALTIES)
def test_penalties_with_explicit_sharding_match_unsharded(name):
    kernel = sample_normal(3, 2, 4)
    sharded = shard_array(kernel, AxisType.Explicit, None, "a", "b")
    function = jax.jit(jax.value_and_grad(PENALTIES[name]))
    with jax.set_mesh(sharded.sharding.mesh):
        result = function(sharded)
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-4, atol=1e-5), result, function(kernel))

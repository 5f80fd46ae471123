"""Converts between a model's parameters and the NumPy arrays on which surgery operates."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from hopejax.ops.isolation import isolate_products
from hopejax.surgery.layouts import Factorization


def is_abstract(tree: Any) -> bool:
    """Returns whether any leaf of `tree` is a tracer or a `jax.ShapeDtypeStruct`."""
    abstract_types = (jax.core.Tracer, jax.ShapeDtypeStruct)
    return any(isinstance(leaf, abstract_types) for leaf in jax.tree.leaves(tree))


def _get_sharding(array: Any) -> Any:
    """Returns the sharding of `array`, or None if it has none, like a NumPy array.

    The sharding of a tracer includes only explicit mesh axes.
    """
    if isinstance(array, jax.core.Tracer):
        return jax.typeof(array).sharding
    return getattr(array, "sharding", None)


def _get_axis_names(array: Any) -> tuple[Any, ...]:
    """Returns the mesh axis names of each axis of `array`, with None for an unsharded axis."""
    sharding = _get_sharding(array)
    names = tuple(sharding.spec) if isinstance(sharding, NamedSharding) else ()
    return names + (None,) * (array.ndim - len(names))


def cast_and_shard(values: Any, reference: Any, axis_names: tuple[Any, ...] | None = None) -> Any:
    """Converts `values` to the array type, dtype and devices of the array `reference`.

    If `reference` is on a mesh, `axis_names` is the partition spec of the result. It defaults to
    that of `reference`.
    """
    if axis_names is None:
        axis_names = _get_axis_names(reference)
    sharding = _get_sharding(reference)
    if isinstance(sharding, NamedSharding):
        sharding = sharding.update(spec=PartitionSpec(*axis_names))
    if isinstance(values, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(values.shape, reference.dtype, sharding=sharding)
    if isinstance(values, jax.core.Tracer):
        is_sharded = isinstance(sharding, NamedSharding) and any(axis_names)
        values = jax.sharding.reshard(values, sharding) if is_sharded else values
        return values.astype(reference.dtype)
    values = np.asarray(values, reference.dtype)
    if not isinstance(reference, jax.Array):
        return values
    is_placed = reference.committed or isinstance(sharding, NamedSharding)
    return jax.device_put(values, sharding if is_placed else None)


def convert_factors(
    factorization: Factorization, factors: tuple[Any, Any], kernel: Any
) -> tuple[Any, Any]:
    """Converts the two `factors` of `kernel` to its array type, dtype and sharding.

    `factors` holds the kernels of the projection and the model layer, in the layout that
    `factorization` describes.
    """
    projection_names, model_names = factorization.split_axis_names(_get_axis_names(kernel))
    projection, model = factors
    projection = cast_and_shard(projection, kernel, projection_names)
    return projection, cast_and_shard(model, kernel, model_names)


def compute_kernel(factorization: Factorization, projection: Any, model: Any) -> jax.Array:
    """Multiplies the factor kernels `projection` and `model`, laid out as in `factorization`.

    The computation can be traced and differentiated.
    """
    einsum_fn = functools.partial(jnp.einsum, precision="highest")
    multiply_fn = functools.partial(factorization.multiply_factors, einsum_fn=einsum_fn)
    return isolate_products(multiply_fn)(projection, model)


def merge_factors(factorization: Factorization, projection: Any, model: Any) -> Any:
    """Multiplies the factor kernels `projection` and `model` into the kernel of one layer.

    `factorization` describes their layout. The result has the array type and dtype of `model`, and
    each axis keeps its sharding. Concrete arrays are multiplied in float64.
    """
    if is_abstract((projection, model)):
        multiply_fn = functools.partial(compute_kernel, factorization)
        kernel = call_or_infer_shapes(multiply_fn, projection, model)
    else:
        kernel = factorization.multiply_factors(
            np.asarray(projection, np.float64),
            np.asarray(model, np.float64),
            functools.partial(np.einsum, optimize=True),
        )
    names = factorization.merge_axis_names(_get_axis_names(projection), _get_axis_names(model))
    return cast_and_shard(kernel, model, names)


def call_or_infer_shapes(function: Any, *arrays: Any) -> Any:
    """Returns `function(*arrays)`, or only its shapes if any input is a `ShapeDtypeStruct`."""
    if any(isinstance(array, jax.ShapeDtypeStruct) for array in arrays):
        shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
        return jax.eval_shape(function, *shapes)
    return function(*arrays)

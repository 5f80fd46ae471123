"""Reads the options of Flax's linear layers, and applies such a layer in factorized form.

The Linen and NNX layers use the same option names, so these functions accept either.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.linen.dtypes import promote_dtype
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from hopejax.core.biases import Shape
from hopejax.core.geometry import ConvGeometry, get_layer_geometry
from hopejax.ops.isolation import isolate_products
from hopejax.ops.linear import apply_linear
from hopejax.surgery.layouts import Factorization, KernelLayout, UnsupportedLayerError

# Options that change a layer's computation, unless they are None or have the value given here.
_DEFAULT_OPTIONS = {
    "mask": None,
    "dot_general": lax.dot_general,
    "dot_general_cls": None,
    "conv_general_dilated": lax.conv_general_dilated,
    "conv_general_dilated_cls": None,
    "preferred_element_type": None,
}


def as_tuple(value: Any) -> tuple[int, ...]:
    """Converts an integer or a sequence of integers to a tuple."""
    return tuple(np.atleast_1d(value).tolist())


def is_convolution(layer: Any) -> bool:
    """Returns whether the supported Flax layer `layer` is a convolution."""
    return hasattr(layer, "feature_group_count")


def validate_layer(layer: Any, supported_types: Sequence[type]) -> None:
    """Raises UnsupportedLayerError unless `layer` is an instance of one of `supported_types`.

    It is also raised if `layer` overrides `__call__`, or sets an option that the factorized form
    does not implement, such as `mask`.
    """
    layer_type = type(layer)
    base_type = next((base for base in supported_types if isinstance(layer, base)), None)
    if base_type is None:
        type_names = ", ".join(base.__name__ for base in supported_types)
        raise UnsupportedLayerError(
            f"its type must be one of {type_names}, got {layer_type.__name__}"
        )
    if layer_type.__call__ is not base_type.__call__:
        raise UnsupportedLayerError(
            f"its class must inherit {base_type.__name__}.__call__, got {layer_type.__name__}, "
            "which overrides it"
        )
    for name, default in _DEFAULT_OPTIONS.items():
        value = getattr(layer, name, None)
        if value is not None and value is not default:
            received = (
                f"an array of shape {value.shape}"
                if isinstance(value, jax.Array | np.ndarray)
                else repr(value)
            )
            raise UnsupportedLayerError(
                f"its option {name} must have the default value, got {received}"
            )
    if not getattr(layer.promote_dtype, "__module__", "").startswith("flax."):
        raise UnsupportedLayerError(
            f"its option promote_dtype must be Flax's default, got {layer.promote_dtype!r}"
        )
    for name in ("batch_dims", "batch_axis"):
        if value := getattr(layer, name, None):
            raise UnsupportedLayerError(f"its option {name} must be empty, got {value!r}")


def create_layout(layer: Any, kernel_shape: Shape, features: Any) -> KernelLayout:
    """Returns the layout of the unstacked kernel of `layer`, which has shape `kernel_shape`.

    `features` is the number of output features, or the shape of the output feature axes.
    """
    output_shape = as_tuple(features)
    input_shape = tuple(kernel_shape[: -len(output_shape)])
    if not is_convolution(layer):
        return KernelLayout((), input_shape, output_shape)
    groups = layer.feature_group_count
    is_separable = len(input_shape) == 3 and groups == 1
    return KernelLayout((), input_shape, output_shape, groups, is_separable)


def get_contracted_axes(layer: Any, ndim: int) -> tuple[int, ...]:
    """Returns the axes of an input with `ndim` axes that the dense layer `layer` contracts."""
    return tuple(sorted(axis % ndim for axis in as_tuple(getattr(layer, "axis", -1))))


def restrict_geometry(geometry: ConvGeometry, axis: int) -> ConvGeometry:
    """Returns `geometry` with strides, explicit padding and dilations only along spatial `axis`.

    This is the geometry of one factor of a separable convolution.
    """

    def restrict_values(values: Sequence[Any], identity: Any) -> Any:
        return tuple(value if index == axis else identity for index, value in enumerate(values))

    padding = geometry.padding
    return geometry._replace(
        strides=restrict_values(geometry.strides, 1),
        padding=padding if isinstance(padding, str) else restrict_values(padding, (0, 0)),
        input_dilation=restrict_values(geometry.input_dilation, 1),
        kernel_dilation=restrict_values(geometry.kernel_dilation, 1),
    )


def apply_factors(
    layer: Any,
    factorization: Factorization,
    x: jax.Array,
    params: tuple[jax.Array, jax.Array, jax.Array | None],
    out_sharding: Any = None,
) -> jax.Array:
    """Computes the outputs of `layer` from the factors of its kernel, without multiplying them.

    Args:
        layer: The original Flax layer, of which only the options are used.
        factorization: Rank and layout of the factors.
        x: Inputs of the layer.
        params: The projection's kernel, the model layer's kernel and its bias, for one layer.
        out_sharding: Sharding of the outputs, on a mesh with explicit axes.

    Raises:
        ValueError: If the factors still have their stack axes.
    """
    x, projection, model, bias = promote_dtype(x, *params, dtype=layer.dtype)
    layout = factorization.layout
    if model.ndim != len(layout.layer_shape):
        raise ValueError(
            f"A stack of factorized layers of shape {layout.stack_shape} must be called inside "
            f"scan or vmap over its leading axes, got a model kernel of shape {model.shape}."
        )
    compute_fn = _apply_convolution_factors if is_convolution(layer) else _apply_dense_factors
    compute_fn = functools.partial(compute_fn, layer, factorization)
    if jax.typeof(projection).sharding.mesh.explicit_axes:
        # Explicit axes would require a sharding for the intermediate result too.
        if out_sharding is None:
            out_sharding = _infer_output_sharding(layer, layout, x, model)
        compute_fn = jax.sharding.auto_axes(compute_fn, out_sharding=out_sharding)
    y = compute_fn(x, projection, model)
    return y if bias is None else y + jnp.expand_dims(bias, range(y.ndim - bias.ndim))


def _infer_output_sharding(
    layer: Any, layout: KernelLayout, x: jax.Array, model: jax.Array
) -> NamedSharding:
    """Returns the sharding with the batch axes of `x` and the output axes of `model`."""
    contracted_axes = get_contracted_axes(layer, x.ndim)
    input_spec = jax.typeof(x).sharding.spec
    batch_spec = [name for axis, name in enumerate(input_spec) if axis not in contracted_axes]
    sharding = jax.typeof(model).sharding
    output_spec = tuple(sharding.spec)[-len(layout.output_shape) :]
    return NamedSharding(sharding.mesh, PartitionSpec(*batch_spec, *output_spec))


def _apply_dense_factors(
    layer: Any, factorization: Factorization, x: jax.Array, projection: jax.Array, model: jax.Array
) -> jax.Array:
    input_axes = get_contracted_axes(layer, x.ndim)
    kernel_axes = tuple(range(len(input_axes)))
    project_fn = functools.partial(
        jnp.tensordot, axes=(input_axes, kernel_axes), precision=layer.precision
    )
    model = model.reshape(factorization.rank, *factorization.layout.output_shape)
    model_fn = functools.partial(jnp.tensordot, axes=1, precision=layer.precision)
    return isolate_products(model_fn)(isolate_products(project_fn)(x, projection), model)


def _apply_convolution_factors(
    layer: Any, factorization: Factorization, x: jax.Array, projection: jax.Array, model: jax.Array
) -> jax.Array:
    geometry = get_layer_geometry(layer)
    groups = geometry.feature_group_count
    convolve_fn = functools.partial(apply_linear, precision=layer.precision)
    if factorization.separable:
        hidden = convolve_fn(x, projection, **restrict_geometry(geometry, 0)._asdict())
        return convolve_fn(hidden, model, **restrict_geometry(geometry, 1)._asdict())
    if groups > 1:
        projection = jnp.moveaxis(projection, 0, -2).reshape(*projection.shape[1:-1], -1)
    hidden = convolve_fn(x, projection, **geometry._asdict())
    return convolve_fn(hidden, model, feature_group_count=groups)

"""Applies a convolution or dense kernel without a bias, for the Linen and NNX layers."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.linen.dtypes import canonicalize_dtype
from flax.typing import Dtype, PaddingLike, PrecisionLike
from jax import lax

from hopejax.core.arrays import use_auto_sharding
from hopejax.core.geometry import (
    PAD_MODES,
    AxisSizes,
    ConvGeometry,
    compute_pad_widths,
    create_geometry,
    get_layer_geometry,
    validate_channel_count,
)
from hopejax.ops.isolation import isolate_products
from hopejax.ops.packing import packed_conv


def get_input_channels(input_shape: Sequence[int], window: Sequence[int]) -> int:
    """Returns the number of channels, which is the last entry of `input_shape`.

    Raises:
        ValueError: If `input_shape` has fewer axes than the kernel's `window` plus a channel axis.
    """
    if len(input_shape) <= len(window):
        raise ValueError(
            f"x must have {len(window)} spatial axes and a channel axis for kernel_size "
            f"{tuple(window)}, got shape {input_shape}."
        )
    return input_shape[-1]


def compute_kernel_shape(
    window: Sequence[int], in_features: int, features: int, feature_group_count: int
) -> tuple[int, ...]:
    """Computes the kernel shape (*window, in_features / feature_group_count, features).

    Raises:
        ValueError: If `in_features` or `features` is not a positive multiple of
            `feature_group_count`.
    """
    validate_channel_count("The number of input channels", in_features, feature_group_count)
    validate_channel_count("The number of output features", features, feature_group_count)
    return (*window, in_features // feature_group_count, features)


def validate_no_bias(use_bias: bool) -> None:
    """Raises ValueError if the `use_bias` of a `Projection` is true."""
    if use_bias:
        raise ValueError(
            f"use_bias must be False for a Projection, got {use_bias!r}. HopeConv and HopeDense "
            "have a bias."
        )


def apply_layer_kernel(layer: Any, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Applies `kernel` to `x` with the geometry, dtype and precision of `layer`.

    `layer` is a Linen or NNX `Conv`, `Projection` or `ModelLayer`. No bias is added.
    """
    geometry = get_layer_geometry(layer)._asdict()
    return apply_linear(x, kernel, dtype=layer.dtype, precision=layer.precision, **geometry)


def apply_linear(
    x: jax.Array,
    kernel: jax.Array,
    strides: AxisSizes = 1,
    padding: PaddingLike = "SAME",
    dtype: Dtype | None = None,
    *,
    input_dilation: AxisSizes = 1,
    kernel_dilation: AxisSizes = 1,
    feature_group_count: int = 1,
    precision: PrecisionLike = None,
) -> jax.Array:
    """Applies `kernel` to `x` as `flax.linen.Conv` or `Dense` does, without a bias.

    Args:
        x: Inputs (batch..., spatial..., C).
        kernel: A kernel (*window, C / feature_group_count, M). An empty window is a dense layer.
        strides: An integer, or one for each spatial axis.
        padding: Any padding of `flax.linen.Conv`.
        dtype: Dtype of the computation. If None, it is inferred from `x` and `kernel`.
        input_dilation: Dilation of `x`: an integer, or one for each spatial axis.
        kernel_dilation: Dilation of `kernel`, in the same form.
        feature_group_count: Number of groups into which the channels and filters are divided.
        precision: Precision of the products, as in `jax.lax`.

    Returns:
        The outputs (batch..., spatial..., M).

    Raises:
        ValueError: If an argument is invalid, or `x` has too few axes or a channel count other
            than C.
    """
    window = kernel.shape[:-2]
    geometry = create_geometry(
        len(window), strides, padding, input_dilation, kernel_dilation, feature_group_count
    )
    num_channels = kernel.shape[-2] * feature_group_count
    if get_input_channels(x.shape, window) != num_channels:
        raise ValueError(
            f"x must have {num_channels} channels on its last axis, got shape {x.shape}."
        )
    x = jnp.asarray(x, canonicalize_dtype(x, kernel, dtype=dtype))
    if not window and feature_group_count == 1:
        matmul_fn = isolate_products(functools.partial(jnp.matmul, precision=precision))
        return matmul_fn(x, kernel.astype(x.dtype))
    batch_shape = x.shape[: -len(window) - 1]
    y = _convolve(x.reshape(-1, *x.shape[len(batch_shape) :]), kernel, geometry, precision)
    return y.reshape(*batch_shape, *y.shape[1:])


def _convolve(
    x: jax.Array, kernel: jax.Array, geometry: ConvGeometry, precision: PrecisionLike
) -> jax.Array:
    """Convolves `x` (N, spatial..., C) with `kernel`, using `geometry` and `precision`.

    An undilated, ungrouped 2-D convolution at the default precision runs through `packed_conv`.
    """
    window = kernel.shape[:-2]
    pad_widths = compute_pad_widths(x.shape[1:-1], window, geometry)
    padding = geometry.padding
    if isinstance(padding, str) and padding in PAD_MODES:
        x = jnp.pad(x, [(0, 0), *pad_widths, (0, 0)], PAD_MODES[padding])
        pad_widths = [(0, 0)] * len(window)
        padding = "VALID"
    factors = {*geometry.input_dilation, *geometry.kernel_dilation, geometry.feature_group_count}
    if len(window) == 2 and factors == {1} and precision is None:
        return packed_conv(x, jnp.asarray(kernel), geometry.strides, padding)
    input_layout = (0, x.ndim - 1, *range(1, x.ndim - 1))
    kernel_layout = (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2))
    conv_fn = functools.partial(
        lax.conv_general_dilated,
        window_strides=geometry.strides,
        padding=pad_widths,
        lhs_dilation=geometry.input_dilation,
        rhs_dilation=geometry.kernel_dilation,
        dimension_numbers=lax.ConvDimensionNumbers(input_layout, kernel_layout, input_layout),
        feature_group_count=geometry.feature_group_count,
        precision=precision,
    )
    sharding = jax.typeof(x).sharding
    if sharding.mesh.explicit_axes:  # As in `conv`, the outputs are sharded by batch only.
        x = jax.reshard(x, sharding.update(spec=jax.P(sharding.spec[0])))
    # JAX cannot differentiate a convolution on explicit axes.
    auto_sharded_fn = use_auto_sharding(preserve_sharding=True)(isolate_products(conv_fn))
    return auto_sharded_fn(x, kernel.astype(x.dtype))

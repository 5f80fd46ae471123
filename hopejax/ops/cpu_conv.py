"""Selects the fastest convolution algorithm for the CPU.

All images in this module have the CPU's fast layout, (H, W, N, C).
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from hopejax.ops.depthwise import compute_depthwise_conv
from hopejax.ops.fixed_weights import get_transform_cache
from hopejax.ops.im2col import compute_im2col_conv
from hopejax.ops.windows import MAX_GATHERED_TAPS, Windows, estimate_batch_size
from hopejax.ops.winograd import TILE_SIZE, convolve_fixed_kernel, winograd_conv
from hopejax.ops.xla_conv import compute_xla_conv

_MIN_WINOGRAD_CHANNELS = 8  # Fewer do not amortize the transforms.
# The patch matrix may have this many values, or this multiple of the larger activation's size.
_MAX_PATCH_VALUES = 2**26
_MAX_PATCH_EXPANSION = 3


def convolve_on_cpu(x: jax.Array, kernel: jax.Array, windows: Windows) -> jax.Array:
    """Convolves `x` (H, W, N, C) with `kernel` (S, T, C / groups, K) over `windows`.

    Returns:
        The outputs (H', W', N, K) in float32. It is also the dtype of the computation, because
        Winograd's transforms would magnify bfloat16's rounding to 3%.
    """
    x = x.astype(jnp.float32)
    group_count = x.shape[3] // kernel.shape[2]
    if group_count == 1 and _should_use_winograd(x, kernel, windows):
        return _convolve_with_winograd(x, kernel, windows)
    kernel = kernel.astype(jnp.float32)
    if not all(axis.reads_pixels() for axis in windows):
        return _convolve_with_xla(x, kernel, windows)
    is_depthwise = 1 < group_count == x.shape[3] == kernel.shape[3]
    if is_depthwise and math.prod(kernel.shape[:2]) <= MAX_GATHERED_TAPS:
        return compute_depthwise_conv(x, kernel, windows)
    if not _do_patches_fit(x, kernel, windows):
        return _convolve_with_xla(x, kernel, windows)
    if group_count == 1:
        return compute_im2col_conv(x, kernel, windows)
    return _convolve_groups(x, kernel, windows, group_count)


def _should_use_winograd(x: jax.Array, kernel: jax.Array, windows: Windows) -> bool:
    """Returns whether Winograd's algorithm applies, and `x` amortizes transforming `kernel`."""
    height, width, _, num_channels = x.shape
    is_supported = all(
        (axis.size, axis.stride, axis.dilation) == (3, 1, 1) and axis.reads_pixels()
        for axis in windows
    )
    if not is_supported or num_channels < _MIN_WINOGRAD_CHANNELS:
        return False
    if get_transform_cache(kernel) is not None:
        return True
    tile_count = math.ceil(height / TILE_SIZE) * math.ceil(width / TILE_SIZE)
    return 24 * estimate_batch_size(x) * tile_count >= min(kernel.shape[2:])


def _convolve_with_winograd(x: jax.Array, kernel: jax.Array, windows: Windows) -> jax.Array:
    """Calls `winograd_conv`, which pads by 1. More is added to `x`, and less crops the result."""
    paddings = [axis.padding for axis in windows] + [(1, 1)] * 2
    x = lax.pad(x, 0.0, [(max(low - 1, 0), max(high - 1, 0), 0) for low, high in paddings])
    transform_cache = get_transform_cache(kernel)
    if transform_cache is None:
        y = winograd_conv(x, kernel.astype(jnp.float32))
    else:
        y = convolve_fixed_kernel(x, kernel, transform_cache)
    return lax.pad(y, 0.0, [(min(low - 1, 0), min(high - 1, 0), 0) for low, high in paddings])


def _do_patches_fit(x: jax.Array, kernel: jax.Array, windows: Windows) -> bool:
    """Returns whether the patch matrix of `compute_im2col_conv` is within the memory limits."""
    height, width, _, num_channels = x.shape
    output_pixels = math.prod(len(axis.compute_input_indices()) for axis in windows)
    patch_values = output_pixels * math.prod(kernel.shape[:2]) * num_channels
    activation_values = max(height * width * num_channels, output_pixels * kernel.shape[3])
    return (
        patch_values <= _MAX_PATCH_EXPANSION * activation_values
        or patch_values * estimate_batch_size(x) <= _MAX_PATCH_VALUES
    )


def _convolve_groups(
    x: jax.Array, kernel: jax.Array, windows: Windows, group_count: int
) -> jax.Array:
    group_size = kernel.shape[2]
    conv_fn = jax.vmap(
        lambda x, kernel: compute_im2col_conv(x, kernel, windows), in_axes=3, out_axes=3
    )
    y = conv_fn(
        x.reshape(*x.shape[:3], group_count, group_size),
        kernel.reshape(*kernel.shape[:3], group_count, -1),
    )
    return y.reshape(*y.shape[:3], kernel.shape[3])


def _convolve_with_xla(x: jax.Array, kernel: jax.Array, windows: Windows) -> jax.Array:
    strides = [axis.stride for axis in windows]
    padding = [axis.padding for axis in windows]
    dilation = [axis.dilation for axis in windows]
    y = compute_xla_conv(x.transpose(2, 0, 1, 3), kernel, strides, padding, dilation)
    return y.transpose(1, 2, 0, 3)

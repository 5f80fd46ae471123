"""Convolution as a product of a patch matrix and the kernel (im2col), for the CPU.

All images in this module have the CPU's fast layout, (H, W, N, C).
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from hopejax.ops.derivatives import replace_backward_pass
from hopejax.ops.isolation import isolate_products
from hopejax.ops.windows import Windows, estimate_batch_size, gather_pixels, iterate_readers

_MIN_BLOCK_PIXELS = 1024  # Summed over all images of a batch.
_MIN_PIXELS_PER_FILTER = 8
# With fewer channels, gathering is faster with the batch as the last axis.
_MIN_CONTIGUOUS_CHANNELS = 8


@isolate_products
def compute_im2col_conv(x: jax.Array, kernel: jax.Array, windows: Windows) -> jax.Array:
    """Convolves float32 images `x` (H, W, N, C) with `kernel` (S, T, C, K) over `windows`."""
    conv_fn = functools.partial(_convolve, windows)
    backward_fn = functools.partial(_compute_backward_pass, windows)
    return replace_backward_pass(conv_fn, backward_fn)(x, kernel)


def _gather_patches(x: jax.Array, windows: Windows) -> jax.Array:
    """Returns the patches of `x` (H, W, ...), with shape (H', W', S, T, ...)."""
    if all(axis.is_pointwise() for axis in windows):
        return x[:, :, None, None]
    rows, columns = (axis.compute_input_indices() for axis in windows)
    # Without the barrier, XLA would recompute `x` for each tap.
    x = lax.optimization_barrier(x)
    return gather_pixels(x, rows[:, None, :, None], columns[:, None, :])


@functools.partial(jax.jit, static_argnums=0)
def _convolve(windows: Windows, x: jax.Array, kernel: jax.Array) -> jax.Array:
    if x.shape[3] < _MIN_CONTIGUOUS_CHANNELS:
        patches = lax.optimization_barrier(_gather_patches(x.mT, windows))
        patches = patches.reshape(*patches.shape[:2], math.prod(kernel.shape[:3]), x.shape[2])
        return patches.mT @ kernel.reshape(-1, kernel.shape[3])
    patches = jnp.moveaxis(_gather_patches(x, windows), 4, 2)
    return jnp.tensordot(patches, kernel, 3)


@functools.partial(jax.jit, static_argnums=0)
def _compute_backward_pass(
    windows: Windows, residuals: tuple[jax.Array, jax.Array], dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = residuals
    return _compute_input_grad(kernel, dy, windows), _compute_kernel_grad(x, dy, windows)


def _compute_input_grad(kernel: jax.Array, dy: jax.Array, windows: Windows) -> jax.Array:
    """Computes the input's gradient, by summing that of each patch that contains a pixel."""
    height, width, batch_size, _ = dy.shape
    patch_grads = jnp.tensordot(dy, kernel, (3, 3))
    if all(axis.is_pointwise() for axis in windows):
        return patch_grads[:, :, :, 0, 0]
    tap_count = math.prod(kernel.shape[:2])
    patch_grads = patch_grads.reshape(height * width, batch_size, tap_count, kernel.shape[2])
    terms = []
    for rows, columns, taps in iterate_readers(windows):
        has_reader = jnp.logical_and(rows >= 0, columns >= 0)
        indices = jnp.where(has_reader, jnp.add(rows * width, columns), 0)
        values = patch_grads.at[indices, :, taps].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
        terms.append(jnp.where(has_reader[..., None, None], values, 0))
    return functools.reduce(jnp.add, terms)


def _compute_kernel_grad(x: jax.Array, dy: jax.Array, windows: Windows) -> jax.Array:
    """Computes the kernel's gradient as a sum over blocks of rows, each of which fits the cache."""
    height, width, batch_size, num_filters = dy.shape
    row_pixels = width * estimate_batch_size(x)
    # A block must also be large enough to amortize storing its partial gradient.
    min_pixels = max(_MIN_BLOCK_PIXELS, _MIN_PIXELS_PER_FILTER * num_filters)
    min_rows = min(height, min_pixels / max(row_pixels, 1))
    block_rows = next(rows for rows in range(math.ceil(min_rows), height + 1) if height % rows == 0)
    block_shape = (height // block_rows, block_rows * width)
    # XLA's fast product sums over the last axis of its left operand.
    patches = _gather_patches(x.mT, windows)
    patches = jnp.moveaxis(patches.reshape(*block_shape, *patches.shape[2:]), 1, 4)
    dy = dy.reshape(*block_shape, batch_size, num_filters)
    block_grads = lax.dot_general(patches, dy, (((4, 5), (1, 2)), ((0,), (0,))))
    return lax.optimization_barrier(block_grads).sum(0)

"""Depthwise convolution for the CPU, as fused sums of gathered pixels.

All images in this module have the CPU's fast layout, (H, W, N, C).
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hopejax.ops.derivatives import replace_backward_pass
from hopejax.ops.windows import Windows, gather_pixels, gather_taps, iterate_readers

# Products that the kernel's gradient adds up before it stores a partial sum.
_UNROLLED_COLUMNS = 8


def compute_depthwise_conv(x: jax.Array, kernel: jax.Array, windows: Windows) -> jax.Array:
    """Convolves each channel of `x` (H, W, N, C) with its filter in `kernel` (S, T, 1, C)."""
    conv_fn = functools.partial(_convolve, windows)
    backward_fn = functools.partial(_compute_backward_pass, windows)
    return replace_backward_pass(conv_fn, backward_fn)(x, kernel)


@functools.partial(jax.jit, static_argnums=0)
def _convolve(windows: Windows, x: jax.Array, kernel: jax.Array) -> jax.Array:
    # Without the barriers, XLA would recompute `x` for each tap, and the result for each consumer.
    taps = gather_taps(lax.optimization_barrier(x), windows)
    weights = kernel.reshape(-1, kernel.shape[3])
    terms = [pixels * weight for pixels, weight in zip(taps, weights, strict=True)]
    return lax.optimization_barrier(functools.reduce(jnp.add, terms))


@functools.partial(jax.jit, static_argnums=0)
def _compute_backward_pass(
    windows: Windows, residuals: tuple[jax.Array, jax.Array], dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = residuals
    x, dy = lax.optimization_barrier((x, dy))
    weights = kernel.reshape(-1, 1, kernel.shape[3])
    terms = [
        gather_pixels(dy, rows, columns) * weights[taps]
        for rows, columns, taps in iterate_readers(windows)
    ]
    dx = lax.optimization_barrier(functools.reduce(jnp.add, terms))
    return dx, _compute_kernel_grad(x, dy, windows)[:, :, None]


def _compute_kernel_grad(x: jax.Array, dy: jax.Array, windows: Windows) -> jax.Array:
    """Computes the gradient (S, T, C) of the kernel, for the input `x` and the cotangent `dy`."""
    rows, columns = (axis.compute_input_indices() for axis in windows)
    group_size = min(_UNROLLED_COLUMNS, len(columns))
    padding = -len(columns) % group_size
    columns = np.pad(columns, ((0, padding), (0, 0)), constant_values=-1)
    dy = jnp.pad(dy, ((0, 0), (0, padding), (0, 0), (0, 0)))
    terms = []
    for start in range(group_size):
        pixels = gather_pixels(x, rows[:, None, :, None], columns[start::group_size, None, :])
        terms.append(pixels * dy[:, start::group_size, None, None])
    return lax.optimization_barrier(functools.reduce(jnp.add, terms)).sum((0, 1, 4))

"""Pooling over any small windows for the CPU, where the gradient of `reduce_window` is slow.

All images in this module have the CPU's fast layout, (H, W, N, C).
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from hopejax.ops.depthwise import compute_depthwise_conv
from hopejax.ops.derivatives import apply_linear_map
from hopejax.ops.windows import Windows, gather_pixels, gather_taps, iterate_readers


def compute_window_sums(x: jax.Array, windows: Windows) -> jax.Array:
    """Computes the sum of `x` (H, W, N, C) over each of `windows`, in float32."""
    kernel = jnp.ones((windows[0].size, windows[1].size, 1, x.shape[3]), jnp.float32)
    return compute_depthwise_conv(x.astype(jnp.float32), kernel, windows).astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def compute_window_maxima(x: jax.Array, windows: Windows) -> jax.Array:
    """Computes the maximum of `x` (H, W, N, C) over each of `windows`.

    As in `reduce_window`, the first of several maximal pixels receives the gradient.
    """
    return functools.reduce(jnp.maximum, gather_taps(x, windows, -jnp.inf))


@compute_window_maxima.defjvp
def _compute_maxima_jvp(
    windows: Windows, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x,) = primals
    y = compute_window_maxima(x, windows)
    select_fn = functools.partial(_select_taps, windows)
    transpose_fn = functools.partial(_sum_selected_cotangents, windows)
    return y, apply_linear_map(select_fn, transpose_fn, tangents, [_find_maxima(windows, x)])


@functools.partial(jax.jit, static_argnums=0)
def _find_maxima(windows: Windows, x: jax.Array) -> jax.Array:
    """Returns the index of the first maximal tap in each of `windows` over `x`."""
    maximum, *other_taps = gather_taps(x, windows, -jnp.inf)
    argmax = jnp.zeros(maximum.shape, jnp.int8)
    for index, pixels in enumerate(other_taps, 1):
        argmax = jnp.where(pixels > maximum, index, argmax)
        maximum = jnp.maximum(maximum, pixels)
    return lax.optimization_barrier(argmax)


@functools.partial(jax.jit, static_argnums=0)
def _select_taps(windows: Windows, dx: jax.Array, argmax: jax.Array) -> jax.Array:
    return lax.select_n(argmax, *gather_taps(dx, windows))


@functools.partial(jax.jit, static_argnums=0)
def _sum_selected_cotangents(windows: Windows, dy: jax.Array, argmax: jax.Array) -> list[jax.Array]:
    """Computes the transpose of `_select_taps` for the cotangent `dy`."""
    terms = []
    for rows, columns, taps in iterate_readers(windows):
        is_maximum = gather_pixels(argmax, rows, columns) == taps.astype(jnp.int8)[..., None, None]
        terms.append(jnp.where(is_maximum, gather_pixels(dy, rows, columns), 0))
    return [functools.reduce(jnp.add, terms)]

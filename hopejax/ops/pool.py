"""Max pooling by reshaping and slicing, whose gradient is much faster than `reduce_window`'s."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hopejax.ops.cpu_pool import compute_window_maxima
from hopejax.ops.platform import (
    convert_from_fast_layout,
    convert_to_fast_layout,
    get_height_axis,
    is_cpu_target,
    is_portable_target,
)
from hopejax.ops.windows import AxisWindows


def max_pool(x: jax.Array, size: int = 2, *, relu: bool = False) -> jax.Array:
    """Applies max pooling with stride 2 to `x`.

    Args:
        x: Images (N, H, W, C).
        size: 2 for disjoint 2 x 2 windows, or 3 for centered 3 x 3 windows.
        relu: Whether to apply ReLU to the result.

    Returns:
        The outputs (N, ceil(H / 2), ceil(W / 2), C).

    Examples:
        >>> from hopejax import ops
        >>> x = np.arange(9.0).reshape(1, 3, 3, 1)
        >>> np.squeeze(jax.jit(ops.max_pool)(x)).tolist()
        [[4.0, 5.0], [7.0, 8.0]]
    """
    if size not in (2, 3):
        raise ValueError(f"size must be 2 or 3, got {size}.")
    if is_portable_target():
        # Pad in a separate operation, because jax2onnx silently drops a pool's explicit padding.
        padding = [(size - 2, length % 2) for length in x.shape[1:3]]
        if np.any(padding):
            x = jnp.pad(x, [(0, 0), *padding, (0, 0)], constant_values=-jnp.inf)
        y = nn.max_pool(x, window_shape=(size, size), strides=(2, 2))
    elif size == 2:
        return _pool_disjoint_windows(x, relu)
    elif is_cpu_target():
        vertical, horizontal = (AxisWindows(length, 3, 2, (1, 1)) for length in x.shape[1:3])
        y = compute_window_maxima(convert_to_fast_layout(x), (vertical, horizontal))
        y = convert_from_fast_layout(y)
    else:
        y = _pool_overlapping_windows(_pool_overlapping_windows(x, axis=1), axis=2)
    return jax.nn.relu(y) if relu else y


def _pool_overlapping_windows(x: jax.Array, axis: int) -> jax.Array:
    """Computes the maximum over centered windows of size 3 along `axis`, with stride 2."""
    length = x.shape[axis]
    padding = [(0, 0)] * x.ndim
    padding[axis] = (1, 1)
    x = jnp.pad(x, padding, constant_values=-jnp.inf)
    taps = (lax.slice_in_dim(x, start, start + length, stride=2, axis=axis) for start in range(3))
    return functools.reduce(jnp.maximum, taps)


def _pool_disjoint_windows(x: jax.Array, relu: bool) -> jax.Array:
    """Max-pools the 2 x 2 windows of `x`, and then applies ReLU if `relu` is true.

    If several pixels of a window are maximal, the first one receives the gradient.
    """
    padding = ((0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 0))
    x = convert_to_fast_layout(jnp.pad(x, padding, constant_values=-jnp.inf))
    axis = get_height_axis()
    grid_shape = (x.shape[axis] // 2, 2, x.shape[axis + 1] // 2, 2)
    windows = x.reshape(*x.shape[:axis], *grid_shape, *x.shape[axis + 2 :])
    return convert_from_fast_layout(_reduce_windows(windows, axis, relu))


def _compute_forward_pass(
    windows: jax.Array, height_axis: int, relu: bool
) -> tuple[jax.Array, jax.Array]:
    """Computes the maximum of each 2 x 2 window in `windows`, followed by ReLU if `relu`.

    `height_axis` is the axis of `windows` that indexes the output rows.

    Returns:
        The outputs, and the index in [0, 4) of each maximum, which is -1 where ReLU gives zero.
    """
    leading_slices = (slice(None),) * (height_axis + 1)
    top_left, top_right, bottom_left, bottom_right = (
        windows[*leading_slices, row, :, column] for row in (0, 1) for column in (0, 1)
    )
    top = jnp.maximum(top_left, top_right)
    bottom = jnp.maximum(bottom_left, bottom_right)
    argmax = jnp.where(
        top >= bottom,
        jnp.where(top_left >= top_right, 0, 1),
        jnp.where(bottom_left >= bottom_right, 2, 3),
    )
    maximum = jnp.maximum(top, bottom)
    if not relu:
        return maximum, argmax.astype(jnp.int8)
    return jnp.maximum(maximum, 0), jnp.where(maximum > 0, argmax, -1).astype(jnp.int8)


def _compute_backward_pass(
    height_axis: int, _relu: bool, argmax: jax.Array, dy: jax.Array
) -> tuple[jax.Array]:
    window_axes = (height_axis + 1, height_axis + 3)
    trailing_shape = (1,) * (dy.ndim - height_axis - 2)
    indices = jnp.arange(4, dtype=jnp.int8).reshape(2, 1, 2, *trailing_shape)
    is_maximum = jnp.expand_dims(argmax, window_axes) == indices
    return (jnp.where(is_maximum, jnp.expand_dims(dy, window_axes), 0),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _reduce_windows(windows: jax.Array, height_axis: int, relu: bool) -> jax.Array:
    return _compute_forward_pass(windows, height_axis, relu)[0]


_reduce_windows.defvjp(_compute_forward_pass, _compute_backward_pass)

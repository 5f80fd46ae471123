"""2-D convolution: XLA's on an accelerator, and that of cpu_conv.py on the CPU."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from hopejax.core.masks import unbox
from hopejax.core.patches import Padding
from hopejax.ops.cpu_conv import convolve_on_cpu
from hopejax.ops.platform import (
    convert_from_fast_layout,
    convert_to_fast_layout,
    is_cpu_target,
    is_portable_target,
)
from hopejax.ops.windows import AxisWindows
from hopejax.ops.xla_conv import compute_xla_conv


def validate_conv_shapes(x: jax.Array, kernel: jax.Array) -> None:
    """Raises ValueError unless `x` is (N, H, W, C) and `kernel` is (S, T, C, K)."""
    if x.ndim != 4 or kernel.ndim != 4 or x.shape[3] != kernel.shape[2]:
        raise ValueError(
            "x and kernel must have shapes (N, H, W, C) and (S, T, C, K) with equal C, got shapes "
            f"{x.shape} and {kernel.shape}."
        )


def conv(
    x: jax.Array, kernel: jax.Array, strides: Sequence[int] = (1, 1), padding: Padding = "SAME"
) -> jax.Array:
    """Computes a 2-D convolution without bias, with a fast algorithm for the platform and shapes.

    As in `flax.linen.Conv`, the kernel is not flipped. With x padded, and `strides` (a, b):

        y[n, i, j, k] = Σ x[n, a·i + s, b·j + t, c] · kernel[s, t, c, k], over s, t and c

    Args:
        x: Images (N, H, W, C).
        kernel: A kernel (S, T, C, K).
        strides: Strides along the height and the width.
        padding: "SAME", "VALID", or a (low, high) pair for each spatial axis.

    Returns:
        The outputs (N, H', W', K), in the dtype of `x`. Integer inputs give floating-point outputs.

    Raises:
        ValueError: If `x` or `kernel` does not have four axes, or their channel counts differ.

    Examples:
        >>> import jax.numpy as jnp
        >>> from hopejax import ops
        >>> ops.conv(jnp.ones((1, 16, 16, 3)), jnp.ones((3, 3, 3, 8)), strides=(2, 2)).shape
        (1, 8, 8, 8)
    """
    kernel = unbox(kernel)
    validate_conv_shapes(x, kernel)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        x = jnp.asarray(x, jnp.result_type(x, kernel, float))
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], strides, padding)
    padding = tuple((low, high) for low, high in padding)
    strides = tuple(strides)
    sharding = jax.typeof(x).sharding
    if sharding.mesh.explicit_axes:  # JAX cannot differentiate a convolution on explicit axes.
        conv_fn = functools.partial(conv, strides=strides, padding=padding)
        batch_sharding = sharding.update(spec=jax.P(sharding.spec[0]))
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            auto_sharded_fn = jax.sharding.auto_axes(
                conv_fn, axes=sharding.mesh.explicit_axes, out_sharding=batch_sharding
            )
            return auto_sharded_fn(x, kernel)
    height, width = x.shape[1:3]
    is_accelerator = not (is_cpu_target() or is_portable_target())
    if is_accelerator and strides == (1, 1) and max(height, width) <= 2:
        # If the input is smaller than the kernel, XLA swaps the two and transposes the kernel.
        return _compute_im2col_conv(x, kernel.astype(x.dtype), padding)
    if not is_cpu_target() or x.dtype == jnp.float64 or sharding.mesh.manual_axes:
        return compute_xla_conv(x, kernel.astype(x.dtype), strides, padding)
    vertical, horizontal = map(AxisWindows, (height, width), kernel.shape[:2], strides, padding)
    y = convolve_on_cpu(convert_to_fast_layout(x), kernel, (vertical, horizontal))
    return convert_from_fast_layout(y.astype(x.dtype))


def _compute_im2col_conv(
    x: jax.Array, kernel: jax.Array, padding: Sequence[tuple[int, int]]
) -> jax.Array:
    """Convolves `x` (N, H, W, C) with `kernel` at stride 1, as a product with its patches."""
    kernel_height, kernel_width, _, num_filters = kernel.shape
    x = lax.pad(x, x.dtype.type(0), [(low, high, 0) for low, high in [(0, 0), *padding, (0, 0)]])
    rows = max(x.shape[1] - kernel_height + 1, 0)
    columns = max(x.shape[2] - kernel_width + 1, 0)
    patches = [
        x[:, i : i + rows, j : j + columns]
        for i in range(kernel_height)
        for j in range(kernel_width)
    ]
    return jnp.concatenate(patches, -1) @ kernel.reshape(-1, num_filters)

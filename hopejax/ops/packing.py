"""Speeds up GPU convolutions with few channels by packing adjacent pixels into the channel axis.

The first block's layers have so few channels that they would leave half of a GPU's tensor cores
idle. In (N, H, W, C), adjacent pixels are contiguous, so reshaping several of them into one pixel
with more channels needs no copy. cuDNN then gets the 128 channels that its fastest kernels need.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from hopejax.core.masks import unbox
from hopejax.core.patches import Padding
from hopejax.ops.collapse import collapsed_conv, is_collapsing_cheaper
from hopejax.ops.conv import conv
from hopejax.ops.derivatives import replace_backward_pass
from hopejax.ops.platform import is_cpu_target, is_portable_target

_MAX_PACKED_CHANNELS = 64
_MAX_IMAGE_CHANNELS = 3
_CHANNEL_ALIGNMENT = 8  # cuDNN's fast kernels require a multiple of this many channels.


def packed_conv(
    x: jax.Array, kernel: jax.Array, strides: Sequence[int] = (1, 1), padding: Padding = "SAME"
) -> jax.Array:
    """Computes `conv(x, kernel, strides, padding)`, optimized for few channels on a GPU.

    Where it is faster, horizontally adjacent pixels are reshaped into the channel axis.

    Args:
        x: Images (N, H, W, C).
        kernel: A kernel (S, T, C, K).
        strides: Strides along the height and the width.
        padding: "SAME", "VALID", or a (low, high) pair for each spatial axis.

    Returns:
        The outputs (N, H', W', K), in the dtype of `x`.

    Examples:
        >>> from hopejax import ops
        >>> jax.eval_shape(ops.packed_conv, np.ones((1, 8, 8, 3)), np.ones((3, 3, 3, 4))).shape
        (1, 8, 8, 4)
    """
    kernel = unbox(kernel)
    if _can_pack_pixels(x, kernel, padding):
        window = kernel.shape[:2]
        num_channels, num_filters = kernel.shape[2:]
        if window == tuple(strides) == (2, 2):
            return conv(_pack_pixels(x, 2), kernel.reshape(2, 1, -1, num_filters), (2, 1))
        if window == (3, 3) and tuple(strides) == (1, 1):
            if num_channels <= _MAX_IMAGE_CHANNELS:
                return _convolve_image(x, kernel)
            if num_filters <= _MAX_PACKED_CHANNELS:
                return _pixel_pair_conv(x, kernel.astype(x.dtype))
    return conv(x, kernel, strides, padding)


def apply_conv_pair(
    x: jax.Array, projection: jax.Array, model: jax.Array, *, may_train: bool
) -> jax.Array:
    """Computes `conv(conv(x, projection), model)`, merging the two kernels where that is faster.

    Args:
        x: Images (N, H, W, C).
        projection: The first kernel (3, 3, C, M).
        model: The second kernel (3, 3, M, K).
        may_train: Whether the result may be differentiated, which selects the GPU's algorithm.

    Returns:
        The outputs (N, H, W, K).

    Examples:
        >>> import functools
        >>> from hopejax import ops
        >>> conv_fn = functools.partial(ops.apply_conv_pair, may_train=True)
        >>> x = np.ones((1, 8, 8, 3))
        >>> jax.eval_shape(conv_fn, x, np.ones((3, 3, 3, 2)), np.ones((3, 3, 2, 4))).shape
        (1, 8, 8, 4)
    """
    projection, model = unbox((projection, model))
    # In training on a GPU, the border terms of `collapsed_conv` would add dozens of tiny kernels.
    if not is_cpu_target() and may_train:
        if x.shape[3] <= _MAX_IMAGE_CHANNELS:
            return _convolve_patches(x, projection, model)
    elif is_collapsing_cheaper(projection, model):
        return collapsed_conv(x, projection, model)
    return packed_conv(packed_conv(x, projection), model)


def _can_pack_pixels(x: jax.Array, kernel: jax.Array, padding: Padding) -> bool:
    mesh = jax.typeof(x).sharding.mesh
    if is_cpu_target() or is_portable_target() or mesh.explicit_axes or mesh.manual_axes:
        return False
    width = x.shape[2]
    return (
        padding == "SAME"
        and kernel.shape[2] <= _MAX_PACKED_CHANNELS
        and width >= _CHANNEL_ALIGNMENT
        and width % 2 == 0
    )


def _convolve_patches(x: jax.Array, projection: jax.Array, model: jax.Array) -> jax.Array:
    """Computes `conv(conv(x, projection), model)` as one convolution of the 3 x 3 patches of `x`.

    Its kernel is the product of `projection` and `model`, so training needs no gradient with
    respect to the intermediate activations.
    """
    num_channels = x.shape[3]
    matrix = projection.reshape(-1, projection.shape[3])
    matrix = jnp.pad(matrix, ((0, -len(matrix) % _CHANNEL_ALIGNMENT), (0, 0)))
    # The product is too small for cuBLAS, whose call would not fuse with the next operations.
    kernel = (matrix[:, :, None] * model[:, :, None]).sum(3)
    identity = np.eye(9 * num_channels, len(matrix), dtype=np.float32)
    patches = _convolve_image(x, identity.reshape(3, 3, num_channels, -1))
    return packed_conv(patches, kernel)


def _convolve_image(x: jax.Array, kernel: jax.Array | np.ndarray) -> jax.Array:
    """Convolves the images `x` with a 3 x 3 `kernel`, reshaping 8 pixels into the channel axis.

    cuDNN is fastest with a multiple of 8 channels. If the image width is not a multiple of 8, it
    falls back to `conv`.
    """
    if x.shape[2] % _CHANNEL_ALIGNMENT:
        return conv(x, jnp.asarray(kernel))
    packed_kernel = _pack_kernel(kernel, num_pixels=_CHANNEL_ALIGNMENT, halo=_CHANNEL_ALIGNMENT)
    packed_x = _pack_pixels(x, _CHANNEL_ALIGNMENT)
    y = conv(packed_x, packed_kernel.reshape(3, 3, -1, packed_kernel.shape[3]))
    return y.reshape(*x.shape[:3], -1)


def _pack_pixels(x: jax.Array, num_pixels: int) -> jax.Array:
    return x.reshape(*x.shape[:2], -1, num_pixels * x.shape[3])


def _pack_kernel(kernel: jax.Array | np.ndarray, num_pixels: int, halo: int) -> jax.Array:
    """Builds a kernel that computes `num_pixels` adjacent output pixels of the 3 x 3 `kernel`.

    The outputs are concatenated along the channel axis. The window is `num_pixels + 2 * halo` wide,
    where `halo` is the number of additional input pixels on each side.
    """
    xp = kernel.__array_namespace__()  # NumPy for a NumPy kernel, so that it stays a constant.
    shifted_kernels = []
    for offset in range(num_pixels):
        width_padding = (halo - 1 + offset, halo + num_pixels - 2 - offset)
        shifted_kernels.append(xp.pad(kernel, ((0, 0), width_padding, (0, 0), (0, 0))))
    return xp.concatenate(shifted_kernels, -1)


def _convolve_pixel_pairs(x: jax.Array, kernel: jax.Array) -> jax.Array:
    packed_kernel = _pack_kernel(kernel, num_pixels=2, halo=1)
    y = conv(x, packed_kernel, strides=(1, 2), padding=((1, 1), (1, 1)))
    return y.reshape(*x.shape[:3], -1)


def _compute_backward_pass(
    residuals: tuple[jax.Array, jax.Array], dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = residuals
    _, vjp_fn = jax.vjp(lambda kernel: _convolve_pixel_pairs(x, kernel), kernel)
    (dkernel,) = vjp_fn(dy)
    # Autodiff of the strided convolution would give another convolution with few channels.
    dx = _convolve_pixel_pairs(dy, kernel[::-1, ::-1].swapaxes(2, 3))
    return dx, dkernel


_pixel_pair_conv = replace_backward_pass(_convolve_pixel_pairs, _compute_backward_pass)

"""Validation of a layer's inputs, and sampling of their patches."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from flax.typing import PaddingLike
from jax.typing import ArrayLike

from hopejax.core.geometry import PAD_MODES, compute_pad_widths, create_geometry
from hopejax.core.masks import unbox

MAX_SAMPLES = 8192

Padding = str | Sequence[tuple[int, int]]


def validate_dense_array(name: str, values: Any) -> None:
    """Raises TypeError if `values` is a sparse matrix, which NumPy would wrap as a scalar.

    The error message refers to the argument as `name`.
    """
    if hasattr(values, "todense"):
        raise TypeError(
            f"{name} must be a dense array, got a sparse {type(values).__name__} of shape "
            f"{values.shape}. Pass {name}.todense()."
        )


def validate_finite(name: str, values: ArrayLike) -> np.ndarray:
    """Converts `values` to a NumPy array, and validates that it is dense, real and finite.

    Error messages refer to the argument as `name`.
    """
    validate_dense_array(name, values)
    array = np.asarray(unbox(values))
    if np.iscomplexobj(array):
        raise ValueError(f"{name} must contain finite real numbers, got dtype {array.dtype}.")
    is_finite = np.isfinite(array)
    if not is_finite.all():
        raise ValueError(
            f"{name} must contain finite real numbers, got {np.count_nonzero(~is_finite):,} NaN or "
            "infinite values."
        )
    return array


def validate_layer_inputs(inputs: ArrayLike, kernel_shape: tuple[int, ...]) -> np.ndarray:
    """Converts `inputs` to a NumPy array, and validates it for a kernel of `kernel_shape`.

    The array must be finite and non-empty, and have the kernel's number of spatial axes and input
    channels.
    """
    array = validate_finite("inputs", inputs)
    *window, num_channels, _ = kernel_shape
    if array.ndim <= len(window) or array.shape[-1] != num_channels or not array.size:
        raise ValueError(
            f"inputs must be non-empty, with {len(window)} spatial axes followed by an axis of "
            f"{num_channels} channels, for a kernel of shape {kernel_shape}, got shape "
            f"{array.shape}."
        )
    return array


def sample_patches(
    x: np.ndarray,
    window: Sequence[int],
    max_patches: int,
    seed: int = 0,
    *,
    strides: int | Sequence[int] = 1,
    padding: PaddingLike = "SAME",
) -> np.ndarray:
    """Samples the input patches of a convolution, without replacement.

    Args:
        x: Inputs (batch..., spatial..., C).
        window: Patch size along each spatial axis.
        max_patches: Maximum number of patches.
        seed: Seed of the sampling.
        strides: Strides of the convolution.
        padding: Padding of the convolution, in any form that Flax accepts.

    Returns:
        An array (N, D) with a flattened patch in each row.
    """
    x = x.reshape(-1, *x.shape[x.ndim - len(window) - 1 :])
    spatial_shape = x.shape[1:-1]
    axis_strides = np.broadcast_to(strides, len(window)).astype(int)
    geometry = create_geometry(len(window), axis_strides.tolist(), padding)
    pad_widths = compute_pad_widths(spatial_shape, window, geometry)
    pad_low, pad_high = np.array(pad_widths, int).reshape(len(window), 2).T
    pad_mode = PAD_MODES.get(str(geometry.padding))
    padded_shape = spatial_shape + pad_low + pad_high
    output_shape = np.maximum((padded_shape - window) // axis_strides + 1, 0).astype(int)

    num_positions = len(x) * math.prod(output_shape)
    num_patches = min(max_patches, num_positions)
    flat_indices = np.random.default_rng(seed).choice(num_positions, num_patches, replace=False)
    batch_indices, *positions = np.unravel_index(np.sort(flat_indices), (len(x), *output_shape))

    patches = np.zeros((num_patches, math.prod(window), x.shape[-1]), x.dtype)
    for tap_index, tap in enumerate(np.ndindex(*window)):
        indices = [batch_indices]
        in_bounds = np.ones(num_patches, bool)
        for axis, size in enumerate(spatial_shape):
            index = positions[axis] * axis_strides[axis] - pad_low[axis] + tap[axis]
            if pad_mode:
                source_indices = np.pad(np.arange(size), pad_widths[axis], pad_mode)
                index = source_indices[index + pad_low[axis]]
            in_bounds &= (index >= 0) & (index < size)
            indices.append(index)
        patches[in_bounds, tap_index] = x[tuple(index[in_bounds] for index in indices)]
    return patches.reshape(num_patches, math.prod(patches.shape[1:]))

"""Batch normalization, ReLU and dropout, fused to minimize the number of passes over memory."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hopejax.ops.platform import (
    convert_from_fast_layout,
    convert_to_fast_layout,
    is_cpu_target,
    is_portable_target,
)

EPSILON = 1e-3  # Added to the variance, as in the paper.

_MAX_STAGED_REDUCTION_PIXELS = 16
_MAX_SQUARED_MEAN_RATIO = 30  # mean² / variance, up to which the one-pass variance is accurate


def batch_norm(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    *,
    relu: bool,
    rate: float = 0.0,
    key: jax.Array | None = None,
    expected_mean: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Normalizes `x` with its batch statistics, and then applies ReLU and dropout.

    It supports reverse-mode differentiation only.

    Args:
        x: Activations (..., C).
        scale: Scale of each channel (C,).
        bias: Bias of each channel (C,).
        relu: Whether to apply ReLU.
        rate: Dropout probability.
        key: PRNG key of the dropout mask. None disables dropout.
        expected_mean: An estimate (C,) of the mean, which saves a GPU one pass over `x`. It must
            be within about ten standard deviations of the mean.

    Returns:
        The outputs in the dtype of `x`, and the float32 mean and variance, which have no gradient.

    Examples:
        >>> from hopejax import ops
        >>> x = jnp.array([[1.0], [5.0]])
        >>> y, mean, variance = jax.jit(lambda x: ops.batch_norm(x, 1.0, 0.0, relu=True))(x)
        >>> y.shape, mean.tolist(), variance.tolist()
        ((2, 1), [3.0], [4.0])
    """
    seed = None if key is None or not rate else _get_hash_seed(key)
    x = convert_to_fast_layout(x)
    y, mean, variance = _apply_batch_norm(x, scale, bias, expected_mean, seed, relu, rate)
    return convert_from_fast_layout(y), mean, variance


def scale_and_shift(
    x: jax.Array, mean: jax.Array, scale: jax.Array, bias: jax.Array, *, relu: bool
) -> jax.Array:
    """Computes `(x - mean) * scale + bias` in float32, and then ReLU if `relu` is true.

    Args:
        x: Activations (..., C).
        mean: Value to subtract from each channel (C,).
        scale: Scale of each channel (C,).
        bias: Bias of each channel (C,).
        relu: Whether to apply ReLU.

    Returns:
        An array with the shape and dtype of `x`.

    Examples:
        >>> from hopejax import ops
        >>> ops.scale_and_shift(jnp.array([0.0, 3.0]), 1.0, 2.0, 0.5, relu=True).tolist()
        [0.0, 4.5]
    """
    y = _apply_affine_transform(convert_to_fast_layout(x), mean, scale, bias, relu)
    return convert_from_fast_layout(y.astype(x.dtype))


def add_bias(x: jax.Array, bias: jax.Array, *, relu: bool) -> jax.Array:
    """Returns `x` (..., C) plus `bias` (C,), followed by ReLU if `relu` is true.

    Examples:
        >>> from hopejax import ops
        >>> ops.add_bias(jnp.array([0.0, 3.0]), jnp.array([-1.0, 1.0]), relu=True).tolist()
        [0.0, 4.0]
    """
    if is_portable_target():
        return jax.nn.relu(x + bias) if relu else x + bias
    return scale_and_shift(x, jnp.zeros(()), jnp.ones(()), bias, relu=relu)


def dropout(x: jax.Array, rate: float, key: jax.Array) -> jax.Array:
    """Zeroes each element of `x` with probability `rate`, and scales the rest by 1 / (1 - rate).

    Args:
        x: An array of any shape.
        rate: Dropout probability, in [0, 1).
        key: PRNG key of the mask.

    Returns:
        An array with the shape and dtype of `x`.

    Examples:
        >>> from hopejax import ops
        >>> y = jax.jit(ops.dropout, static_argnums=1)(jnp.ones(100), 0.5, jax.random.key(0))
        >>> sorted(set(y.tolist()))
        [0.0, 2.0]
    """
    y = _apply_dropout(convert_to_fast_layout(x), _get_hash_seed(key), rate)
    return convert_from_fast_layout(y)


def _apply_affine_transform(
    x: jax.Array, mean: jax.Array, scale: jax.Array, bias: jax.Array, relu: bool
) -> jax.Array:
    y = (x.astype(jnp.float32) - mean) * scale + bias
    return jnp.maximum(y, 0) if relu else y


def _get_hash_seed(key: jax.Array) -> jax.Array:
    return jax.random.key_data(key)[-2:]


def _apply_dropout(x: jax.Array, seed: jax.Array | None, rate: float) -> jax.Array:
    """Applies dropout with probability `rate` to `x`, or returns `x` if `seed` is None.

    The mask is a hash of `seed` and each element's index. The hash is ten times as fast as JAX's
    Threefry PRNG, and gives the same mask for any sharding of `x`.
    """
    if seed is None:
        return x
    bits = seed[0]
    for axis in range(x.ndim):
        multiplier = math.prod(x.shape[axis + 1 :]) * 0x9E3779B9 % 2**32
        bits += lax.broadcasted_iota(jnp.uint32, x.shape, axis) * jnp.uint32(multiplier)
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x21F0AAAD) + seed[1]
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x7FEB352D)
    bits = (bits ^ (bits >> 15)) * jnp.uint32(0x846CA68B)
    return jnp.where(bits >= jnp.uint32(rate * 2**32), x * (1 / (1 - rate)), 0)


def _compute_channel_means(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Computes the mean over all axes but the last, for each of `arrays` of equal shape."""
    shape = arrays[0].shape
    if is_cpu_target():
        return tuple(x.mean(tuple(range(x.ndim - 1))) for x in arrays)
    if len(shape) == 4 and shape[1] * shape[2] <= _MAX_STAGED_REDUCTION_PIXELS:
        # On small feature maps, a single reduction has too few outputs to occupy a GPU.
        arrays = tuple(x.sum((1, 2)) for x in arrays)
    # With a variadic reduction, the arrays share their GPU kernels and their all-reduce.
    zeros = (0.0,) * len(arrays)
    axes = range(arrays[0].ndim - 1)
    sums = lax.reduce(arrays, zeros, lambda left, right: jax.tree.map(lax.add, left, right), axes)
    return tuple(total / math.prod(shape[:-1]) for total in sums)


def _compute_moments(x: jax.Array, expected_mean: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """Computes the mean and variance of each channel of `x`.

    E[x²] - E[x]² needs only one pass, but suffers from cancellation if the mean is large. On an
    accelerator, `expected_mean`, an estimate of the mean, is subtracted first to avoid that. If it
    is None, the two-pass algorithm is used.
    """
    x = x.astype(jnp.float32)

    def compute_two_pass_variance(mean: jax.Array) -> jax.Array:
        return _compute_channel_means(jnp.square(x - mean))[0]

    if is_cpu_target():
        mean, mean_square = _compute_channel_means(x, x * x)
        variance = mean_square - mean * mean
        is_accurate = jnp.all(mean * mean < _MAX_SQUARED_MEAN_RATIO * variance + EPSILON)
        return mean, lax.cond(
            is_accurate, lambda: variance, lambda: compute_two_pass_variance(mean)
        )
    # A conditional would synchronize a GPU with the host. Shifting by the expected mean also
    # avoids the cancellation.
    if expected_mean is not None:
        offset, mean_square = _compute_channel_means(
            x - expected_mean, jnp.square(x - expected_mean)
        )
        return expected_mean + offset, jnp.maximum(mean_square - offset * offset, 0)
    (mean,) = _compute_channel_means(x)
    return mean, compute_two_pass_variance(mean)


class _Residuals(NamedTuple):
    """Holds the values that batch normalization saves for its backward pass."""

    x: jax.Array
    mean: jax.Array
    inverse_stddev: jax.Array
    scale: jax.Array
    bias: jax.Array
    seed: jax.Array | None
    y: jax.Array | None


def _compute_forward_pass(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    expected_mean: jax.Array | None,
    seed: jax.Array | None,
    relu: bool,
    rate: float,
) -> tuple[tuple[jax.Array, jax.Array, jax.Array], _Residuals]:
    mean, variance = _compute_moments(x, expected_mean)
    inverse_stddev = lax.rsqrt(variance + EPSILON)
    y = _apply_affine_transform(x, mean, scale * inverse_stddev, bias, relu)
    y = _apply_dropout(y, seed, rate).astype(x.dtype)
    # On a GPU, reading the ReLU and dropout masks from y is faster than recomputing both.
    saved_y = y if relu and seed is not None and not is_cpu_target() else None
    return (y, mean, variance), _Residuals(x, mean, inverse_stddev, scale, bias, seed, saved_y)


def _compute_backward_pass(
    relu: bool, rate: float, residuals: _Residuals, cotangents: tuple
) -> tuple:
    x, mean, inverse_stddev, scale, bias, seed, y = residuals
    dy = cotangents[0].astype(jnp.float32)
    if not is_cpu_target():
        # Without the barrier, XLA makes the forward pass store the ReLU's mask.
        x = lax.optimization_barrier(x)
    if y is not None:
        dy = jnp.where(y > 0, dy * (1 / (1 - rate)), 0)
    else:
        dy = _apply_dropout(dy, seed, rate)
        if relu:
            preactivations = _apply_affine_transform(
                x, mean, scale * inverse_stddev, bias, relu=False
            )
            dy = jnp.where(preactivations > 0, dy, 0)
    mean_dbias, mean_product = _compute_channel_means(dy, dy * x)
    mean_dscale = (mean_product - mean_dbias * mean) * inverse_stddev
    dx = (dy - mean_dbias - (x - mean) * (mean_dscale * inverse_stddev)) * (scale * inverse_stddev)
    count = math.prod(x.shape[:-1])
    return dx.astype(x.dtype), mean_dscale * count, mean_dbias * count, None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(5, 6))
def _apply_batch_norm(*arguments: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    return _compute_forward_pass(*arguments)[0]


_apply_batch_norm.defvjp(_compute_forward_pass, _compute_backward_pass)

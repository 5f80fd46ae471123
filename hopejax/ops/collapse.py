"""Collapses a projection and its model layer into one convolution (section 3.1 of the paper)."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hopejax.core.masks import unbox
from hopejax.ops.conv import conv, validate_conv_shapes
from hopejax.ops.isolation import isolate_products
from hopejax.ops.platform import convert_from_fast_layout, convert_to_fast_layout, get_height_axis


def collapse_kernels(
    projection: jax.Array, model: jax.Array, stride: int | Sequence[int] = 1
) -> jax.Array:
    """Merges two consecutive convolution kernels, `projection` at `stride` and then `model`.

    Along each spatial axis, with the projection U and the model layer's kernel W:

        kernel[a] = Σ U[i] W[p], over all kernel indices with i + stride · p = a

    The result is exact without padding. `collapsed_conv` also handles "SAME" padding.

    Args:
        projection: A kernel (*window, C, M). The window has 0 to 3 axes; a dense layer has none.
        model: A kernel (*window, M, K) with as many spatial axes, of any size.
        stride: The projection's stride: one integer, or one for each spatial axis.

    Returns:
        A kernel (*window, C, K), to be applied at `stride`. Sizes S and T along an axis give S +
        stride * (T - 1).

    Raises:
        ValueError: If the shapes do not match, or `stride` is not a positive integer or a sequence
            with one for each spatial axis.

    Examples:
        >>> import jax.numpy as jnp
        >>> from hopejax import ops
        >>> ops.collapse_kernels(jnp.ones((2, 2, 3, 8)), jnp.ones((3, 3, 8, 16)), stride=2).shape
        (6, 6, 3, 16)
    """
    projection, model = unbox((projection, model))
    _validate_kernel_pair(projection, model)
    axis_count = projection.ndim - 2
    strides = np.asarray(stride)
    if strides.shape not in ((), (axis_count,)) or not np.all((strides >= 1) & (strides % 1 == 0)):
        raise ValueError(
            f"stride must be a positive integer or a sequence of {axis_count} positive integers, "
            f"got {stride!r}."
        )
    return _merge_kernels(projection, model, np.broadcast_to(strides.astype(int), axis_count))


def _validate_kernel_pair(projection: jax.Array, model: jax.Array) -> None:
    if not 2 <= projection.ndim == model.ndim <= 5 or projection.shape[-1] != model.shape[-2]:
        raise ValueError(
            "projection and model must have shapes (*window, C, M) and (*window, M, K), with "
            f"equal M and the same number of spatial axes (0 to 3), got shapes {projection.shape} "
            f"and {model.shape}."
        )


@isolate_products
def _merge_kernels(projection: jax.Array, model: jax.Array, strides: np.ndarray) -> jax.Array:
    """Merges the consecutive convolution kernels `projection` and `model` into one kernel.

    `strides` are those of `projection`. Every pair of kernel positions is multiplied, and the
    products with the same input offset are summed.
    """
    first, second, merged = (labels[: len(strides)] for labels in ("ijl", "pqr", "abd"))
    pair_labels = "".join(i + p for i, p in zip(first, second, strict=True)) + "ck"
    pairs = jnp.einsum(
        f"{first}cm,{second}mk->{pair_labels}", projection, model, precision="highest"
    )
    selectors = []
    selector_labels = []
    for axis, stride in enumerate(strides):
        offsets = np.add.outer(range(projection.shape[axis]), stride * np.arange(model.shape[axis]))
        selectors.append(np.eye(offsets.max() + 1, dtype=np.float32)[offsets])
        selector_labels.append(first[axis] + second[axis] + merged[axis])
    subscripts = f"{','.join([*selector_labels, pair_labels])}->{merged}ck"
    return jnp.einsum(subscripts, *selectors, pairs, precision="highest")


def is_collapsing_cheaper(projection: jax.Array, model: jax.Array) -> bool:
    """Returns whether one merged convolution is faster than applying `projection` and `model`.

    Both kernels must be 3 x 3, and the merged 5 x 5 kernel must need at most half as many
    multiplications. A smaller saving is outweighed by the higher throughput of 3 x 3 convolutions.
    """
    if projection.shape[:2] != (3, 3) or model.shape[:2] != (3, 3):
        return False
    return 2 * 25 * projection.shape[2] * model.shape[3] <= projection.size + model.size


class _AxisTerm(NamedTuple):
    """Describes the main convolution or a border correction of `collapsed_conv` along one axis.

    Attributes:
        sign: 1 if the result is added to the output, and -1 if it is subtracted.
        inputs: Slice of the input pixels that are read.
        outputs: Slice of the output pixels that are updated.
        projection_taps: Slice of the first kernel's window.
        model_taps: Slice of the second kernel's window.
        padding: (low, high) zero padding of the input slice.
    """

    sign: int
    inputs: slice
    outputs: slice
    projection_taps: slice
    model_taps: slice
    padding: tuple[int, int]


def _list_axis_terms(length: int, projection_size: int, model_size: int) -> list[_AxisTerm]:
    """Lists the main convolution and the border corrections of `collapsed_conv` along one axis.

    Args:
        length: Size of the image along the axis.
        projection_size: Window size of the first kernel along the axis.
        model_size: Window size of the second kernel along the axis.

    Returns:
        The term for the full axis, followed by a correction for each output near a border. A
        correction subtracts the contribution of intermediate pixels outside the image, which must
        be zero padding.
    """
    projection_low = (projection_size - 1) // 2
    projection_high = projection_size // 2
    model_low = (model_size - 1) // 2
    model_high = model_size // 2
    full = slice(None)
    padding = (projection_low + model_low, projection_high + model_high)
    terms = [_AxisTerm(1, full, full, full, full, padding)]
    for distance in range(min(model_low, length) if projection_high else 0):
        tap_count = model_low - distance
        term = _AxisTerm(
            sign=-1,
            inputs=slice(projection_high),
            outputs=slice(distance, distance + 1),
            projection_taps=slice(-projection_high, None),
            model_taps=slice(tap_count),
            padding=(tap_count - 1, max(projection_high - length, 0)),
        )
        terms.append(term)
    for distance in range(min(model_high, length) if projection_low else 0):
        tap_count = model_high - distance
        term = _AxisTerm(
            sign=-1,
            inputs=slice(-projection_low, None),
            outputs=slice(length - distance - 1, length - distance),
            projection_taps=slice(projection_low),
            model_taps=slice(-tap_count, None),
            padding=(max(projection_low - length, 0), tap_count - 1),
        )
        terms.append(term)
    return terms


def collapsed_conv(x: jax.Array, projection: jax.Array, model: jax.Array) -> jax.Array:
    """Computes `conv(conv(x, projection), model)` with one merged kernel and border corrections.

    With zero padding, the merged kernel alone would apply `model` to the projection of the padding
    instead of to zeros. That error is subtracted along each edge, and added back at each corner,
    where two edges subtracted it.

    Args:
        x: Images (N, H, W, C).
        projection: A kernel (S, T, C, M), applied at stride 1 with "SAME" padding.
        model: A kernel (S', T', M, K) of any size, applied likewise.

    Returns:
        The outputs (N, H, W, K).

    Raises:
        ValueError: If an array does not have four axes, or the channel counts do not match.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from hopejax import ops
        >>> x = jnp.ones((1, 8, 8, 1))
        >>> projection = jnp.ones((3, 3, 1, 2))
        >>> model = jnp.ones((3, 3, 2, 4))
        >>> y = jax.jit(ops.collapsed_conv)(x, projection, model)
        >>> print(y.shape, y[0, 0, 0, 0].round(), y[0, 4, 4, 0].round())
        (1, 8, 8, 4) 50.0 162.0
    """
    projection, model = unbox((projection, model))
    _validate_kernel_pair(projection, model)
    validate_conv_shapes(x, projection)

    def compute_term(rows: _AxisTerm, columns: _AxisTerm) -> jax.Array:
        kernel = collapse_kernels(
            projection[rows.projection_taps, columns.projection_taps],
            model[rows.model_taps, columns.model_taps],
        )
        inputs = x[:, rows.inputs, columns.inputs]
        return convert_to_fast_layout(conv(inputs, kernel, padding=(rows.padding, columns.padding)))

    row_terms = _list_axis_terms(x.shape[1], projection.shape[0], model.shape[0])
    column_terms = _list_axis_terms(x.shape[2], projection.shape[1], model.shape[1])
    full_image, *borders = itertools.product(row_terms, column_terms)
    y = compute_term(*full_image)
    for rows, columns in borders:
        index = (slice(None),) * get_height_axis() + (rows.outputs, columns.outputs)
        y = y.at[index].add(rows.sign * columns.sign * compute_term(rows, columns))
    return convert_from_fast_layout(y)

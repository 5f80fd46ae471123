"""Finds the single convolution that equals a projection and its model layer, borders included."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hopejax.core.biases import Shape
from hopejax.core.geometry import PAD_MODES, ConvGeometry, compute_pad_widths
from hopejax.ops.collapse import collapse_kernels
from hopejax.surgery.arrays import call_or_infer_shapes, cast_and_shard, is_abstract


class Convolution(NamedTuple):
    """Holds the window and the geometry of a layer. A dense layer has an empty window."""

    window: Shape
    geometry: ConvGeometry

    @property
    def is_dense(self) -> bool:
        """Whether Flax's dense layer can compute it, which requires a single group."""
        return not self.window and self.geometry.feature_group_count == 1

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of Flax's `Conv` for the window and the geometry. Empty if `is_dense`."""
        return {} if self.is_dense else {"kernel_size": self.window, **self.geometry._asdict()}


class _Axis(NamedTuple):
    """Holds the parameters of a convolution along one spatial axis.

    `padding` holds the (low, high) widths of zero padding, or the name of the padding mode if the
    padding depends on the input's size or values.
    """

    size: int
    stride: int
    padding: Any
    input_dilation: int
    dilation: int

    @property
    def extent(self) -> int:
        """Distance between the first and the last tap."""
        return (self.size - 1) * self.dilation

    @property
    def is_pointwise(self) -> bool:
        """Whether each output reads only the input at its own position."""
        return (self.size, self.stride, self.padding, self.input_dilation) == (1, 1, (0, 0), 1)


def _list_axes(convolution: Convolution) -> list[_Axis]:
    window, geometry = convolution
    widths = compute_pad_widths(window, window, geometry)
    axes = []
    for index, size in enumerate(window):
        stride = geometry.strides[index]
        depends_on_size = geometry.padding in ("SAME", "SAME_LOWER") and stride > 1
        is_named = size > 1 and (depends_on_size or geometry.padding in PAD_MODES)
        padding = geometry.padding if is_named else tuple(widths[index])
        dilation = geometry.kernel_dilation[index] if size > 1 else 1
        axes.append(_Axis(size, stride, padding, geometry.input_dilation[index], dilation))
    return axes


def _compute_tap_steps(projection: _Axis, model: _Axis) -> tuple[int, int, int]:
    """Computes the tap spacings, along one axis, of the merge of `projection` and `model`.

    Returns the kernel dilation of the merged convolution, followed by the distance between adjacent
    taps of `projection` and of `model`, both in multiples of that dilation.
    """
    projection_step = projection.dilation if projection.size > 1 else 0
    model_step = projection.stride * model.dilation if model.size > 1 else 0
    dilation = math.gcd(projection_step, model_step) or 1
    return dilation, projection_step // dilation or 1, model_step // dilation or 1


def _merge_axes(projection: _Axis, model: _Axis) -> _Axis | None:
    """Returns the 1-D convolution equal to `projection` followed by `model`, or None if none is."""
    if model.is_pointwise:
        return projection
    if projection.is_pointwise:
        return model
    if model.input_dilation > 1:
        return None
    if projection.padding == model.padding == "CIRCULAR":
        # Two odd extents would shift the outputs by one position.
        if projection.stride > 1 or projection.extent * model.extent % 2:
            return None
        padding: Any = "CIRCULAR"
    elif isinstance(projection.padding, str) or isinstance(model.padding, str):
        return None
    else:
        padding = ()
        for outer_width, inner_width in zip(projection.padding, model.padding, strict=True):
            # The model layer pads with zeros, where the merged kernel would project the inputs.
            if inner_width and (inner_width < 0 or outer_width < projection.extent):
                return None
            padding += (outer_width + projection.stride * inner_width,)
    dilation, _, _ = _compute_tap_steps(projection, model)
    size = (projection.extent + projection.stride * model.extent) // dilation + 1
    stride = projection.stride * model.stride
    return _Axis(size, stride, padding, projection.input_dilation, dilation)


def merge_convolutions(path: str, projection: Convolution, model: Convolution) -> Convolution:
    """Returns the convolution that equals `projection` followed by `model`.

    Raises:
        ValueError: If there is none. `path` identifies the two layers' module in the message.
    """
    merged_axes = map(_merge_axes, _list_axes(projection), _list_axes(model))
    axes = [axis for axis in merged_axes if axis is not None]
    if len(axes) == len(projection.window):
        explicit_padding = tuple(axis.padding for axis in axes)
        paddings = [projection.geometry.padding, model.geometry.padding]
        if not any(isinstance(padding, str) for padding in explicit_padding):
            paddings.append(explicit_padding)
        for padding in paddings:
            geometry = ConvGeometry(
                strides=tuple(axis.stride for axis in axes),
                padding=padding,
                input_dilation=tuple(axis.input_dilation for axis in axes),
                kernel_dilation=tuple(axis.dilation for axis in axes),
                feature_group_count=projection.geometry.feature_group_count,
            )
            convolution = Convolution(tuple(axis.size for axis in axes), geometry)
            is_valid = not isinstance(padding, str) or set(geometry.input_dilation) <= {1}
            if is_valid and _list_axes(convolution) == axes:
                return convolution
    raise ValueError(
        f"Cannot collapse the pair at {path!r}: no single convolution equals its projection "
        f"({_format_convolution(projection)}) and its model layer ({_format_convolution(model)}) "
        "at the borders. A pointwise model layer can always be collapsed. Exclude the pair with "
        "mask, or see hopejax.ops.collapsed_conv."
    )


def _format_convolution(convolution: Convolution) -> str:
    window, geometry = convolution
    return f"kernel_size={window}, strides={geometry.strides}, padding={geometry.padding!r}"


def merge_kernels(
    projection: Any, model: Any, stack_ndim: int, pair: tuple[Convolution, Convolution] | None
) -> Any:
    """Computes the kernel of the single convolution that equals a projection and a model layer.

    Args:
        projection: Kernel of the projection, (*stack, *window, C / groups, M).
        model: Kernel of the model layer, (*stack, *window, M / groups, K).
        stack_ndim: Number of stack axes.
        pair: Windows and geometries of the two layers. It can be None if, along each axis, one of
            the two windows has size 1.

    Returns:
        A kernel with the dtype and sharding of its factors.
    """
    spatial_ndim = projection.ndim - stack_ndim - 2
    steps = [(1, 1, 1)] * spatial_ndim
    if pair is not None:
        steps = list(map(_compute_tap_steps, *map(_list_axes, pair)))
    groups = projection.shape[-1] // model.shape[-2]

    def merge_layer(projection: jax.Array, model: jax.Array) -> jax.Array:
        dilations = [(0, 0, step - 1) for _, step, _ in steps]
        projection = jax.lax.pad(
            projection, jnp.zeros((), projection.dtype), [*dilations, (0, 0, 0), (0, 0, 0)]
        )
        collapse_fn = functools.partial(collapse_kernels, stride=[step for _, _, step in steps])
        kernel = jax.vmap(collapse_fn, -2, -2)(
            projection.reshape(*projection.shape[:-1], groups, -1),
            model.reshape(*model.shape[:-1], groups, -1),
        )
        return kernel.reshape(*kernel.shape[:-2], -1)

    merge_fn = merge_layer
    for _ in range(stack_ndim):
        merge_fn = jax.vmap(merge_fn)
    factors = [np.asarray(x) if not is_abstract(x) else x for x in (projection, model)]
    kernel = call_or_infer_shapes(jax.jit(merge_fn), *factors)
    return cast_and_shard(kernel, model)

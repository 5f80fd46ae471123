"""The window, strides, padding, dilations and groups of a convolution, as Flax interprets them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from flax.typing import PaddingLike
from jax import lax

_Padding = str | tuple[tuple[int, int], ...]
# A value for each spatial axis. An integer applies to all axes, and None means 1.
AxisSizes = int | Sequence[int] | None

# The `np.pad` mode of each padding that does not fill with zeros.
PAD_MODES: dict[str, Any] = {"CIRCULAR": "wrap", "REFLECT": "reflect"}
_ZERO_PADDINGS = ("SAME", "SAME_LOWER", "VALID")
_PADDING_NAMES = (*_ZERO_PADDINGS, *PAD_MODES, "CAUSAL")


class ConvGeometry(NamedTuple):
    """Holds the validated strides, padding, dilations and group count of a Flax convolution."""

    strides: tuple[int, ...]
    padding: _Padding
    input_dilation: tuple[int, ...]
    kernel_dilation: tuple[int, ...]
    feature_group_count: int


def _is_integer(value: Any) -> bool:
    return np.ndim(value) == 0 and np.issubdtype(np.asarray(value).dtype, np.integer)


def _is_sequence(value: Any, length: int | None = None) -> bool:
    is_array = np.ndim(value) > 0 if hasattr(value, "ndim") else False
    return (is_array or isinstance(value, Sequence)) and length in (None, len(value))


def validate_positive_integer(name: str, value: Any) -> int:
    """Returns `value` as an `int`, or raises ValueError unless it is a positive integer.

    The error message refers to the argument as `name`.
    """
    if not _is_integer(value) or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}.")
    return int(value)


def validate_channel_count(name: str, channel_count: Any, feature_group_count: int) -> int:
    """Validates `channel_count` for a grouped convolution, and returns it as an `int`.

    Raises:
        ValueError: Unless `feature_group_count` is a positive integer and `channel_count` is a
            positive multiple of it. The message refers to `channel_count` as `name`.
    """
    group_count = validate_positive_integer("feature_group_count", feature_group_count)
    if validate_positive_integer(name, channel_count) % group_count:
        raise ValueError(
            f"{name} must be a multiple of feature_group_count={group_count}, got {channel_count}."
        )
    return int(channel_count)


def normalize_kernel_size(
    kernel_size: int | Sequence[int], name: str = "kernel_size"
) -> tuple[int, ...]:
    """Converts `kernel_size` to a tuple. As in Flax, an integer means one spatial axis.

    Raises:
        ValueError: If an entry is not a positive integer. The message refers to the argument as
            `name`.
    """
    sizes: Any = kernel_size if _is_sequence(kernel_size) else [kernel_size]
    return tuple(validate_positive_integer(f"Each entry of {name}", size) for size in sizes)


def _normalize_axis_sizes(name: str, value: Any, spatial_ndim: int) -> tuple[int, ...]:
    if not _is_sequence(value):
        return (1 if value is None else validate_positive_integer(name, value),) * spatial_ndim
    if len(value) != spatial_ndim:
        raise ValueError(
            f"{name} must be an integer or have one entry for each of the kernel's {spatial_ndim} "
            f"spatial axes, got {value!r}."
        )
    return normalize_kernel_size(value, name)


def _normalize_padding(name: str, padding: Any, spatial_ndim: int) -> _Padding:
    """Converts `padding` to an uppercase string such as "SAME", or to (low, high) widths.

    There is one (low, high) tuple for each of the `spatial_ndim` axes. Error messages refer to the
    argument as `name`.
    """
    if isinstance(padding, str):
        if padding.upper() == "CAUSAL" and spatial_ndim != 1:
            raise ValueError(
                f"{name}='CAUSAL' requires 1 spatial axis, got {spatial_ndim} axes in kernel_size."
            )
        if padding.upper() in _PADDING_NAMES:
            return padding.upper()
    else:
        entries = padding if _is_sequence(padding) else [padding] * spatial_ndim
        pairs = [entry if _is_sequence(entry, 2) else (entry, entry) for entry in entries]
        has_integers = all(_is_integer(width) for pair in pairs for width in pair)
        if has_integers and len(pairs) == spatial_ndim:
            return tuple((int(low), int(high)) for low, high in pairs)
    raise ValueError(
        f"{name} must be one of {', '.join(_PADDING_NAMES)}, an integer, or an integer or a "
        f"(low, high) pair for each of the kernel's {spatial_ndim} spatial axes, got {padding!r}."
    )


def create_geometry(
    spatial_ndim: int,
    strides: AxisSizes = 1,
    padding: PaddingLike = "SAME",
    input_dilation: AxisSizes = 1,
    kernel_dilation: AxisSizes = 1,
    feature_group_count: int = 1,
    *,
    prefix: str = "",
) -> ConvGeometry:
    """Creates the validated `ConvGeometry` of a convolution with `spatial_ndim` spatial axes.

    `strides`, `padding`, `input_dilation`, `kernel_dilation` and `feature_group_count` are those of
    `flax.linen.Conv`. An integer stride, padding or dilation applies to every spatial axis.

    Raises:
        ValueError: If an argument is invalid. The message prepends `prefix` to its name.
    """
    geometry = ConvGeometry(
        _normalize_axis_sizes(f"{prefix}strides", strides, spatial_ndim),
        _normalize_padding(f"{prefix}padding", padding, spatial_ndim),
        _normalize_axis_sizes(f"{prefix}input_dilation", input_dilation, spatial_ndim),
        _normalize_axis_sizes(f"{prefix}kernel_dilation", kernel_dilation, spatial_ndim),
        validate_positive_integer("feature_group_count", feature_group_count),
    )
    if isinstance(geometry.padding, str) and max(geometry.input_dilation, default=1) > 1:
        raise ValueError(
            f"{prefix}padding must be an integer or a sequence if {prefix}input_dilation is "
            f"{input_dilation}, got {padding!r}."
        )
    return geometry


def get_layer_geometry(layer: Any) -> ConvGeometry:
    """Returns the validated strides, padding, dilations and group count of `layer`.

    `layer` is a Linen or NNX `Conv`, `Projection` or `ModelLayer`, or a Linen `HopeConv`.
    """
    options = {name: getattr(layer, name) for name in ConvGeometry._fields}
    return create_geometry(len(normalize_kernel_size(layer.kernel_size)), **options)


def compute_pad_widths(
    spatial_shape: Sequence[int], window: Sequence[int], geometry: ConvGeometry
) -> Sequence[tuple[int, int]]:
    """Computes the (low, high) padding widths of a convolution's input, for each spatial axis.

    Args:
        spatial_shape: Size of the input along each spatial axis.
        window: Size of the undilated kernel along each spatial axis.
        geometry: The convolution's padding, strides and kernel dilation.
    """
    padding = geometry.padding
    if not isinstance(padding, str):
        return padding
    dilated_window = [
        (size - 1) * dilation + 1
        for size, dilation in zip(window, geometry.kernel_dilation, strict=True)
    ]
    if padding in _ZERO_PADDINGS:
        return lax.padtype_to_pads(spatial_shape, dilated_window, geometry.strides, padding)
    if padding == "CAUSAL":
        return [(size - 1, 0) for size in dilated_window]
    return [((size - 1) // 2, size // 2) for size in dilated_window]


def resolve_model_options(
    kernel_size: int | Sequence[int],
    padding: PaddingLike,
    feature_group_count: int,
    *,
    model_kernel_size: int | Sequence[int] | None,
    model_strides: AxisSizes,
    model_padding: PaddingLike | None,
    model_input_dilation: AxisSizes,
    model_kernel_dilation: AxisSizes,
) -> dict[str, Any]:
    """Computes the options of a `HopeConv`'s model layer, which is its second convolution.

    Args:
        kernel_size: Window size of the projection, which is the first convolution.
        padding: Padding of the projection.
        feature_group_count: Number of groups of both convolutions.
        model_kernel_size: Window size of the model layer. None means `kernel_size`.
        model_strides: Strides of the model layer.
        model_padding: Padding of the model layer. None means `padding` if that is "CIRCULAR",
            "REFLECT" or "CAUSAL", and otherwise "SAME".
        model_input_dilation: Dilation of the model layer's input.
        model_kernel_dilation: Dilation of the model layer's kernel.

    Returns:
        Keyword arguments for `ModelLayer`: `kernel_size` and the fields of `ConvGeometry`.

    Raises:
        ValueError: If an argument is invalid, or the windows differ in their number of axes.
    """
    window = normalize_kernel_size(kernel_size)
    model_window = window
    if model_kernel_size is not None:
        model_window = normalize_kernel_size(model_kernel_size, "model_kernel_size")
    if len(model_window) != len(window):
        raise ValueError(
            f"model_kernel_size must have the same number of axes as kernel_size {kernel_size}, "
            f"got {model_kernel_size}."
        )
    if model_padding is None:
        # Each mode preserves the shape. Inheriting it keeps the layer causal, circular or
        # reflective.
        padding = _normalize_padding("padding", padding, len(window))
        model_padding = padding if padding in (*PAD_MODES, "CAUSAL") else "SAME"
    geometry = create_geometry(
        len(window),
        model_strides,
        model_padding,
        model_input_dilation,
        model_kernel_dilation,
        feature_group_count,
        prefix="model_",
    )
    return {"kernel_size": model_window, **geometry._asdict()}

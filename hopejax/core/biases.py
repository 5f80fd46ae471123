"""Infers a kernel's layout from its bias, which has one entry for each filter of each layer."""

import itertools
import re
from typing import Any

import numpy as np

from hopejax.core.masks import PROJECTION_KERNEL

type Shape = tuple[int, ...]

_BIAS_NAMES = {"kernel": "bias", "w": "b", "W": "b"}
_ATTENTION_INPUTS = ("query", "key", "value")


def has_torch_name(path: str) -> bool:
    """Returns whether `path` ends in a PyTorch or Equinox kernel name, such as "weight"."""
    return bool(re.fullmatch(r"(\w+_)?weight(_\w+)?", re.split("[./]", path)[-1]))


def format_projection_name(stack_ndim: int) -> str:
    """Returns the module name of a projection whose first `stack_ndim` axes index a stack.

    Without a bias, no shape distinguishes a stack from a window, so the name records it.
    """
    return f"projection_stack{stack_ndim}" if stack_ndim else "projection"


def parse_stack_ndim(path: str) -> int:
    """Returns the number of stack axes that `format_projection_name` recorded in `path`, or 0."""
    match = re.search(rf"(?:^|/)projection_stack(\d+)/{PROJECTION_KERNEL}$", path)
    return int(match[1]) if match else 0


def get_bias_shape(path: str, leaves: dict[str, Any]) -> Shape | None:
    """Returns the bias shape of the layer whose kernel is at `path`, or None if it has no bias.

    `leaves` maps paths to parameters.
    """
    name = re.split("[./]", path)[-1]
    bias_name = name.replace("weight", "bias") if has_torch_name(path) else _BIAS_NAMES.get(name)
    bias = leaves.get(path.removesuffix(name) + bias_name) if bias_name else None
    return None if bias is None else np.shape(bias)


def infer_bias_shape(path: str, leaves: dict[str, Any]) -> Shape | None:
    """Infers the bias shape of the layer whose kernel is at `path`.

    `leaves` maps paths to parameters. For a HOPE projection or an attention layer without a bias,
    the shape is derived from the sibling parameters. Returns None if it cannot be inferred.
    """
    bias_shape = get_bias_shape(path, leaves)
    if bias_shape is not None:
        return bias_shape
    *parents, module, name = ["", *path.split("/")]

    def get_sibling_shape(suffix: str) -> Shape:
        return np.shape(leaves.get("/".join([*parents[1:], suffix]), 0))

    shape = leaves[path].shape
    if (module, name) == ("projection", PROJECTION_KERNEL):
        # The model layer of a HopeConv or HopeDense has the same stack axes as its projection.
        model_shape = get_sibling_shape("model/kernel")
        model_bias_shape = get_sibling_shape("model/bias")
        stack_count = len(model_bias_shape) - 1
        if model_bias_shape and model_bias_shape == shape[:stack_count] + model_shape[-1:]:
            return shape[:stack_count] + shape[-1:]
    # Flax's attention has (..., inputs, heads, size) and (..., heads, size, outputs) kernels.
    query_shape = get_sibling_shape("query/kernel")
    out_shape = get_sibling_shape("out/kernel")
    is_attention = len(query_shape) >= 3 and query_shape[-2:] == out_shape[-3:-1]
    if is_attention and name == "kernel" and module in (*_ATTENTION_INPUTS, "out"):
        filter_shape = shape[-1:] if module == "out" else shape[-2:]
        return shape[:-3] + filter_shape
    return None


def find_layouts(path: str, shape: Shape, bias_shape: Shape) -> list[tuple[Shape, Shape]]:
    """Lists the kernel layouts that are consistent with a bias shape.

    Args:
        path: Path of the kernel, whose name distinguishes PyTorch's convention from Flax's.
        shape: Shape of the kernel.
        bias_shape: Shape of its bias.

    Returns:
        A (stack axes, filter axes) pair for each consistent layout.
    """
    if not has_torch_name(path) and len(bias_shape) < len(shape):
        # Flax puts the stack first and the filters last.
        layouts = [
            (tuple(range(stack_count)), tuple(range(stack_count - len(bias_shape), 0)))
            for stack_count in range(len(bias_shape))
            if bias_shape == shape[:stack_count] + shape[stack_count - len(bias_shape) :]
        ]
        if layouts:
            return layouts
    sizes = tuple(size for size in bias_shape if size > 1)  # Equinox pads a bias to broadcast.
    return [
        (axes[:-1], axes[-1:])
        for axes in itertools.combinations(range(len(shape)), len(sizes))
        if 0 < len(axes) < len(shape) and tuple(shape[axis] for axis in axes) == sizes
    ]

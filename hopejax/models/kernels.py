"""Selects and names the kernels that a run constrains, or only monitors if it has no constraint."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from hopejax.core.axes import Axes, KernelAxes, KernelAxesError, select_kernels
from hopejax.core.masks import flatten_with_paths, is_projection, match_paths
from hopejax.errors import HopejaxError

_MAX_LISTED_PATHS = 40

# The axes of each kernel, keyed by its path in the parameters.
AxesByPath = dict[str, KernelAxes]


def is_kernel(path: str, array: Any) -> bool:
    """Returns whether the parameter `array` at `path` is a kernel instead of a bias or a scale."""
    # `ndim` is not sufficient: an attention layer's bias and stacked scales also have two axes.
    return array.ndim > 1 and path.rpartition("/")[2] not in ("bias", "scale")


def select_constrained_kernels(
    params: Any, mask: str, axes: Axes = None, *, required: bool = False
) -> AxesByPath:
    """Selects the kernels that `mask` matches, or the projection kernels if `mask` is empty.

    Args:
        params: A network's parameters, as arrays or `jax.ShapeDtypeStruct`.
        mask: The value of `config.mask`, a regular expression for kernel paths.
        axes: The network's `kernel_axes`.
        required: Whether a network without projections is an error if `mask` is empty.

    Returns:
        The axes of each selected kernel, in the natural sort order of the paths.

    Raises:
        HopejaxError: If `mask` matches no kernel, if a `required` projection is missing, or if the
            axes of a selected kernel are ambiguous or invalid.
    """
    params_by_path = flatten_with_paths(params)
    kernel_paths = [path for path, param in params_by_path.items() if is_kernel(path, param)]
    kernel_paths.sort(key=get_natural_sort_key)
    paths = match_paths(mask, kernel_paths) if mask else list(filter(is_projection, kernel_paths))
    if not paths and mask:
        raise HopejaxError(
            f"config.mask must match at least one kernel path, got {mask!r}. The network's kernels "
            f"are: {_format_paths(kernel_paths)}."
        )
    if not paths and required:
        raise HopejaxError(
            "The network has no projection to constrain: expected at least one projection kernel "
            "or a non-empty config.mask, got neither. Set config.projections for a built-in "
            "network, set config.variant=lin to train without the constraint, or set config.mask "
            "to a regular expression that matches some of these kernels: "
            f"{_format_paths(kernel_paths)}."
        )
    return resolve_kernel_axes(params, paths, axes)


def _format_paths(paths: list[str]) -> str:
    listing = ", ".join(paths[:_MAX_LISTED_PATHS])
    num_omitted = len(paths) - _MAX_LISTED_PATHS
    return f"{listing} and {num_omitted} more" if num_omitted > 0 else listing


def resolve_kernel_axes(
    params: Any, paths: list[str], axes: Axes, *, infer: bool = False
) -> AxesByPath:
    """Returns the validated axes of the kernels at `paths`.

    Args:
        params: A network's parameters, as arrays or `jax.ShapeDtypeStruct`.
        paths: Paths of kernels in `params`.
        axes: The network's `kernel_axes`.
        infer: Whether to infer the axes of a kernel that `axes` does not cover from its bias shape.

    Returns:
        The axes of each kernel, in the order of `paths`.

    Raises:
        HopejaxError: If the axes of a kernel are ambiguous or invalid.
    """
    if not paths:
        return {}
    try:
        if isinstance(axes, Mapping):  # `kernel_axes` may also have patterns for other kernels.
            axes = {pattern: axes[pattern] for pattern in axes if match_paths(pattern, paths)}
        mask = "|".join(map(build_exact_pattern, paths))
        kernels = select_kernels(params, mask, axes, infer=infer)
    except KernelAxesError as error:
        raise HopejaxError(
            f"{error.problem}. In the network's class, define the attribute kernel_axes = "
            f"{{PATTERN: AXES}}, with {error.suggestion}."
        ) from None
    except (ValueError, TypeError) as error:
        raise HopejaxError(str(error)) from None
    return {path: kernels[path][1] for path in paths}


def build_exact_pattern(path: str) -> str:
    """Builds a regular expression that matches only `path`."""
    return f"^{re.escape(path)}$"


def get_natural_sort_key(path: str) -> list[Any]:
    """Returns a sort key for `path` that compares digits as integers, so that 10 follows 9."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path)]


def get_selection_kwargs(kernels: AxesByPath) -> dict[str, Any]:
    """Returns the `mask` and `axes` arguments with which `hope` selects exactly `kernels`."""
    axes = {build_exact_pattern(path): kernel_axes for path, kernel_axes in kernels.items()}
    return {"mask": "|".join(axes), "axes": axes}


def get_kernel_names(kernels: AxesByPath) -> dict[str, str]:
    """Maps the path of each of `kernels` to the name under which its metrics are logged.

    The name is the path of the kernel's layer. If two kernels belong to the same layer, all names
    are full kernel paths instead.
    """
    layer_paths = {path: path.rpartition("/")[0] or path for path in kernels}
    if len(set(layer_paths.values())) == len(layer_paths):
        return layer_paths
    return {path: path for path in kernels}


def unstack_kernels(params: Any, kernels: AxesByPath) -> dict[str, np.ndarray]:
    """Extracts `kernels` from `params`, with the filters on the last axis.

    Args:
        params: A network's parameters.
        kernels: The axes of the kernels to extract.

    Returns:
        The arrays, keyed by the names from `get_kernel_names`. A stacked or grouped kernel is split
        into NAME[0], NAME[1] and so on.
    """
    params_by_path = flatten_with_paths(params)
    arrays = {}
    for path, name in get_kernel_names(kernels).items():
        if kernels[path] == KernelAxes():
            arrays[name] = params_by_path[path]
            continue
        stack = np.asarray(kernels[path].map_groups(lambda kernel: kernel, params_by_path[path]))
        if len(stack) == 1:
            arrays[name] = stack[0]
        else:
            arrays |= {f"{name}[{index}]": kernel for index, kernel in enumerate(stack)}
    return arrays

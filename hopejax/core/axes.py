"""Kernel layouts: the filter, stack and input axes of each selected kernel."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from hopejax.core.biases import (
    find_layouts,
    get_bias_shape,
    has_torch_name,
    infer_bias_shape,
    parse_stack_ndim,
)
from hopejax.core.masks import (
    PROJECTION_KERNEL,
    Mask,
    as_pattern_dict,
    flatten_with_paths,
    match_paths,
    resolve_patterns,
    select_paths,
)


@dataclasses.dataclass(frozen=True)
class KernelAxes:
    """Describes the layout of a kernel, for the `axes` argument of hopejax's functions.

    A kernel consists of K matrices of shape (D, M), one for each group of each stacked layer. Only
    the M filters within a matrix are compared with each other. The axes that are not named here are
    the D inputs of each filter. The values are validated against a kernel's shape on use.

    Attributes:
        filters: Axis or axes that index the filters: -1 in Flax, 0 in Equinox and PyTorch, and
            (-2, -1) for the query, key or value kernel of Flax's attention.
        stack: Axis or axes that index separate layers, as added by `scan` and `vmap`.
        groups: The `feature_group_count` of a grouped convolution.

    Examples:
        >>> import hopejax
        >>> import jax.numpy as jnp
        >>> params = {"weight": jnp.eye(4, 16)}  # PyTorch's layout: 4 filters with 16 inputs
        >>> axes = hopejax.KernelAxes(filters=0)
        >>> print(hopejax.orthogonality_report(params, "weight", axes=axes)["weight"].penalty)
        0.0
    """

    filters: int | tuple[int, ...] = -1
    stack: int | tuple[int, ...] = ()
    groups: int = 1

    def __post_init__(self) -> None:
        # Lists become tuples, because `jit` hashes this object.
        for name in ("filters", "stack"):
            if isinstance(getattr(self, name), list):
                object.__setattr__(self, name, tuple(getattr(self, name)))

    def partition_axes(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        """Partitions the axes of a kernel into stack, input and filter axes.

        Args:
            shape: Shape of the kernel.

        Returns:
            Three tuples of non-negative axis indices: the stack, input and filter axes.

        Raises:
            ValueError: If an axis is out of range, repeated or empty, if there is no input or no
                filter axis, or if `groups` does not divide the number of filters.

        Examples:
            >>> import hopejax
            >>> hopejax.KernelAxes(stack=0).partition_axes((5, 3, 3, 8, 16))
            ((0,), (1, 2, 3), (4,))
        """
        ndim = len(shape)
        stack = _as_tuple(self.stack)
        filters = _as_tuple(self.filters)
        if not all(-ndim <= axis < ndim for axis in stack + filters):
            raise ValueError(f"axes must be in [{-ndim}, {ndim}) for shape {shape}, got {self}.")
        stack = tuple(axis % ndim for axis in stack)
        filters = tuple(axis % ndim for axis in filters)
        inputs = tuple(axis for axis in range(ndim) if axis not in stack + filters)
        if len(set(stack + filters)) < len(stack + filters):
            raise ValueError(
                f"axes must not repeat an axis in stack and filters, got {self} for shape {shape}."
            )
        if not inputs or not filters or 0 in shape:
            raise ValueError(
                "kernel must have an input axis, a filter axis and no empty axis, got shape "
                f"{shape} with {self}."
            )
        num_filters = math.prod(shape[axis] for axis in filters)
        if self.groups < 1 or num_filters % self.groups:
            raise ValueError(
                f"groups must be a positive divisor of the {num_filters} filters in shape {shape}, "
                f"got {self.groups}."
            )
        return stack, inputs, filters

    def compute_matrix_shape(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Computes the shape of each matrix in a kernel.

        Args:
            shape: Shape of the kernel.

        Returns:
            (D, M): the number of inputs of a filter, and the number of filters in a group.

        Raises:
            ValueError: If `shape` does not match the axes, as in `partition_axes`.

        Examples:
            >>> import hopejax
            >>> hopejax.KernelAxes(groups=2).compute_matrix_shape((3, 3, 8, 16))
            (72, 8)
        """
        _, inputs, filters = self.partition_axes(shape)
        input_size = math.prod(shape[axis] for axis in inputs)
        num_filters = math.prod(shape[axis] for axis in filters)
        return input_size, num_filters // self.groups

    def map_groups(self, function: Callable[[jax.Array], Any], kernel: jax.Array) -> Any:
        """Applies a function to each group of each layer of a kernel.

        Args:
            function: Takes one group (*inputs, M) with its M filters last, and returns a pytree.
            kernel: An array whose axes this `KernelAxes` describes.

        Returns:
            The outputs of `function`, stacked along a new leading axis with one entry for each
            group of each layer.

        Raises:
            ValueError: If the shape of `kernel` does not match the axes, as in `partition_axes`.

        Examples:
            >>> import hopejax
            >>> import jax.numpy as jnp
            >>> axes = hopejax.KernelAxes(stack=0)
            >>> axes.map_groups(hopejax.mutual_coherence, jnp.ones((5, 8, 4))).shape
            (5,)
        """
        stack, inputs, filters = self.partition_axes(kernel.shape)
        input_shape = tuple(kernel.shape[axis] for axis in inputs)
        _, num_filters = self.compute_matrix_shape(kernel.shape)
        group_shape = (*input_shape, num_filters)
        kernel = kernel.transpose(stack + inputs + filters)
        if kernel.size == math.prod(group_shape):
            outputs = function(kernel.reshape(group_shape))
            return jax.tree.map(lambda x: jnp.expand_dims(x, 0), outputs)
        grouped = kernel.reshape(-1, *input_shape, self.groups, num_filters)
        return jax.vmap(function)(jnp.moveaxis(grouped, -2, 1).reshape(-1, *group_shape))

    def split_matrices(self, kernel: jax.Array) -> jax.Array:
        """Reshapes a kernel to a batch of matrices, one for each group of each layer.

        Args:
            kernel: An array whose axes this `KernelAxes` describes.

        Returns:
            An array (K, D, M) of K matrices, each with D inputs and M filters.

        Raises:
            ValueError: If the shape of `kernel` does not match the axes, as in `partition_axes`.

        Examples:
            >>> import hopejax
            >>> import jax.numpy as jnp
            >>> hopejax.KernelAxes(groups=2).split_matrices(jnp.ones((3, 3, 8, 16))).shape
            (2, 72, 8)
        """
        return self.map_groups(lambda group: group.reshape(-1, group.shape[-1]), kernel)

    def merge_matrices(self, matrices: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Assembles a kernel from its groups and layers: the inverse of `split_matrices`.

        Args:
            matrices: An array (K, ..., M), in the order that `map_groups` and `split_matrices` use.
            shape: Shape of the kernel.

        Returns:
            An array of shape `shape`.

        Raises:
            ValueError: If `shape` does not match the axes, as in `partition_axes`.

        Examples:
            >>> import hopejax
            >>> import jax.numpy as jnp
            >>> axes = hopejax.KernelAxes(groups=2)
            >>> axes.merge_matrices(jnp.ones((2, 72, 8)), (3, 3, 8, 16)).shape
            (3, 3, 8, 16)
        """
        stack, inputs, filters = self.partition_axes(shape)
        order = stack + inputs + filters
        grouped = jnp.moveaxis(matrices.reshape(-1, self.groups, *matrices.shape[1:]), 1, -2)
        transposed = grouped.reshape([shape[axis] for axis in order])
        return jnp.moveaxis(transposed, range(len(order)), order)


def _as_tuple(axes: int | tuple[int, ...]) -> tuple[int, ...]:
    return (axes,) if isinstance(axes, int) else axes


# One layout for all kernels, or a dict by regular expression, in which the first match applies.
Axes = KernelAxes | Mapping[str, KernelAxes] | None


class KernelAxesError(ValueError):
    """Raised when a kernel's axes are ambiguous, or are inconsistent with the shape of its bias.

    Attributes:
        problem: The kernel's path and shape, and the reason why the assumed axes may be wrong.
        suggestion: Python expressions for the `KernelAxes` values that may be correct.
    """

    def __init__(self, problem: str, suggestion: str) -> None:
        super().__init__(problem, suggestion)
        self.problem = problem
        self.suggestion = suggestion

    def __str__(self) -> str:
        return f"{self.problem}. Pass axes={self.suggestion}."


_COMMON_AXES = (
    "hopejax.KernelAxes(filters=0) for Equinox's and PyTorch's layout, "
    "KernelAxes(stack=0) for layers stacked by scan or vmap, "
    "KernelAxes(filters=(-2, -1)) for an attention query, key or value, "
    "KernelAxes(filters=(-2, -1), stack=0) for a stack of those, or "
    "KernelAxes() for one kernel with its filters on the last axis"
)


def _find_filter_axis_ambiguity_reason(path: str, leaves: dict[str, Any]) -> str | None:
    """Returns a reason why the filters of the kernel at `path` may not be on its last axis.

    Args:
        path: Path of the kernel.
        leaves: All parameters, by path.

    Returns:
        A clause for an error message, or None if neither the bias shape nor the kernel's name
        indicates another axis.
    """
    shape = leaves[path].shape
    bias_shape = get_bias_shape(path, leaves) or ()
    if bias_shape and math.prod(bias_shape) in set(shape) - {shape[-1]}:
        return f"its layer's bias has shape {bias_shape}"
    bias_confirms_last_axis = bias_shape == shape[-1:] and bias_shape != shape[:1]
    if has_torch_name(path) and not bias_confirms_last_axis:
        return "its name follows the Equinox and PyTorch convention, which puts filters first"
    return None


def find_ambiguity(path: str, leaves: dict[str, Any]) -> str | None:
    """Returns a reason why the default `KernelAxes()` may be wrong for the kernel at `path`.

    Args:
        path: Path of the kernel.
        leaves: All parameters, by path.

    Returns:
        A clause for an error message, or None if no parameter name or shape indicates another
        layout.
    """
    *modules, name = path.split("/")
    shape = leaves[path].shape
    reason = _find_filter_axis_ambiguity_reason(path, leaves)
    if reason:
        return reason
    if len(shape) <= 2:
        return None
    # A projection has no bias, but the model layer of the same HopeConv or HopeDense does.
    in_hope_layer = name == PROJECTION_KERNEL and modules[-1:] == ["projection"]
    bias_keys = [*modules[:-1], "model", "bias"] if in_hope_layer else [*modules, "bias"]
    bias = leaves.get("/".join(bias_keys))
    if (in_hope_layer or name == "kernel") and bias is not None:
        return f"its layer's bias has shape {bias.shape}" if bias.ndim > 1 else None
    if name == PROJECTION_KERNEL and len(shape) != 4:
        return "it may be a stack of projections"
    layer_name = modules[-1] if modules else ""
    has_query = "/".join([*modules[:-1], "query", "kernel"]) in leaves
    if has_query and layer_name in ("query", "key", "value", "out"):
        is_unstacked_output = layer_name == "out" and len(shape) == 3
        return None if is_unstacked_output else "it belongs to an attention layer"
    if any(re.fullmatch(r"(Checkpoint)?(Scan|Vmap)[A-Z]\w*_\d+", module) for module in modules):
        return "it is inside a scan or vmap"
    for scale_path in match_paths("/scale$", leaves):
        block = scale_path.split("/")[:-2]
        scale = leaves[scale_path]
        if modules[: len(block)] == block and scale.ndim == 2 and scale.shape[0] == shape[0]:
            return f"{scale_path} in the same block has the stacked shape {scale.shape}"
    return None


def _get_model_shape(path: str, leaves: dict[str, Any]) -> tuple[int, ...]:
    """Returns the kernel shape of the model layer that follows the projection at `path`, or ()."""
    *modules, name = path.split("/")
    if name != PROJECTION_KERNEL or modules[-1:] != ["projection"]:
        return ()
    return getattr(leaves.get("/".join([*modules[:-1], "model", "kernel"])), "shape", ())


def _get_projection_axes(path: str, leaves: dict[str, Any]) -> KernelAxes | None:
    """Returns the axes of a projection whose name or model layer determines them, or None."""
    stack_ndim = parse_stack_ndim(path)
    if stack_ndim:
        return KernelAxes(stack=_simplify_axes(tuple(range(stack_ndim))))
    # A stack would have the same leading axes in both kernels.
    shape = leaves[path].shape
    pointwise_shape = (1,) * (len(shape) - 2) + shape[-1:]
    if len(shape) > 2 and _get_model_shape(path, leaves)[: len(shape) - 1] == pointwise_shape:
        return KernelAxes()
    return None


def _infer_groups(path: str, leaves: dict[str, Any]) -> int:
    """Returns the groups of the kernel at `path`, which the model layer of a `HopeConv` reveals."""
    shape = leaves[path].shape
    model_shape = _get_model_shape(path, leaves)
    if len(model_shape) != len(shape) or len(shape) < 3 or shape[-1] % model_shape[-2]:
        return 1
    return shape[-1] // model_shape[-2]


def _get_explicit_axes(axes: Axes, paths: list[str]) -> dict[str, KernelAxes]:
    """Returns the user-specified `KernelAxes` for each of the kernel paths `paths`.

    `axes` is one `KernelAxes` for all paths, a dict from regular expressions to `KernelAxes`, or
    None. Paths that it does not cover are omitted.
    """
    if axes is None:
        return {}
    for kernel_axes in as_pattern_dict(axes).values():
        if not isinstance(kernel_axes, KernelAxes):
            raise TypeError(
                f"axes must be a hopejax.KernelAxes or a dict of them, got {kernel_axes!r}."
            )
    return resolve_patterns(axes, paths, "axes")


def _simplify_axes(axes: tuple[int, ...]) -> int | tuple[int, ...]:
    return axes[0] if len(axes) == 1 else axes


def _list_candidate_axes(path: str, leaves: dict[str, Any]) -> list[KernelAxes]:
    """Lists the layouts of the kernel at `path` that are consistent with its bias shape.

    `leaves` maps paths to parameters. The list is empty if the bias shape cannot be inferred.
    """
    bias_shape = infer_bias_shape(path, leaves) or ()
    return [
        KernelAxes(_simplify_axes(filters), _simplify_axes(stack))
        for stack, filters in find_layouts(path, leaves[path].shape, bias_shape)
    ]


def _format_axes(axes: KernelAxes) -> str:
    arguments = [
        f"{field.name}={getattr(axes, field.name)}"
        for field in dataclasses.fields(axes)
        if getattr(axes, field.name) != field.default
    ]
    return f"hopejax.KernelAxes({', '.join(arguments)})"


def _resolve_axes(
    path: str, leaves: dict[str, Any], explicit_axes: KernelAxes | None, infer: bool
) -> KernelAxes:
    """Returns the validated axes of the kernel at `path`.

    Args:
        path: Path of the kernel.
        leaves: All parameters, by path.
        explicit_axes: The axes that the user specified, or None for the default.
        infer: Whether to infer the axes from the bias shape if `explicit_axes` is None.

    Raises:
        ValueError: If the axes do not match the kernel's shape.
        KernelAxesError: If they are ambiguous, or contradict the kernel's bias.
    """
    shape = leaves[path].shape
    explicit_axes = explicit_axes or _get_projection_axes(path, leaves)
    axes = explicit_axes or KernelAxes()
    try:
        _, inputs, _ = axes.partition_axes(shape)
    except ValueError as error:
        raise ValueError(f"Invalid selected parameter {path}: {error}") from None
    candidates = _list_candidate_axes(path, leaves)
    bias_shape = infer_bias_shape(path, leaves) or ()
    filter_count = math.prod(size for axis, size in enumerate(shape) if axis not in inputs)
    contradicts_bias = bool(candidates) and filter_count != math.prod(bias_shape)
    if infer and not explicit_axes and candidates:
        if not contradicts_bias:
            return axes
        if len(candidates) == 1:
            return candidates[0]
    reason = None if explicit_axes else find_ambiguity(path, leaves)
    if not reason and contradicts_bias:
        reason = (
            f"{_format_axes(axes)} implies {filter_count} filters in total, but its layer has "
            f"{math.prod(bias_shape)} outputs (bias shape {bias_shape})"
        )
    if reason:
        suggestions = [dataclasses.replace(layout, groups=axes.groups) for layout in candidates]
        suggestion = " or ".join(map(_format_axes, suggestions)) or _COMMON_AXES
        raise KernelAxesError(f"{path} has shape {shape} and {reason}", suggestion)
    return axes


def _validate_kernel_sharding(path: str, kernel: Any, axes: KernelAxes) -> None:
    """Raises ValueError if `kernel` is sharded inside `shard_map` and `axes.stack` is empty.

    The error message identifies the kernel by `path`.
    """
    # A shard of a stack may consist of complete layers, which are independent.
    if not isinstance(kernel, jax.core.Tracer) or axes.stack != ():
        return
    mesh_axes = sorted(jax.typeof(kernel).manual_axis_type.varying)
    if mesh_axes:
        raise ValueError(
            f"{path} varies over the mesh axes {mesh_axes} inside shard_map, so only one shard of "
            "it is visible. Call the optimizer outside shard_map. If each device holds complete "
            "layers, keep their axis and pass axes=hopejax.KernelAxes(stack=0)."
        )


def select_kernels(
    params: Any, mask: Mask, axes: Axes, *, infer: bool = False
) -> dict[str, tuple[jax.Array, KernelAxes]]:
    """Returns each kernel that `mask` selects, by path, with its validated axes.

    Args:
        params: A tree of parameters.
        mask: A regular expression for parameter paths, a tree of booleans, or a function that
            returns such a tree. None selects the parameters named `projection_kernel`.
        axes: A `KernelAxes`, a dict from regular expressions to them, or None for the default.
        infer: Whether to infer the axes of a kernel that `axes` does not cover from its bias shape.

    Raises:
        TypeError: If `axes` has the wrong type.
        ValueError: If `mask` or `axes` does not match `params`.
    """
    leaves = flatten_with_paths(params)
    paths = select_paths(params, mask)
    explicit_axes = _get_explicit_axes(axes, paths)
    kernels = {}
    for path in paths:
        kernel_axes = _resolve_axes(path, leaves, explicit_axes.get(path), infer)
        if path not in explicit_axes:
            kernel_axes = dataclasses.replace(kernel_axes, groups=_infer_groups(path, leaves))
        _validate_kernel_sharding(path, leaves[path], kernel_axes)
        kernels[path] = (leaves[path], kernel_axes)
    return kernels

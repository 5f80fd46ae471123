"""Paths of the leaves of a parameter tree, and masks that select among them."""

import functools
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import EllipsisType
from typing import Any

import jax
import numpy as np
from flax.core.meta import AxisMetadata

PROJECTION_KERNEL = "projection_kernel"

# A tree of booleans. An `nnx.State` is a Mapping, and a module with boolean leaves is callable.
type MaskTree = bool | np.bool_ | Mapping[Any, Any] | Sequence[Any]
# A regular expression, a tree of booleans, a function that returns one, an NNX filter, or None for
# the default.
type Mask = str | re.Pattern[str] | MaskTree | Callable[..., Any] | EllipsisType | None

# The selections that an NNX filter has made among Variables, by the paths of all Variables.
type _Selections = dict[tuple[str, ...], set[tuple[str, ...]]]
# `nnx.Optimizer` passes Variables to a transformation's `init`, but plain arrays to its `update`,
# where a filter cannot test types or tags. The transformation cannot hold the selections, because
# `optax.inject_hyperparams` recreates it for each update. So this maps a filter's id to a reference
# to the filter and to its selections, until the filter is garbage collected.
_variable_selections: dict[int, tuple[Any, _Selections]] = {}


def is_projection(path: str) -> bool:
    """Returns whether the last component of the parameter `path` is "projection_kernel"."""
    return path.rpartition("/")[2] == PROJECTION_KERNEL


def get_nnx_type(name: str) -> Any:
    """Returns the NNX class `name` for `isinstance`, or () if NNX has not been imported."""
    # Importing NNX is slow, and no instance exists unless the caller has imported it.
    return getattr(sys.modules.get("flax.nnx"), name, ())


def _is_metadata_box(node: Any) -> bool:
    """Returns whether `node` is a Linen `AxisMetadata` wrapper or an NNX `Variable`."""
    return isinstance(node, (AxisMetadata, get_nnx_type("Variable")))


def unbox(tree: Any) -> Any:
    """Replaces each NNX `Variable` and Linen `AxisMetadata` wrapper in `tree` by its array."""

    def get_value(node: Any) -> Any:
        return next(iter(jax.tree.leaves(node)), None)

    return jax.tree.map(get_value, tree, is_leaf=_is_metadata_box)


def _format_path(keys: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def flatten_with_paths(tree: Any) -> dict[str, Any]:
    """Flattens `tree` to a dict of its leaves, keyed by paths such as "Conv_0/kernel".

    Flax's metadata wrappers, such as `nn.Partitioned` and `nnx.Param`, are removed.
    """
    return {_format_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(unbox(tree))}


def map_with_paths(function: Callable[[str, Any], Any], tree: Any) -> Any:
    """Replaces each leaf of `tree` by `function(path, leaf)`, where `path` is like "Conv_0/bias".

    Flax's metadata wrappers, such as `nn.Partitioned` and `nnx.Param`, are preserved.
    """

    def map_node(keys: jax.tree_util.KeyPath, node: Any) -> Any:
        return jax.tree.map(lambda leaf: function(_format_path(keys), leaf), node)

    return jax.tree.map_with_path(map_node, tree, is_leaf=_is_metadata_box)


def match_paths(
    pattern: str | re.Pattern[str], paths: Iterable[str], argument_name: str = "pattern"
) -> list[str]:
    """Returns the `paths` in which the regular expression `pattern` is found.

    Raises:
        ValueError: If `pattern` is invalid. The message refers to it as `argument_name`.
    """
    try:
        return list(filter(re.compile(pattern).search, paths))
    except re.error as error:
        raise ValueError(
            f"{argument_name} must be a valid regular expression, got {pattern!r}: {error}."
        ) from None


def as_pattern_dict(setting: Any) -> Mapping[str, Any]:
    """Converts `setting` to a mapping from regular expressions for parameter paths to values.

    A mapping is returned unchanged. Any other value gets the key "", which matches every path.
    """
    return setting if isinstance(setting, Mapping) else {"": setting}


def resolve_patterns(setting: Any, paths: list[str], argument_name: str) -> dict[str, Any]:
    """Maps each of `paths` to the value of the first regular expression that matches it.

    Args:
        setting: A mapping from regular expressions to values, or one value for all paths.
        paths: Parameter paths. Those that match no regular expression are omitted from the result.
        argument_name: Name of `setting` in error messages.

    Raises:
        ValueError: If a regular expression is invalid or matches no path.
    """
    values: dict[str, Any] = {}
    for pattern, value in as_pattern_dict(setting).items():
        matched_paths = match_paths(pattern, paths, f"{argument_name} key")
        if not matched_paths:
            raise ValueError(
                f"{argument_name} key {pattern!r} must match at least one kernel path, but matches "
                f"none of the selected kernels: {', '.join(paths)}."
            )
        for path in matched_paths:
            values.setdefault(path, value)
    return values


def _get_mask_value(mask_leaves: dict[str, Any], path: str) -> bool:
    """Returns the boolean in `mask_leaves` for the parameter `path`, or for its nearest ancestor.

    Raises:
        ValueError: If `mask_leaves` has no entry for `path` or any of its ancestors.
    """
    prefix = path
    while prefix not in mask_leaves:
        if not prefix:
            raise ValueError(
                f"mask must cover every parameter, but has no entry for {path}. Its entries are: "
                f"{', '.join(mask_leaves)}."
            )
        prefix = prefix.rpartition("/")[0]
    return bool(mask_leaves[prefix])


def is_nnx_filter(mask: Any) -> bool:
    """Returns whether `mask` is an NNX filter, as opposed to a pattern, tree or function.

    A filter is a Variable type, a predicate `(path, variable)` such as `nnx.PathContains`, `...`,
    or a list or tuple that contains one of them.
    """
    if isinstance(mask, list | tuple):
        return any(map(is_nnx_filter, mask))
    if isinstance(mask, type):
        return issubclass(mask, get_nnx_type("Variable"))
    if not _is_mask_function(mask):
        return mask is ...
    return _accepts_arguments(mask, 2) and not _accepts_arguments(mask, 1)


def _is_mask_function(mask: Any) -> bool:
    # A module whose leaves are booleans is callable, but it is a mask tree.
    return callable(mask) and all(map(callable, jax.tree.leaves(mask)))


def _accepts_arguments(function: Callable[..., Any], argument_count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * argument_count)
    except (TypeError, ValueError):
        return False
    return True


def _get_path_parts(keys: jax.tree_util.KeyPath) -> tuple[Any, ...]:
    """Converts the JAX key path `keys` to an NNX path: a tuple of names and integer indices."""
    names = [_format_path((key,)) for key in keys]
    return tuple(int(name) if name.isdecimal() else name for name in names)


def _has_variables(params: Any) -> bool:
    nodes = jax.tree.leaves(params, is_leaf=_is_metadata_box)
    return any(isinstance(node, get_nnx_type("Variable")) for node in nodes)


def record_filter_selection(params: Any, mask: Mask) -> None:
    """Records what `mask` selects, if it is an NNX filter and `params` has Variables.

    `select_paths` then returns the same selection for plain arrays with the paths of `params`.
    """
    if not (is_nnx_filter(mask) and _has_variables(params)):
        return
    selected = tuple(select_paths(params, mask))
    if id(mask) not in _variable_selections:
        try:
            reference: Any = weakref.ref(
                mask, functools.partial(_variable_selections.pop, id(mask))
            )
        except TypeError:  # A list, a tuple or `...`. A strong reference keeps its id unique.
            reference = mask
        _variable_selections[id(mask)] = (reference, {})
    _, selections = _variable_selections[id(mask)]
    selections.setdefault(tuple(flatten_with_paths(params)), set()).add(selected)


def _apply_nnx_filter(params: Any, nnx_filter: Any) -> list[str]:
    """Returns the paths that `nnx_filter` selects in `params`, or its recorded selection."""
    from flax.nnx import Variable, filterlib

    paths = tuple(flatten_with_paths(params))
    _, selections = _variable_selections.get(id(nnx_filter), (None, {}))
    if paths in selections and not _has_variables(params):
        selected, *other_selections = selections[paths]
        if other_selections:
            raise ValueError(
                f"mask {nnx_filter!r} must select the same Variables in all models with the same "
                f"paths, got the selections {sorted(selections[paths])}. Pass a separate filter "
                "object for each model, such as nnx.All(mask)."
            )
        return list(selected)
    predicate = filterlib.to_predicate(nnx_filter)
    matched_paths = {
        _format_path(keys)
        for keys, node in jax.tree.leaves_with_path(params, is_leaf=_is_metadata_box)
        if predicate(_get_path_parts(keys), node if isinstance(node, Variable) else unbox(node))
    }
    return [path for path in paths if path in matched_paths]


def select_paths(params: Any, mask: Mask) -> list[str]:
    """Returns the paths that `mask` selects in `params`, or raises ValueError if there are none."""
    paths = list(flatten_with_paths(params))
    if mask is None:
        selected = [path for path in paths if is_projection(path)]
        description = f"The default mask (parameters named {PROJECTION_KERNEL})"
    elif isinstance(mask, str | re.Pattern):
        selected = match_paths(mask, paths, "mask")
        description = f"mask {mask!r}"
    elif is_nnx_filter(mask):
        selected = _apply_nnx_filter(params, mask)
        description = f"mask {mask!r}"
    else:
        if callable(mask) and _is_mask_function(mask):
            mask = mask(unbox(params))
        mask_leaves = flatten_with_paths(mask)
        for leaf in mask_leaves.values():
            if isinstance(leaf, str):
                raise ValueError(
                    f"The leaves of mask must be booleans, got the string {leaf!r}. Join several "
                    "patterns with '|'."
                )
        selected = [path for path in paths if _get_mask_value(mask_leaves, path)]
        description = "mask (False for every leaf)"
    if not selected:
        path_list = "".join(f"\n  {path}" for path in paths)
        raise ValueError(
            f"{description} selects no parameter. Set mask to a regular expression that matches at "
            f"least one of these paths:{path_list}"
        )
    return selected

"""Finds and replaces the layers of an NNX model."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx


def validate_model(model: Any) -> None:
    """Raises TypeError if the argument `model` is not an NNX module."""
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"model must be an nnx.Module instance, got {type(model).__name__}. The functions for "
            "Linen modules are in hopejax instead of hopejax.nnx."
        )


def list_modules(model: nnx.Module) -> dict[str, Any]:
    """Returns the modules in `model` by path, such as "blocks/0/conv".

    A module that several attributes share appears only once.
    """
    return {"/".join(map(str, keys)): node for keys, node in nnx.iter_modules(model, graph=True)}


def _is_graph_node(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _list_containers(model: nnx.Module) -> list[nnx.Pytree]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Pytree)]


def find_shared_variables(model: nnx.Module) -> set[int]:
    """Returns the `id` of each Variable to which several attributes in `model` refer."""
    counts = collections.Counter(
        id(leaf)
        for node in _list_containers(model)
        for leaf in jax.tree.leaves(list(vars(node).values()), is_leaf=_is_graph_node)
        if isinstance(leaf, nnx.Variable)
    )
    return {variable_id for variable_id, count in counts.items() if count > 1}


def replace_modules(model: nnx.Module, replacements: Mapping[str, nnx.Module]) -> Any:
    """Replaces modules of `model` in place by `replacements`, which maps paths to modules.

    All references to a shared module are replaced. Returns `model`, or the replacement for the root
    path, which is the empty string.
    """
    modules = list_modules(model)
    replacements_by_id = {id(modules[path]): module for path, module in replacements.items()}
    for node in _list_containers(model):
        attributes = vars(node)
        for name, value in list(attributes.items()):
            leaves, treedef = jax.tree.flatten(value, is_leaf=_is_graph_node)
            if any(id(leaf) in replacements_by_id for leaf in leaves):
                leaves = [replacements_by_id.get(id(leaf), leaf) for leaf in leaves]
                attributes[name] = jax.tree.unflatten(treedef, leaves)
    return replacements.get("", model)

"""Converts between an NNX module and the variable collections that the trainer stores."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.traverse_util import unflatten_dict

from hopejax.core.masks import flatten_with_paths
from hopejax.models.adapter import Variables
from hopejax.models.programs import is_prng_key

# The first type that matches gives a Variable's collection. Runs store the collections' names.
_COLLECTIONS = (
    (nnx.Param, "params"),
    (nnx.BatchStat, "batch_stats"),
    (nnx.Intermediate, "intermediates"),
    (nnx.RngState, "rngs"),
    (object, "state"),  # Other Variables, and attributes that are plain arrays.
)


class ModuleTemplate:
    """Stores the graph and the array shapes of an NNX module, and creates copies of it.

    Args:
        module: The module to copy. Its arrays may be tracers.
    """

    def __init__(self, module: nnx.Module) -> None:
        self._graphdef, state = nnx.split(module, graph=True)
        self._treedef = jax.tree.structure(state)
        self._specs = {
            path: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
            for path, leaf in _iterate_leaves(state)
        }

    def create_abstract_module(self) -> Any:
        """Creates a module whose arrays are `jax.ShapeDtypeStruct`."""
        return self._merge_leaves(list(self._specs.values()))

    def create_module(self, variables: Variables, key: jax.Array) -> Any:
        """Creates a module with the arrays in `variables`, whose RNG streams derive from `key`."""
        arrays = flatten_with_paths(variables)
        leaves = []
        for index, (path, spec) in enumerate(self._specs.items()):
            if path.startswith("rngs/") and is_prng_key(spec):
                leaves.append(jax.random.split(jax.random.fold_in(key, index), spec.shape))
            elif path.startswith("rngs/"):
                leaves.append(jnp.zeros(spec.shape, spec.dtype))
            elif is_prng_key(spec):
                leaves.append(jax.random.wrap_key_data(arrays[path], dtype=spec.dtype))
            else:
                leaves.append(jnp.asarray(arrays[path], spec.dtype))
        return self._merge_leaves(leaves)

    def extract_updates(self, module: nnx.Module, variables: Variables) -> Variables:
        """Extracts the collections other than "params" from `module`, after it has been called.

        `variables` holds the collections from before the call. Intermediates keep those values,
        and Variables that the call added are dropped.

        Raises:
            ValueError: If the call added a parameter, or changed the shape of a Variable.
        """
        previous_arrays = flatten_with_paths(variables)
        arrays = _extract_arrays(module)
        for path in arrays:
            if path.startswith("params/") and path not in previous_arrays:
                raise ValueError(f"{path} must be created in __init__, but __call__ created it.")
        updates = {}
        for path, previous in previous_arrays.items():
            if path.startswith("params/"):
                continue
            array = previous if path.startswith("intermediates/") else arrays[path]
            if array.shape != previous.shape:
                raise ValueError(
                    f"{path} must keep the shape {previous.shape} in __call__, got {array.shape}. "
                    "Use nnx.Intermediate for a value that is not state."
                )
            updates[path] = array.astype(previous.dtype)
        return unflatten_dict(updates, sep="/")

    def _merge_leaves(self, leaves: list[Any]) -> Any:
        return nnx.merge(self._graphdef, jax.tree.unflatten(self._treedef, leaves))


def extract_variables(module: nnx.Module) -> Variables:
    """Returns the arrays of `module` as nested dicts by collection, without its RNG streams."""
    return {"params": {}} | unflatten_dict(_extract_arrays(module), sep="/")


def _extract_arrays(module: nnx.Module) -> dict[str, jax.Array]:
    return {
        path: jax.random.key_data(leaf) if is_prng_key(leaf) else leaf
        for path, leaf in _iterate_leaves(nnx.state(module, graph=True))
        if not path.startswith("rngs/")
    }


def _iterate_leaves(state: Any) -> Iterator[tuple[str, jax.Array]]:
    """Yields ("collection/path", array) for each leaf of the NNX `state`, in pytree order."""
    nodes = jax.tree.leaves_with_path(state, is_leaf=lambda node: isinstance(node, nnx.Variable))
    for keys, node in nodes:
        collection = next(name for node_type, name in _COLLECTIONS if isinstance(node, node_type))
        path = f"{collection}/{jax.tree_util.keystr(keys, simple=True, separator='/')}"
        leaves = jax.tree.leaves(node)  # A Variable's value may be a pytree.
        for index, leaf in enumerate(leaves):
            array = jnp.asarray(leaf)
            # A Python scalar has a weak dtype, which a checkpoint would not preserve.
            if jax.typeof(array).weak_type:
                array = array.astype(array.dtype)
            yield path if len(leaves) == 1 else f"{path}/{index}", array

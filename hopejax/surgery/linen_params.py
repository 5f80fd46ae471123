"""Finds and replaces the layers in a Linen parameter tree."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import flax.core
import flax.linen as nn

from hopejax.core.axes import find_ambiguity
from hopejax.core.biases import find_layouts, infer_bias_shape
from hopejax.core.masks import PROJECTION_KERNEL, unbox
from hopejax.surgery.arrays import merge_factors
from hopejax.surgery.decomposition import Factors
from hopejax.surgery.factorization import join_path
from hopejax.surgery.layouts import Factorization, KernelLayout, UnsupportedLayerError

# The parameters of one module, by name.
type Node = Mapping[str, Any]


def validate_model(module: Any, variables: Any, name: str = "") -> None:
    """Raises TypeError unless `module` is a Linen module and `variables` has a 'params' key.

    A non-empty `name` makes the message refer to them as `name` and `{name}_variables`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"{name or 'module'} must be a flax.linen.Module instance, got "
            f"{type(module).__name__}. The functions for NNX models are in hopejax.nnx."
        )
    if not isinstance(variables, Mapping) or "params" not in variables:
        variables_name = f"{name}_variables" if name else "variables"
        received = list(variables) if isinstance(variables, Mapping) else type(variables).__name__
        raise TypeError(
            f"{variables_name} must be a mapping with the key 'params', got {received}."
        )


def get_applied_method(module: nn.Module, kwargs: Mapping[str, Any]) -> Callable[..., Any]:
    """Returns the method that `module.apply` calls if it receives the arguments `kwargs`."""
    method = kwargs.get("method") or "__call__"
    return getattr(module, method) if isinstance(method, str) else method


def replace_params(variables: Node, params: Any) -> Any:
    """Returns `variables` with the collection "params" replaced, frozen if `variables` is."""
    replaced = {**variables, "params": params}
    return flax.core.freeze(replaced) if isinstance(variables, flax.core.FrozenDict) else replaced


def list_nodes(node: Node, path: str = "") -> dict[str, Node]:
    """Returns the parameters of each module in the tree `node` by path, prefixed with `path`."""
    nodes = {path: node}
    for name, child in node.items():
        if isinstance(child, Mapping):
            nodes |= list_nodes(child, join_path(path, name))
    return nodes


def map_nodes(function: Callable[[str, Node], Node], node: Node, path: str = "") -> Node:
    """Replaces each mapping in the tree `node` by `function(path, mapping)`, children first.

    `path` is the path of `node` itself.
    """
    children = {
        name: map_nodes(function, child, join_path(path, name))
        if isinstance(child, Mapping)
        else child
        for name, child in node.items()
    }
    return function(path, children)


def map_variables(function: Callable[[str, Node], Node], variables: Node) -> Any:
    """Returns `variables` with each module's "params" replaced by `function(path, params)`."""
    return replace_params(variables, map_nodes(function, variables["params"]))


def replace_value(box: Any, value: Any, names: tuple[Any, ...] | None = None) -> Any:
    """Returns `value` with the `AxisMetadata` of `box`, or unboxed if `box` is a plain array.

    `names`, unless None, replaces the partition axis names of `box`.
    """
    box = nn.meta.replace_boxed(box, value)
    return box if names is None else box.replace(names=names)


def insert_factors(node: Node, factors: Factors) -> Node:
    """Returns the layer parameters `node` with the kernel and the bias replaced by `factors`."""
    factorization = factors.factorization
    kernel = node["kernel"]
    projection_names, model_names = None, None
    if isinstance(kernel, nn.Partitioned):
        projection_names, model_names = factorization.split_axis_names(kernel.names)
    projection = {PROJECTION_KERNEL: replace_value(kernel, factors.projection, projection_names)}
    model = {"kernel": replace_value(kernel, factors.model, model_names)}
    if factors.bias is not None:
        model["bias"] = replace_value(node["bias"], factors.bias)
    return {**omit_keys(node, *model), factorization.projection_name: projection, "model": model}


def get_factor_boxes(node: Node, projection_name: str = "projection") -> tuple[Any, Any]:
    """Returns the kernels of the submodules `projection_name` and "model" in `node`.

    Kernels that are wrapped in `nn.Partitioned` stay wrapped.
    """
    return node[projection_name][PROJECTION_KERNEL], node["model"]["kernel"]


def remove_factors(node: Node, factorization: Factorization) -> Node:
    """Returns the layer parameters `node` with the two factor kernels replaced by their product.

    `factorization` describes the layout of the factors. This is the inverse of `insert_factors`.
    """
    projection, model = get_factor_boxes(node, factorization.projection_name)
    names = None
    if isinstance(model, nn.Partitioned):
        names = factorization.merge_axis_names(projection.names, model.names)
    kernel = merge_factors(factorization, unbox(projection), unbox(model))
    others = omit_keys(node, factorization.projection_name, "model")
    return {**others, **node["model"], "kernel": replace_value(model, kernel, names)}


def omit_keys(node: Node, *names: str) -> dict[str, Any]:
    """Returns a copy of `node` without the entries `names`."""
    return {name: value for name, value in node.items() if name not in names}


def infer_layout(path: str, leaves: dict[str, Any]) -> KernelLayout:
    """Infers the kernel layout of the layer at `path` from the shapes of the parameters.

    `leaves` maps the path of each parameter of the model to its array.

    Raises:
        UnsupportedLayerError: If the shapes are ambiguous.
    """
    kernel_path = join_path(path, "kernel")
    shape = leaves[kernel_path].shape
    bias_shape = infer_bias_shape(kernel_path, leaves)
    layer_name = path.rpartition("/")[2]
    if bias_shape is None:
        is_convolution = len(shape) == 4 or re.search("(?i)conv", layer_name)
        is_clear = len(shape) == 2 or (is_convolution and not find_ambiguity(kernel_path, leaves))
        candidates = [(0, 1)] if is_clear else []
    else:
        candidates = [
            (len(stack), len(filters))
            for stack, filters in find_layouts(kernel_path, shape, bias_shape)
            if stack == tuple(range(len(stack))) and filters[-1] == -1
        ]
        if len(candidates) > 1 and layer_name in ("query", "key", "value", "out"):
            # Equal sizes fit several layouts, but Flax's attention has three axes after a stack.
            candidates = [
                (stack, filters) for stack, filters in candidates if stack == len(shape) - 3
            ]
    if len(candidates) != 1:
        raise UnsupportedLayerError(
            f"the input and output axes of its kernel of shape {shape} are ambiguous without "
            "sample inputs; pass inputs"
        )
    stack_ndim, output_ndim = candidates[0]
    input_shape = shape[stack_ndim:-output_ndim]
    # If such a kernel is not a 2-D convolution's after all, its layer runs on the factors' product.
    is_separable = len(input_shape) == 3 and output_ndim == 1
    return KernelLayout(shape[:stack_ndim], input_shape, shape[-output_ndim:], 1, is_separable)

"""Factorizes the layers of a Linen model into HOPE layers, and collapses them again."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax

from hopejax.core.masks import PROJECTION_KERNEL, Mask, flatten_with_paths, unbox
from hopejax.surgery.arrays import is_abstract
from hopejax.surgery.evaluation_mode import add_evaluation_kwargs
from hopejax.surgery.factorization import (
    ALREADY_FACTORIZED,
    Target,
    create_sample_inputs,
    factorize_layers,
    join_path,
    select_layers,
    select_pairs,
)
from hopejax.surgery.layouts import KernelLayout, Rank, UnsupportedLayerError
from hopejax.surgery.linen_params import (
    Node,
    get_applied_method,
    get_factor_boxes,
    infer_layout,
    insert_factors,
    list_nodes,
    map_variables,
    omit_keys,
    remove_factors,
    replace_value,
    validate_model,
)
from hopejax.surgery.linen_wrappers import (
    CollapsedModule,
    FactorizedModule,
    Replacements,
    create_flax_layer,
    create_wrapper,
    get_layer_layout,
    get_pair,
    intercept_calls,
    is_hope_layer,
)
from hopejax.surgery.pairs import Convolution, merge_convolutions, merge_kernels
from hopejax.surgery.recording import SampleInputs

logger = logging.getLogger("hopejax")

type Pair = tuple[Convolution, Convolution]


def factorize_model(
    module: nn.Module,
    variables: Mapping[str, Any],
    *,
    mask: Mask = None,
    rank: Rank | Mapping[str, Rank] | None = None,
    variance: float | None = None,
    compute: float | None = None,
    inputs: Any = None,
    call_kwargs: Mapping[str, Any] | None = None,
) -> tuple[nn.Module, Any]:
    """Replaces convolutions and dense layers by an orthonormal projection and a model layer.

    It supports `nn.Conv`, `nn.Dense` and `nn.DenseGeneral`, also inside attention and stacked along
    leading axes by `scan` or `vmap`. With none of `rank`, `variance` and `compute`, the rank is
    full and the function is preserved. The "hopejax" logger reports each rank at level INFO, and
    each unsupported layer as a warning.

    Without `inputs`, only the parameters' shapes are known. A kernel whose axes are ambiguous is
    then skipped, and a grouped or custom layer runs on its factors' product, which saves no time.

    Args:
        module: The model.
        variables: Its variables, which are not modified.
        mask: Selects the layers: a regular expression for paths such as "Block_0/Conv_1", or any
            mask of `hope`. By default, all layers.
        rank: Number of filters of each projection, in each group and each layer of a stack, up to
            the layer's full rank. `(rank, "separable")` splits an S x T convolution into S x 1 and
            1 x T. A mapping by path, such as the result's `ranks`, selects exactly those layers.
            With the same shapes of `inputs`, it rebuilds the structure for a checkpoint.
        variance: Fraction of each layer's output variance to retain, in (0, 1].
        compute: Fraction of the selected layers' multiply-adds to retain, in (0, 1]. It requires
            `inputs`, and leaves a layer unchanged if others save more for the same error.
        inputs: A sample argument of the model, or a tuple of positional arguments. The factors then
            minimize the error on the layers' inputs, and the result is verified on them.
        call_kwargs: Keyword arguments of `module.apply`, such as `method`. A mode argument such as
            `train` defaults to its value for evaluation.

    Returns:
        A module with the methods and attributes of `module`, and its variables. If `variables` are
        tracers or shapes, as from `jax.eval_shape`, the factors are their truncated SVD.

    Raises:
        TypeError: If `module` is not a Linen module, or `variables` has no "params".
        ValueError: If an argument is invalid, no selected layer is supported, `compute` is
            unreachable, or the verification fails.

    Examples:
        >>> import flax.linen as nn
        >>> import hopejax
        >>> import numpy as np
        >>> variables = {"params": {"kernel": np.eye(8, 6), "bias": np.zeros(6)}}
        >>> module, variables = hopejax.factorize_model(nn.Dense(6), variables, rank=2)
        >>> variables["params"]["projection"]["projection_kernel"].shape
        (8, 2)
    """
    _validate_native_model(module, variables)
    target = Target(rank, variance, compute)
    samples = create_sample_inputs(inputs, call_kwargs, compute)
    nodes = list_nodes(variables["params"])
    layer_paths = [path for path, node in nodes.items() if _has_kernel(node)]
    paths = select_layers(variables["params"], layer_paths, mask, target)
    leaves = flatten_with_paths(variables["params"])
    normalized_layers = _find_normalized_layers(variables)
    layouts = {} if samples is None else _record_calls(module, variables, paths, samples)

    def describe_layer(path: str) -> tuple[KernelLayout, Any, Any]:
        parent_path, _, name = path.rpartition("/")
        if name == "model" and _is_pair(nodes[parent_path]):
            raise UnsupportedLayerError(ALREADY_FACTORIZED)
        if path in normalized_layers:
            raise UnsupportedLayerError(
                "its kernel must be used unmodified, but a WeightNorm or SpectralNorm normalizes it"
            )
        if any(re.fullmatch(r"model|projection(_stack\d+)?", name) for name in nodes[path]):
            raise UnsupportedLayerError(
                "its parameters must not use the reserved names 'projection', 'projection_stackN' "
                f"and 'model', got {list(nodes[path])}"
            )
        box = nodes[path]["kernel"]
        if isinstance(box, nn.meta.AxisMetadata) and not isinstance(box, nn.Partitioned):
            raise UnsupportedLayerError(
                f"its kernel must be an array or nn.Partitioned, got {type(box).__name__}"
            )
        kernel = leaves[join_path(path, "kernel")]
        layout = layouts.get(path) or infer_layout(path, leaves)
        if isinstance(layout, UnsupportedLayerError):
            raise layout
        return layout.add_stack_axes(kernel.shape), kernel, leaves.get(join_path(path, "bias"))

    factors = factorize_layers(paths, describe_layer, target, samples)

    def replace_layer(path: str, node: Node) -> Node:
        return insert_factors(node, factors[path]) if path in factors else node

    variables = map_variables(replace_layer, variables)
    original, layers = _unwrap_module(module)
    layers |= {path: layer_factors.factorization for path, layer_factors in factors.items()}
    module = create_wrapper(FactorizedModule, Replacements(original, tuple(layers.items())))
    if samples is not None and factors and not is_abstract(variables):
        reference = _restore_layers(module, variables, list(factors))
        samples.verify_outputs(
            _run_model(module, variables, samples), _run_model(*reference, samples)
        )
    return module, variables


def collapse_model(
    module: nn.Module,
    variables: Mapping[str, Any],
    *,
    mask: Mask = None,
    inputs: Any = None,
    call_kwargs: Mapping[str, Any] | None = None,
) -> tuple[nn.Module, Any]:
    """Replaces each projection and its model layer by one Flax layer with the same function.

    For a result of `factorize_model`, it returns the original module. A module that creates
    `HopeConv` or `HopeDense` layers is wrapped, so that it calls `nn.Conv` or `nn.Dense` instead.

    Args:
        module: The model.
        variables: Its variables, which are not modified.
        mask: Selects the projection/model layer pairs, as in `factorize_model`. By default, all.
        inputs: Sample arguments as in `factorize_model`, of which only the shapes are used. They
            are traced to read the strides and padding of each `HopeConv`, which are needed if both
            its windows are larger than 1 along an axis.
        call_kwargs: Keyword arguments of `module.apply` for `inputs`.

    Returns:
        The module and its variables, with the pairs collapsed.

    Raises:
        TypeError: If `module` is not a Linen module, or `variables` has no "params".
        ValueError: If an argument is invalid, or no single layer equals a selected pair, as for two
            3 x 3 layers with "SAME" padding. The message names the pair.

    Examples:
        >>> import hopejax
        >>> import numpy as np
        >>> params = hopejax.split_kernel(np.eye(8, 6), rank=2).params
        >>> module, variables = hopejax.collapse_model(hopejax.HopeDense(6, 2), {"params": params})
        >>> type(module).__name__, variables["params"]["kernel"].shape
        ('Dense', (8, 6))
    """
    _validate_native_model(module, variables)
    samples = create_sample_inputs(inputs, call_kwargs)
    nodes = list_nodes(variables["params"])
    paths = [path for path, node in nodes.items() if _is_pair(node)]
    paths = select_pairs(variables["params"], paths, mask)
    _, factorizations = _unwrap_module(module)
    module, variables = _restore_layers(module, variables, paths)
    paths = [path for path in paths if path not in factorizations]
    if not paths:
        return module, variables
    pairs = _find_pairs(module, variables, paths, samples)

    def replace_pair(path: str, node: Node) -> Node:
        return _collapse_node(path, node, pairs[path]) if path in pairs else node

    variables = map_variables(replace_pair, variables)
    if is_hope_layer(module):
        return create_flax_layer("", module, parent=None), variables
    original, factorizations = _unwrap_module(module)
    module = create_wrapper(
        CollapsedModule, Replacements(original, tuple(dict.fromkeys(pairs).items()))
    )
    return _wrap_module(module, factorizations), variables


def _validate_native_model(module: nn.Module, variables: Node) -> None:
    """Raises TypeError if `validate_model` does, or if `module` is from `nnx.bridge.to_linen`."""
    validate_model(module, variables)
    if hasattr(module, "nnx_class"):
        raise TypeError(
            f"module must be a native Linen module, got {type(module).__name__}, which wraps an "
            "NNX model. Pass the NNX model to the function of the same name in hopejax.nnx."
        )


def _has_kernel(node: Node) -> bool:
    return getattr(unbox(node["kernel"]), "ndim", 0) > 1 if "kernel" in node else False


def _is_pair(node: Node) -> bool:
    """Returns whether `node` has a projection submodule and a "model" submodule with kernels."""
    children = {name: child for name, child in node.items() if isinstance(child, Mapping)}
    has_projection = any(
        name.startswith("projection") and PROJECTION_KERNEL in child
        for name, child in children.items()
    )
    return has_projection and "kernel" in children.get("model", ())


def _find_normalized_layers(variables: Node) -> set[str]:
    """Returns the paths of the layers whose kernel a `WeightNorm` or `SpectralNorm` normalizes."""
    paths = set()
    for path, node in list_nodes(variables).items():
        for name in node:
            # These modules store "LAYER/kernel/scale" or "LAYER/kernel/u" as a single key.
            match = re.fullmatch("(.+)/kernel/(scale|u)", name)
            if match:
                _, *keys = path.split("/")
                is_child = match[1].startswith("layer_instance")
                paths.add("/".join([*(keys if is_child else keys[:-1]), match[1]]))
    return paths


def _unwrap_module(module: nn.Module) -> tuple[nn.Module, dict[str, Any]]:
    """Returns the module that `module` wraps, and the factorizations of its layers by path.

    If `module` is not a `FactorizedModule`, returns it with an empty dict.
    """
    if isinstance(module, FactorizedModule):
        return module.replacements.module, dict(module.replacements.layers)
    return module, {}


def _wrap_module(module: nn.Module, factorizations: dict[str, Any]) -> nn.Module:
    """Wraps `module` in a `FactorizedModule`, unless `factorizations` (by layer path) is empty."""
    if not factorizations:
        return module
    return create_wrapper(FactorizedModule, Replacements(module, tuple(factorizations.items())))


def _restore_layers(module: nn.Module, variables: Node, paths: list[str]) -> tuple[nn.Module, Any]:
    """Restores the original layers at `paths`, and returns the new module and variables.

    Paths of layers that `factorize_model` did not replace are ignored.
    """
    original, factorizations = _unwrap_module(module)
    selected = {path: factorizations.pop(path) for path in paths if path in factorizations}

    def restore_layer(path: str, node: Node) -> Node:
        return remove_factors(node, selected[path]) if path in selected else node

    return _wrap_module(original, factorizations), map_variables(restore_layer, variables)


def _run_model(module: nn.Module, variables: Node, samples: SampleInputs) -> Any:
    """Applies `module` to `samples`, discarding any updates of its variables."""

    def apply_module(variables: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kwargs = add_evaluation_kwargs(get_applied_method(module, kwargs), args, kwargs)
        # Linen falls back to the "params" key for any random stream.
        options = {"rngs": jax.random.key(0), "mutable": nn.DenyList("params"), **kwargs}
        result = module.apply(variables, *args, **options)
        return result if options["mutable"] is False else result[0]

    return samples.run_model(apply_module, variables)


def _record_calls(
    module: nn.Module, variables: Node, paths: list[str], samples: SampleInputs
) -> dict[str, KernelLayout | UnsupportedLayerError]:
    """Runs `module` on `samples`, and records the calls of the layers at `paths` in `samples`.

    Returns each called layer's kernel layout by path, or the error if the layer is unsupported.
    """
    layouts: dict[str, KernelLayout | UnsupportedLayerError] = {}

    def record_call(path: str, layer: Any, call_fn: Callable[[], Any], x: Any) -> Any:
        y = call_fn()
        if path not in paths or not layer.has_variable("params", "kernel"):
            return y
        try:
            layouts[path] = get_layer_layout(layer)
        except UnsupportedLayerError as error:
            # A transformed class such as `nn.remat(nn.Dense)` has already called the actual layer.
            is_transformed = type(layer).__module__.startswith("flax.linen.transforms")
            if not (is_transformed and path in layouts):
                layouts[path] = error
            return y
        return samples.record_call(path, layer, unbox(layer.get_variable("params", "kernel")), x, y)

    with intercept_calls(record_call):
        _run_model(module, variables, samples)
    return layouts


def _find_pairs(
    module: nn.Module, variables: Node, paths: list[str], samples: SampleInputs | None
) -> dict[str, Pair | None]:
    """Returns the projection and model convolutions of each HOPE layer at `paths`, by path.

    They are found by tracing `module` on `samples`. A value is None if `samples` is None or the
    layer is not called, unless `module` is itself a `HopeConv` or `HopeDense`.
    """
    if is_hope_layer(module):
        return {"": get_pair(module)}
    pairs: dict[str, Pair | None] = dict.fromkeys(paths)
    if samples is None:
        return pairs
    called_types: dict[str, type] = {}

    def record_pair(path: str, layer: Any, call_fn: Callable[[], Any], _: Any) -> Any:
        called_types[path] = type(layer)
        if path in pairs and is_hope_layer(layer):
            pairs[path] = get_pair(layer)
        return call_fn()

    with intercept_calls(record_pair):
        _run_model(module, jax.eval_shape(lambda tree: tree, variables), samples)
    for path in paths:
        if pairs[path] is None and path in called_types:
            raise ValueError(
                f"Cannot collapse the pair at {path!r}: expected a HopeConv or HopeDense, got "
                f"{called_types[path].__name__}. Exclude it with mask."
            )
    return pairs


def _collapse_node(path: str, node: Node, pair: Pair | None) -> Node:
    """Merges the two kernels in `node`, the parameters of the HOPE layer at `path`, into one.

    `pair` holds the windows and geometries of the projection and the model layer. If it is None,
    the windows are inferred from the kernel shapes.
    """
    if "projection" not in node:
        raise ValueError(
            f"variables have the factors {list(node)} at {path!r}, but module does not factorize "
            "that layer. Pass the module that factorize_model returned with these variables."
        )
    _, model_box = get_factor_boxes(node)
    projection, model = unbox(get_factor_boxes(node))
    if pair is not None:
        merge_convolutions(path, *pair)
        stack_ndim = projection.ndim - len(pair[0].window) - 2
    else:
        stack_ndim = unbox(node["model"]["bias"]).ndim - 1 if "bias" in node["model"] else 0
        windows = [kernel.shape[stack_ndim:-2] for kernel in (projection, model)]
        if any(min(sizes) > 1 for sizes in zip(*windows, strict=True)):
            raise ValueError(
                f"Cannot collapse the pair at {path!r} without inputs: its kernels have the shapes "
                f"{projection.shape} and {model.shape}, so the result depends on its strides and "
                "padding, and with 'SAME' padding no single convolution equals it at the borders. "
                "Pass inputs, or exclude the pair with mask."
            )
    if projection.shape[:stack_ndim] != model.shape[:stack_ndim]:
        raise ValueError(
            f"Cannot collapse the pair at {path!r}: its stack axes must come first, got kernels of "
            f"shapes {projection.shape} and {model.shape}. Exclude it with mask."
        )
    kernel = replace_value(model_box, merge_kernels(projection, model, stack_ndim, pair))
    return {**omit_keys(node, "projection", "model"), **node["model"], "kernel": kernel}

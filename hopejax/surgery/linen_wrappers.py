"""Linen modules that run a user's module with some of its layers replaced.

A Linen module creates its layers while it is called, so they are replaced then, by an interceptor.
The wrapper shares its scope with the module, whose other variables keep their paths.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
from flax.core import Scope, lift

from hopejax.core.geometry import (
    ConvGeometry,
    create_geometry,
    get_layer_geometry,
    normalize_kernel_size,
)
from hopejax.core.masks import unbox
from hopejax.layers import HopeConv, HopeDense, Projection, get_model_options
from hopejax.surgery.arrays import compute_kernel
from hopejax.surgery.decomposition import Layer, compute_abstract_factors
from hopejax.surgery.flax_layers import (
    apply_factors,
    create_layout,
    validate_layer,
)
from hopejax.surgery.layouts import Factorization, KernelLayout, Rank, UnsupportedLayerError
from hopejax.surgery.linen_params import (
    Node,
    get_factor_boxes,
    insert_factors,
    map_nodes,
    omit_keys,
)
from hopejax.surgery.pairs import Convolution, merge_convolutions

_SUPPORTED_TYPES = (nn.Conv, nn.Dense, nn.DenseGeneral)

# Takes a module's path, the module, its `__call__` and its input, and returns its output.
type CallHook = Callable[[str, Any, Callable[[], Any], Any], Any]


def intercept_calls(hook: CallHook, root_path: tuple[str, ...] = ()) -> Any:
    """Returns a context manager that passes each bound module's `__call__` through `hook`.

    Only modules under `root_path` are intercepted, and `hook` receives paths relative to it.
    """

    def intercept_call(call_fn: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        next_fn = functools.partial(call_fn, *args, **kwargs)
        if context.method_name != "__call__" or module.scope is None:
            return next_fn()
        if module.path[: len(root_path)] != root_path:
            return next_fn()
        x = next(iter([*args, *kwargs.values()]), None)
        return hook("/".join(module.path[len(root_path) :]), module, next_fn, x)

    return nn.intercept_methods(intercept_call)


def get_layer_layout(layer: Any) -> KernelLayout:
    """Returns the kernel layout of the bound `layer`, without stack axes from `scan` or `vmap`.

    Raises:
        UnsupportedLayerError: If `layer` does not compute what one of Flax's linear layers does.
    """
    validate_layer(layer, _SUPPORTED_TYPES)
    return create_layout(layer, unbox(layer.get_variable("params", "kernel")).shape, layer.features)


@dataclasses.dataclass(frozen=True)
class Replacements:
    """Holds a wrapped module and its replaced layers.

    This container prevents Linen from registering `module` as a submodule of the wrapper.

    Attributes:
        module: The user's module.
        layers: The path of each replaced layer, with its `Factorization`, or None if collapsed.
    """

    module: nn.Module
    layers: tuple[tuple[str, Any], ...]


class _Wrapper(nn.Module):
    """Forwards methods and attributes to the module in `replacements`."""

    replacements: Replacements

    @nn.nowrap
    def run_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Returns `method(module, *args, **kwargs)` for the bound module with replaced layers."""
        if self.scope is None:
            raise ValueError(
                f"{type(self).__name__} must be bound to variables, got an unbound module. Call it "
                "through apply or init."
            )
        return self._run_in_scope(self.scope, lambda module: method(module, *args, **kwargs))

    @nn.nowrap
    def _run_in_scope(self, scope: Scope, run_fn: Callable[[nn.Module], Any]) -> Any:
        """Binds the module to `scope`, and returns `run_fn(module)` with its layers replaced."""
        raise NotImplementedError

    @nn.nowrap
    def _convert_method(self, method: Any) -> Callable[..., Any]:
        """Converts the `method` argument of `apply` to a function of this wrapper."""
        if method is None or inspect.ismethod(method):
            method = "__call__" if method is None else method.__name__
        if isinstance(method, str):
            return lambda wrapper, *args, **kwargs: wrapper.run_method(
                functools.partial(_call_attribute, method), *args, **kwargs
            )
        return lambda wrapper, *args, **kwargs: wrapper.run_method(method, *args, **kwargs)

    @nn.nowrap
    def apply(self, *args: Any, method: Any = None, **kwargs: Any) -> Any:
        """Calls `flax.linen.Module.apply`, with `method` referring to the user's module."""
        return super().apply(*args, method=self._convert_method(method), **kwargs)

    @nn.nowrap
    def init_with_output(self, *args: Any, method: Any = None, **kwargs: Any) -> Any:
        """Calls `flax.linen.Module.init_with_output`, with `method` as in `apply`."""
        return super().init_with_output(*args, method=self._convert_method(method), **kwargs)

    @nn.nowrap
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "replacements":
            return super().__getattr__(name)
        return getattr(self.replacements.module, name)

    @nn.nowrap
    def __reduce__(self) -> tuple[Any, ...]:
        return create_wrapper, (type(self).__bases__[0], self.replacements)


def _call_attribute(name: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(module, name)(*args, **kwargs)


def _create_forwarding_method(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Creates a wrapper method that calls the wrapped module's method `name`.

    The result has the signature and the docstring of `method`.
    """

    @functools.wraps(method, updated=())
    def run_method(self: _Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        return self.run_method(functools.partial(_call_attribute, name), *args, **kwargs)

    return nn.nowrap(run_method)


@functools.cache
def _create_wrapper_type(base: type, module_type: type) -> type:
    """Creates a subclass of `base` with the public methods of `module_type`."""
    fields = {field.name for field in dataclasses.fields(module_type)}
    methods = {
        name: _create_forwarding_method(name, method)
        for name, method in inspect.getmembers_static(module_type, inspect.isfunction)
        if name == "__call__" or not (name.startswith("_") or name in fields or hasattr(base, name))
    }
    name = base.__name__.removesuffix("Module") + module_type.__name__
    return type(name, (base,), {"__module__": __name__, **methods})


def create_wrapper(base: type, replacements: Replacements) -> Any:
    """Wraps `replacements.module` in a subclass of `base` that forwards its public methods.

    `base` is `FactorizedModule` or `CollapsedModule`.
    """
    module_type: type = type(replacements.module)
    return _create_wrapper_type(base, module_type)(replacements, parent=None)


def _count_variable_maps(scope: Scope) -> int:
    """Counts the `map_variables` transforms that enclose `scope`."""
    return "".join(scope.debug_path).count("map_variables(")


class FactorizedModule(_Wrapper):
    """Runs a module with factorized layers, as returned by `hopejax.factorize_model`.

    The module also sees each kernel as the product of its factors, so any code that reads a kernel
    stays correct. Flax's own layers use the factors instead, and `jit` removes unused products.
    """

    @property
    def ranks(self) -> dict[str, Rank]:
        """The value of `rank` with which `factorize_model` rebuilds this structure."""
        return {path: factorization.rank_spec for path, factorization in self.replacements.layers}

    @nn.nowrap
    def _run_in_scope(self, scope: Scope, run_fn: Callable[[nn.Module], Any]) -> Any:
        factorizations = dict(self.replacements.layers)
        is_mutable = self.is_mutable_collection("params")
        is_initializing = is_mutable and not self.variables.get("params")

        def run_module(mapped_scope: Scope) -> Any:
            map_count = _count_variable_maps(mapped_scope)
            hook = functools.partial(_call_layer, factorizations, map_count)
            module = self.replacements.module.clone(parent=mapped_scope, _deep_clone=True)
            with intercept_calls(hook, mapped_scope.path):
                return run_fn(module)

        def map_layers(function: Callable[..., Node], variables: Node) -> Node:
            def map_node(path: str, node: Node) -> Node:
                return (
                    function(path, node, factorizations[path]) if path in factorizations else node
                )

            return {name: map_nodes(map_node, tree) for name, tree in variables.items()}

        return lift.map_variables(
            run_module,
            "params",
            map_in_fn=functools.partial(map_layers, _add_product),
            map_out_fn=functools.partial(map_layers, _remove_product),
            init=is_initializing,
            mutable=is_mutable,
        )(scope)


def _add_product(path: str, node: Node, factorization: Factorization) -> Node:
    """Returns the factorized parameters `node` plus the original layer's kernel and bias.

    The kernel is the product of the factors. Raises ValueError, naming the layer's `path`, if their
    shapes do not match `factorization`.
    """
    name = factorization.projection_name
    shapes = None
    if name in node:
        factors = unbox(get_factor_boxes(node, name))
        shapes = tuple(factor.shape for factor in factors)
    if shapes != factorization.compute_factor_shapes():
        raise ValueError(
            f"variables must have the factors {name} and model of shapes "
            f"{factorization.compute_factor_shapes()} at {path!r}, got {shapes or list(node)}. "
            "Pass the variables that factorize_model returned."
        )
    return {**node, **node["model"], "kernel": compute_kernel(factorization, *factors)}


def _remove_product(path: str, node: Node, factorization: Factorization) -> Node:
    """Removes the kernel and bias that `_add_product` added to the layer parameters `node`.

    During initialization, `node` has no factors yet. The kernel of the layer at `path` is then
    factorized according to `factorization`.
    """
    if factorization.projection_name in node:
        return omit_keys(node, *node["model"])
    layer = Layer(path, factorization.layout, unbox(node["kernel"]), unbox(node.get("bias")), [])
    return insert_factors(node, compute_abstract_factors(layer, factorization))


def _call_layer(
    factorizations: dict[str, Factorization],
    root_map_count: int,
    path: str,
    layer: Any,
    call_fn: Callable[[], Any],
    x: Any,
) -> Any:
    """Applies `layer` to `x` as a projection and a model layer, or else returns `call_fn()`.

    `call_fn` runs the original layer. It is used if `path` is not in `factorizations`, if the layer
    is unsupported or has another layout, or if its parameters are transformed: more `map_variables`
    transforms enclose it than the `root_map_count` that enclose the root module.
    """
    factorization = factorizations.get(path)
    if factorization is None or not layer.has_variable("params", factorization.projection_name):
        return call_fn()
    try:
        layout = get_layer_layout(layer)
    except UnsupportedLayerError:
        return call_fn()
    is_transformed = _count_variable_maps(layer.scope) > root_map_count
    has_layout = layout == dataclasses.replace(factorization.layout, stack_shape=())
    if is_transformed or not has_layout:
        return call_fn()
    node = layer.variables["params"]
    bias = node["model"]["bias"] if layer.use_bias else None
    params = nn.meta.unbox((*get_factor_boxes(node, factorization.projection_name), bias))
    return apply_factors(layer, factorization, x, params)


def is_hope_layer(module: Any) -> bool:
    """Returns whether the class of `module` has the `__call__` of `HopeConv` or `HopeDense`."""
    return type(module).__call__ in (HopeConv.__call__, HopeDense.__call__)


def get_pair(layer: Any) -> tuple[Convolution, Convolution]:
    """Returns the windows and geometries of the projection and model layer of a HOPE `layer`."""
    if isinstance(layer, HopeDense):
        dense = Convolution((), create_geometry(0))
        return dense, dense
    options = get_model_options(layer)
    projection = Convolution(normalize_kernel_size(layer.kernel_size), get_layer_geometry(layer))
    return projection, Convolution(options.pop("kernel_size"), ConvGeometry(**options))


def create_flax_layer(path: str, layer: Any, parent: Any) -> nn.Module:
    """Creates the `nn.Conv` or `nn.Dense` that equals the `HopeConv` or `HopeDense` `layer`.

    `parent` is the new layer's Linen scope, or None. `path` identifies `layer` in error messages.
    """
    merged = merge_convolutions(path, *get_pair(layer))
    names = (
        "features",
        "use_bias",
        "dtype",
        "param_dtype",
        "precision",
        "kernel_init",
        "bias_init",
    )
    options = {name: getattr(layer, name) for name in names}
    layer_type = nn.Dense if merged.is_dense else nn.Conv
    return layer_type(parent=parent, **options, **merged.options)


class CollapsedModule(_Wrapper):
    """Runs a module with an `nn.Conv` or `nn.Dense` in place of each collapsed HOPE layer."""

    @nn.nowrap
    def _run_in_scope(self, scope: Scope, run_fn: Callable[[nn.Module], Any]) -> Any:
        paths = dict(self.replacements.layers)

        def call_layer(path: str, layer: Any, call_fn: Callable[[], Any], x: Any) -> Any:
            if path in paths and is_hope_layer(layer):
                return create_flax_layer(path, layer, layer.scope)(x)
            parent_path, _, name = path.rpartition("/")
            if isinstance(layer, Projection) and name == "projection" and parent_path in paths:
                raise ValueError(
                    f"Cannot collapse the pair at {parent_path!r}: expected a HopeConv or "
                    "HopeDense, got another module that calls a Projection. Pass inputs to "
                    "collapse_model, or exclude the pair with mask."
                )
            return call_fn()

        module = self.replacements.module.clone(parent=scope.rewound(), _deep_clone=True)
        with intercept_calls(call_layer, scope.path):
            return run_fn(module)

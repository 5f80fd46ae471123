"""Factorizes the layers of an NNX model into HOPE layers, and collapses them again."""

import contextlib
import functools
import logging
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from hopejax.core.geometry import get_layer_geometry
from hopejax.core.masks import Mask
from hopejax.nnx.factorized import FactorizedLayer
from hopejax.nnx.graph import find_shared_variables, list_modules, replace_modules, validate_model
from hopejax.nnx.layers import HopeConv
from hopejax.surgery.arrays import is_abstract
from hopejax.surgery.evaluation_mode import add_evaluation_kwargs
from hopejax.surgery.factorization import (
    ALREADY_FACTORIZED,
    DescribeFn,
    Target,
    create_sample_inputs,
    factorize_layers,
    select_layers,
    select_pairs,
)
from hopejax.surgery.flax_layers import as_tuple, create_layout, is_convolution, validate_layer
from hopejax.surgery.layouts import KernelLayout, Rank, UnsupportedLayerError
from hopejax.surgery.pairs import Convolution, merge_convolutions, merge_kernels
from hopejax.surgery.recording import SampleInputs

logger = logging.getLogger("hopejax")

_SUPPORTED_TYPES = (nnx.Conv, nnx.Linear, nnx.LinearGeneral)
_PAIR_TYPES = (FactorizedLayer, HopeConv)
# These modules overwrite the parameters of the layers that they contain.
_NORMALIZER_TYPES = (nnx.WeightNorm, nnx.SpectralNorm)


def factorize_model[Model: nnx.Module](
    model: Model,
    *,
    mask: Mask = None,
    rank: Rank | Mapping[str, Rank] | None = None,
    variance: float | None = None,
    compute: float | None = None,
    inputs: Any = None,
    call_kwargs: Mapping[str, Any] | None = None,
) -> Model:
    """Replaces convolutions and dense layers by an orthonormal projection and a model layer.

    It supports `nnx.Conv`, `nnx.Linear` and `nnx.LinearGeneral`, also inside attention and stacked
    along leading axes by `scan` or `vmap`. With none of `rank`, `variance` and `compute`, the rank
    is full and the function is preserved. The "hopejax" logger reports each rank at level INFO, and
    each unsupported layer as a warning.

    Args:
        model: The model. It is not modified, and shares its other arrays with the result.
        mask: Selects the layers: a regular expression for paths such as "blocks/0/conv", an NNX
            filter, or any mask of `hopejax.hope`. By default, all layers.
        rank: Number of filters of each projection, in each group and each layer of a stack, up to
            the layer's full rank. `(rank, "separable")` splits an S x T convolution into S x 1 and
            1 x T. A mapping by path, as from `get_ranks`, selects exactly those layers.
        variance: Fraction of each layer's output variance to retain, in (0, 1].
        compute: Fraction of the selected layers' multiply-adds to retain, in (0, 1]. It requires
            `inputs`, and leaves a layer unchanged if others save more for the same error.
        inputs: A sample argument of the model, or a tuple of positional arguments. The factors then
            minimize the error on the layers' inputs, and the result is verified on them.
        call_kwargs: Keyword arguments of that call, which runs on a copy in evaluation mode. A mode
            argument such as `train` defaults to its value for evaluation.

    Returns:
        A copy of `model` with a `FactorizedLayer` for each factorized layer. If the parameters are
        tracers or shapes, as under `nnx.eval_shape`, the factors are their truncated SVD.

    Raises:
        TypeError: If `model` is not an NNX module, or has no `__call__` for `inputs`.
        ValueError: If an argument is invalid, no selected layer is supported, `compute` is
            unreachable, or the verification fails.

    Examples:
        >>> import hopejax.nnx
        >>> from flax import nnx
        >>> model = nnx.Sequential(nnx.Linear(8, 6, rngs=nnx.Rngs(0)), nnx.relu)
        >>> small = hopejax.nnx.factorize_model(model, rank=2)
        >>> small.layers[0].projection.projection_kernel.shape
        (8, 2)
    """
    validate_model(model)
    target = Target(rank, variance, compute)
    samples = create_sample_inputs(inputs, call_kwargs, compute)
    model = nnx.clone(model)
    modules = list_modules(model)
    layer_paths = [path for path, module in modules.items() if _has_kernel(module)]
    paths = select_layers(nnx.state(model), layer_paths, mask, target)
    describe_fn = functools.partial(_describe_layer, modules, find_shared_variables(model))
    # Inputs affect only the values, so an abstract model does not need to run.
    if is_abstract([modules[path].kernel for path in paths]):
        samples = None
    if samples is not None:
        _record_calls(model, paths, describe_fn, samples)
    factors = factorize_layers(paths, describe_fn, target, samples)
    layers = {path: FactorizedLayer(modules[path], factors[path]) for path in factors}
    model = replace_modules(model, layers)
    if samples is not None and layers:
        reference = _collapse_pairs(model, list(layers))
        samples.verify_outputs(_run_model(model, samples), _run_model(reference, samples))
    return model


def get_ranks(model: nnx.Module) -> dict[str, Rank]:
    """Returns the ranks with which `factorize_model` rebuilds the structure of a model.

    Args:
        model: A result of `factorize_model`.

    Returns:
        The rank of each factorized layer by path. It can be stored as JSON with a checkpoint.

    Raises:
        TypeError: If `model` is not an NNX module.

    Examples:
        >>> import hopejax.nnx
        >>> from flax import nnx
        >>> model = nnx.Sequential(nnx.Linear(8, 6, rngs=nnx.Rngs(0)), nnx.relu)
        >>> ranks = hopejax.nnx.get_ranks(hopejax.nnx.factorize_model(model, rank=2))
        >>> ranks
        {'layers/0': 2}
        >>> shapes = nnx.eval_shape(lambda m: hopejax.nnx.factorize_model(m, rank=ranks), model)
    """
    validate_model(model)
    return {
        path: module.factorization.rank_spec
        for path, module in list_modules(model).items()
        if isinstance(module, FactorizedLayer)
    }


def collapse_model[Model: nnx.Module](model: Model, *, mask: Mask = None) -> Model:
    """Replaces each projection and its model layer by one Flax layer with the same function.

    A layer that `factorize_model` replaced regains its original type and options. A `HopeConv`
    becomes an `nnx.Conv`, and a `HopeDense` an `nnx.Linear`.

    Args:
        model: The model. It is not modified, and shares its other arrays with the result.
        mask: Selects the projection/model layer pairs, as in `factorize_model`. By default, all.

    Returns:
        A copy of `model` with the pairs collapsed.

    Raises:
        TypeError: If `model` is not an NNX module.
        ValueError: If `mask` selects no pair, or no single layer equals a selected pair, as for two
            3 x 3 layers with "SAME" padding. The message names the pair.

    Examples:
        >>> import hopejax.nnx
        >>> from flax import nnx
        >>> layer = hopejax.nnx.HopeDense(8, 6, projection_features=2, rngs=nnx.Rngs(0))
        >>> hopejax.nnx.collapse_model(layer).kernel.shape
        (8, 6)
    """
    validate_model(model)
    modules = list_modules(model)
    paths = [path for path, module in modules.items() if isinstance(module, _PAIR_TYPES)]
    return _collapse_pairs(model, select_pairs(nnx.state(model), paths, mask))


def _has_kernel(module: nnx.Module) -> bool:
    return isinstance(vars(module).get("kernel"), nnx.Variable)


def _has_custom_getter(variable: nnx.Variable | None) -> bool:
    if variable is None:
        return False
    has_hook = bool(variable.get_metadata("on_get_value", None))
    return has_hook or variable.var_type.get_value is not nnx.Variable.get_value


def _validate_ancestors(modules: dict[str, Any], path: str) -> None:
    """Raises UnsupportedLayerError if `path` is inside a HOPE layer or a weight normalizer.

    `modules` maps the path of each module of the model to that module.
    """
    while path:
        path = path.rpartition("/")[0]
        ancestor = modules.get(path)
        if isinstance(ancestor, _PAIR_TYPES):
            raise UnsupportedLayerError(ALREADY_FACTORIZED)
        if isinstance(ancestor, _NORMALIZER_TYPES):
            raise UnsupportedLayerError(
                f"its kernel must be used unmodified, but the {type(ancestor).__name__} at "
                f"{path!r} overwrites it"
            )


def _describe_layer(
    modules: dict[str, Any], shared_variables: set[int], path: str
) -> tuple[KernelLayout, Any, Any]:
    """Returns the layout, kernel and bias of `modules[path]`, or raises UnsupportedLayerError.

    `shared_variables` is the result of `find_shared_variables`.
    """
    _validate_ancestors(modules, path)
    layer = modules[path]
    validate_layer(layer, _SUPPORTED_TYPES)
    for name, variable in {"kernel": layer.kernel, "bias": layer.bias}.items():
        if id(variable) in shared_variables:
            raise UnsupportedLayerError(
                f"its {name} must belong to this layer alone, got a Variable that is shared with "
                "another module"
            )
        if _has_custom_getter(variable):
            raise UnsupportedLayerError(
                f"its {name} must use the default Variable.get_value, got a "
                f"{variable.var_type.__name__} with a custom getter"
            )
    kernel = layer.kernel.get_value()
    bias = None if layer.bias is None else layer.bias.get_value()
    return _get_layout(layer).add_stack_axes(kernel.shape), kernel, bias


def _get_layout(layer: Any) -> KernelLayout:
    """Returns the layout of `layer` from its options, which do not include stack axes."""
    if is_convolution(layer):
        kernel_shape = layer.kernel_shape
    else:
        kernel_shape = as_tuple(layer.in_features) + as_tuple(layer.out_features)
    return create_layout(layer, kernel_shape, layer.out_features)


class _RecordedLayer(nnx.Module):
    """Applies `layer`, and records its calls in `samples` under `path`."""

    def __init__(self, layer: nnx.Module, path: str, samples: SampleInputs) -> None:
        self._record_fn = lambda *call: samples.record_call(path, *call)
        self.layer: Any = layer

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        outputs = self.layer(inputs, out_sharding)
        return self._record_fn(self.layer, self.layer.kernel[...], inputs, outputs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "layer" not in vars(self):
            raise AttributeError(name)
        return getattr(self.layer, name)


def _record_calls(
    model: nnx.Module, paths: list[str], describe_fn: DescribeFn, samples: SampleInputs
) -> None:
    """Runs a copy of `model`, and records the layers at `paths` that `describe_fn` accepts."""
    if not callable(model):
        raise TypeError(
            f"model must be callable if inputs is given, got a {type(model).__name__} without "
            "__call__."
        )
    model = nnx.clone(model)
    modules = list_modules(model)
    layers = {}
    for path in paths:
        with contextlib.suppress(UnsupportedLayerError):  # `factorize_layers` logs the reason.
            describe_fn(path)
            layers[path] = _RecordedLayer(modules[path], path, samples)
    _run_model(replace_modules(model, layers), samples)


def _run_model(model: nnx.Module, samples: SampleInputs) -> Any:
    """Calls a copy of `model` on `samples`, in evaluation mode."""
    graphdef, state = nnx.split(model)

    def call_model(state: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        copy: Any = nnx.merge(graphdef, state, copy=True)
        copy.eval()
        return copy(*args, **add_evaluation_kwargs(copy.__call__, args, kwargs))

    return samples.run_model(call_model, state)


def _collapse_pairs(model: nnx.Module, paths: list[str]) -> Any:
    model = nnx.clone(model)
    modules = list_modules(model)
    shared_variables = find_shared_variables(model)
    layers = {}
    for path in paths:
        pair = modules[path]
        variables = jax.tree.leaves(pair, is_leaf=lambda node: isinstance(node, nnx.Variable))
        if any(id(variable) in shared_variables for variable in variables):
            logger.warning("Collapsing %s unties its parameters from another module's.", path)
        is_factorized = isinstance(pair, FactorizedLayer)
        layers[path] = pair.collapse() if is_factorized else _collapse_hope_layer(path, pair)
    return replace_modules(model, layers)


def _collapse_hope_layer(path: str, pair: HopeConv) -> nnx.Module:
    """Returns the `nnx.Conv` or `nnx.Linear` that equals the `HopeConv` or `HopeDense` `pair`.

    `path` identifies `pair` in error messages.
    """
    if type(pair).__call__ is not HopeConv.__call__:
        raise ValueError(
            f"Cannot collapse the pair at {path!r}: its class must inherit HopeConv.__call__, got "
            f"{type(pair).__name__}, which overrides it. Exclude it with mask."
        )
    projection = Convolution(pair.projection.kernel_size, get_layer_geometry(pair.projection))
    model = Convolution(pair.model.kernel_size, get_layer_geometry(pair.model))
    merged = merge_convolutions(path, projection, model)
    options = {
        name: getattr(pair.model, name)
        for name in ("use_bias", "dtype", "param_dtype", "precision")
    }
    options |= merged.options
    layer_type: Any = nnx.Linear if merged.is_dense else nnx.Conv
    layer = nnx.eval_shape(
        lambda: layer_type(pair.in_features, pair.out_features, rngs=nnx.Rngs(0), **options)
    )
    projection_kernel = pair.projection.projection_kernel.get_value()
    stack_ndim = projection_kernel.ndim - len(merged.window) - 2
    if projection_kernel.shape[stack_ndim:] != pair.projection.kernel_shape:
        raise ValueError(
            f"Cannot collapse the pair at {path!r}: its stack axes must come first, got a kernel "
            f"of shape {projection_kernel.shape}. Exclude it with mask."
        )
    model_kernel = pair.model.kernel.get_value()
    kernel = merge_kernels(projection_kernel, model_kernel, stack_ndim, (projection, model))
    layer.kernel = pair.model.kernel.copy(kernel)
    layer.bias = nnx.data(pair.model.bias)
    return layer

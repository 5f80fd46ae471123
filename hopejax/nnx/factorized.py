"""The module that replaces a Flax NNX layer after `factorize_model`."""

from typing import Any

import jax
from flax import nnx

from hopejax.surgery.arrays import compute_kernel, merge_factors
from hopejax.surgery.decomposition import Factors
from hopejax.surgery.flax_layers import apply_factors
from hopejax.surgery.layouts import Factorization

_SHARDING_KEY = "out_sharding"


class _Parameters(nnx.Module):
    """Holds the Variables of a projection or a model layer."""

    def __init__(self, **variables: nnx.Variable | None) -> None:
        for name, variable in variables.items():
            setattr(self, name, nnx.data(variable))


def _copy_variable(variable: nnx.Variable, value: Any, axis_names: Any) -> nnx.Variable:
    """Returns a copy of `variable` that holds `value` and keeps the type and metadata.

    `axis_names`, unless None, replaces its sharding metadata.
    """
    if axis_names is None:
        return variable.copy(value)
    is_spec = isinstance(variable.get_metadata(_SHARDING_KEY), jax.P)
    return variable.copy(value, **{_SHARDING_KEY: jax.P(*axis_names) if is_spec else axis_names})


def _get_sharding_names(variable: nnx.Variable) -> tuple[Any, ...] | None:
    names = variable.get_metadata(_SHARDING_KEY, None)
    return None if names is None else tuple(getattr(names, "spec", names))


class FactorizedLayer(nnx.Module):
    """Applies a `Conv`, `Linear` or `LinearGeneral` as a projection and a model layer.

    Its parameters are `projection/projection_kernel`, `model/kernel` and `model/bias`. If the
    projection's first N axes index stacked layers or groups, its name is `projection_stackN`. The
    original layer's other attributes can still be read, and `kernel` is the factors' product.

    Args:
        layer: The original layer, which is not modified.
        factors: The factors of its kernel.

    Attributes:
        factorization: The rank and the layout of the factors.
        original: The original layer without its parameters, which holds its options.

    Examples:
        >>> import hopejax.nnx
        >>> from flax import nnx
        >>> layer = hopejax.nnx.factorize_model(nnx.Linear(8, 6, rngs=nnx.Rngs(0)), rank=2)
        >>> layer.factorization.rank, layer.in_features
        (2, 8)
    """

    def __init__(self, layer: Any, factors: Factors) -> None:
        self.factorization: Factorization = factors.factorization
        names = _get_sharding_names(layer.kernel)
        projection_names, model_names = None, None
        if names is not None:
            projection_names, model_names = self.factorization.split_axis_names(names)
        projection = _copy_variable(layer.kernel, factors.projection, projection_names)
        setattr(self, self.factorization.projection_name, _Parameters(projection_kernel=projection))
        self.model: Any = _Parameters(
            kernel=_copy_variable(layer.kernel, factors.model, model_names),
            bias=None if layer.bias is None else layer.bias.copy(factors.bias),
        )
        self.original = nnx.clone(layer)
        self.original.kernel = nnx.data(None)
        self.original.bias = nnx.data(None)

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        """Applies the projection and the model layer to `inputs`, with optional `out_sharding`."""
        bias = None if self.bias is None else self.bias[...]
        params = (self.projection_kernel[...], self.model.kernel[...], bias)
        return apply_factors(self.original, self.factorization, inputs, params, out_sharding)

    def __getattr__(self, name: str) -> Any:
        """Returns the attribute `name` of the original layer, such as `in_features`."""
        if name.startswith("_") or "original" not in vars(self):
            raise AttributeError(name)
        return getattr(self.original, name)

    @property
    def projection_kernel(self) -> nnx.Variable:
        """The kernel of the projection."""
        return getattr(self, self.factorization.projection_name).projection_kernel

    @property
    def kernel(self) -> nnx.Variable:
        """A new `nnx.Param` with the product of the factors, for code that reads the kernel."""
        factors = (self.projection_kernel[...], self.model.kernel[...])
        return nnx.Param(compute_kernel(self.factorization, *factors))

    @property
    def bias(self) -> nnx.Variable | None:
        """The bias of the model layer."""
        return self.model.bias

    def collapse(self) -> nnx.Module:
        """Returns a layer of the original type, whose kernel is the product of the factors."""
        projection = self.projection_kernel
        model = self.model.kernel
        kernel = merge_factors(self.factorization, projection.get_value(), model.get_value())
        projection_names = _get_sharding_names(projection)
        model_names = _get_sharding_names(model)
        names = None
        if projection_names is not None and model_names is not None:
            names = self.factorization.merge_axis_names(projection_names, model_names)
        layer = nnx.clone(self.original)
        layer.kernel = _copy_variable(model, kernel, names)
        layer.bias = nnx.data(self.bias)
        return layer

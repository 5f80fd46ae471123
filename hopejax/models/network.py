"""The Linen module of the built-in networks, which applies a sequence of layer specifications."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype

from hopejax import ops
from hopejax.layers import HopeDense, ModelLayer, Projection
from hopejax.models import transformer
from hopejax.models.features import MODULE_NAME, PatchFeatures
from hopejax.models.specs import (
    DropoutSpec,
    LayerSpec,
    LinearSpec,
    MaxPoolSpec,
    MeanPoolSpec,
    ModelLayerSpec,
    PatchFeaturesSpec,
    ProjectionSpec,
    ResidualSpec,
    TransformerSpec,
    get_named_layers,
)
from hopejax.ops.norm import EPSILON

STATS_WEIGHT = 0.1
# Initial value of each variable other than the kernels.
INITIAL_VALUES = {"bias": 0.0, "scale": 1.0, "mean": 0.0, "variance": 1.0}

LayerHook = Callable[[str, jax.Array | None, jax.Array], jax.Array]


class _CallOptions(NamedTuple):
    """Holds the arguments of `Network.__call__` that are passed on to each layer."""

    dropout_keys: Iterator[jax.Array] | None  # None disables dropout.
    stats_weight: float | jax.Array | None  # None normalizes with the running statistics.
    running_mean_is_close: bool


def _can_merge_layers(projection: ProjectionSpec, next_layer: LayerSpec | None) -> bool:
    return (
        ops.get_platform_config().merges_projections
        and isinstance(next_layer, ModelLayerSpec)
        and projection.window == next_layer.window == (3, 3)
        and projection.strides == next_layer.strides == (1, 1)
    )


def _can_defer_relu(layer: ModelLayerSpec, next_layer: LayerSpec | None) -> bool:
    return (
        isinstance(next_layer, MaxPoolSpec)
        and ops.get_platform_config().pools_before_relu
        and layer.relu
        and not layer.dropout
    )


def _get_layer_kwargs(layer: LinearSpec, dtype: Dtype) -> dict[str, Any]:
    """Converts the specification `layer` to the arguments of `Projection` or `ModelLayer`."""
    centered_padding = tuple((size // 2, size // 2) for size in layer.window)
    return {
        "features": layer.features,
        "kernel_size": layer.window,
        "strides": layer.strides,
        "padding": centered_padding if layer.centered else "SAME",
        "dtype": dtype,
        "kernel_init": nn.initializers.normal(layer.init_stddev),
    }


class _FusedModelLayer(ModelLayer):
    """A `ModelLayer` that fuses its batch norm, ReLU and dropout into one operation.

    Attributes:
        folded: Whether batch norm is already folded into the kernel and the bias, for inference.
    """

    folded: bool = False

    def compute_linear_outputs(
        self, x: jax.Array, projection: jax.Array | None, kernel: jax.Array
    ) -> jax.Array:
        """Applies the kernel `projection`, unless it is None, and then `kernel` to `x`.

        No bias is added. This is a separate method so that `intercept_layer_outputs` can intercept
        it.
        """
        if projection is None:
            return self._apply_kernel(x, kernel)
        return ops.apply_conv_pair(x, projection, kernel, may_train=not self.folded)

    @nn.compact
    def __call__(  # type: ignore[override]
        self,
        x: jax.Array,
        layer: ModelLayerSpec,
        projection: jax.Array | None,
        options: _CallOptions,
    ) -> jax.Array:
        """Applies the model layer that `layer` specifies to the activations `x`.

        If `projection` is not None, that kernel is applied first, merged with the layer's kernel.
        `options` controls dropout and the batch statistics.
        """
        input_shape = x.shape if projection is None else projection.shape
        kernel = self._create_kernel("kernel", input_shape)
        x = self.compute_linear_outputs(x, projection, kernel)
        bias = self._create_bias()
        key = next(options.dropout_keys) if options.dropout_keys and layer.dropout else None
        if self.folded or not layer.norm:
            x = ops.add_bias(x, bias, relu=layer.relu)
            return x if key is None else ops.dropout(x, layer.dropout, key)

        shape = (self.features,)
        scale = self.param("scale", nn.initializers.constant(INITIAL_VALUES["scale"]), shape)
        running_mean, running_variance = (
            self.variable("batch_stats", name, jnp.full, shape, INITIAL_VALUES[name], jnp.float32)
            for name in ("mean", "variance")
        )
        weight = options.stats_weight
        if weight is None:
            scale *= jax.lax.rsqrt(running_variance.value + EPSILON)
            return ops.scale_and_shift(x, running_mean.value, scale, bias, relu=layer.relu)
        expected_mean = running_mean.value if options.running_mean_is_close else None
        x, mean, variance = ops.batch_norm(
            x,
            scale,
            bias,
            relu=layer.relu,
            rate=layer.dropout,
            key=key,
            expected_mean=expected_mean,
        )
        if self.is_mutable_collection("batch_stats") and not self.is_initializing():
            running_mean.value = (1 - weight) * running_mean.value + weight * mean
            running_variance.value = (1 - weight) * running_variance.value + weight * variance
        return x


class Network(nn.Module):
    """A Linen module that maps normalized images (N, H, W, C) to float32 logits (N, classes).

    Its layers are named `projection_1`, `model_1` and so on, in execution order. If `layers`
    starts with `PatchFeaturesSpec` or `TransformerSpec`, it also accepts that layer's precomputed
    features (N, F) instead of images. Batch normalization and pooling support reverse-mode
    differentiation only.

    Attributes:
        layers: Layer specifications from `layer_table`.
        dtype: Activation dtype. Parameters and batch statistics are always float32.
        folded: Whether the variables come from `fold_batch_norm`. For inference only.

    Examples:
        >>> from hopejax.models import layer_table
        >>> network = Network(layer_table("mlp1", "hope_input", classes=10, width=0.1))
        >>> images = jnp.ones((4, 8, 8, 3))
        >>> variables = jax.jit(network.init)(jax.random.key(0), images)
        >>> sorted(variables["params"])
        ['model_1', 'model_2', 'projection_1']
        >>> jax.jit(network.apply)(variables, images).shape
        (4, 10)
    """

    layers: tuple[LayerSpec, ...]
    dtype: Dtype = jnp.float32
    folded: bool = False

    @nn.compact
    def __call__(
        self,
        images: jax.Array,
        train: bool = False,
        *,
        dropout: bool = True,
        stats_weight: float | jax.Array = STATS_WEIGHT,
        running_mean_is_close: bool = False,
    ) -> jax.Array:
        """Computes the logits of `images`.

        Args:
            images: Normalized images (N, H, W, C).
            train: Whether to normalize with the batch's statistics and apply dropout. The running
                statistics are updated if the "batch_stats" collection is mutable.
            dropout: Whether to apply dropout if `train` is true. It requires a "dropout" RNG.
            stats_weight: Weight of the batch in the running statistics, which is 1 - momentum.
            running_mean_is_close: Whether the running means are close to the batch's, which
                allows a faster variance computation on a GPU.

        Returns:
            Float32 logits (N, classes).
        """
        options = _CallOptions(
            dropout_keys=self._generate_dropout_keys() if train and dropout else None,
            stats_weight=stats_weight if train else None,
            running_mean_is_close=running_mean_is_close,
        )
        names = (name for name, _ in get_named_layers(self.layers))
        first_layer = self.layers[0]
        if isinstance(first_layer, PatchFeaturesSpec) and images.ndim == 4:
            images = PatchFeatures(first_layer, name=MODULE_NAME)(images)
        if isinstance(first_layer, TransformerSpec) and images.ndim == 4:
            images = transformer.VisionTransformer(
                first_layer.config, first_layer.ranks, self.dtype, name=transformer.MODULE_NAME
            )(images)
        logits = self._apply_layers(self.layers, images.astype(self.dtype), options, names)
        return logits.astype(jnp.float32)

    @nn.nowrap
    def _generate_dropout_keys(self) -> Iterator[jax.Array]:
        # One split for all layers compiles faster than a call to `make_rng` for each.
        num_keys = len(self.layers) + len(list(get_named_layers(self.layers)))
        keys = jax.random.split(self.make_rng("dropout"), num_keys)
        for index in range(num_keys):
            yield keys[index]

    @nn.nowrap
    def _apply_layers(
        self, layers: Sequence[LayerSpec], x: jax.Array, options: _CallOptions, names: Iterator[str]
    ) -> jax.Array:
        deferred_projection = None  # A kernel that the next model layer applies.
        is_relu_deferred = False  # Whether the next max pooling applies the ReLU.
        for layer, next_layer in zip(layers, (*layers[1:], None), strict=False):
            if isinstance(layer, LinearSpec) and not layer.size:
                x = x.reshape(x.shape[0], math.prod(x.shape[1:]))
            match layer:
                case ProjectionSpec():
                    projection = Projection(**_get_layer_kwargs(layer, x.dtype), name=next(names))
                    if _can_merge_layers(layer, next_layer):
                        deferred_projection = projection.get_kernel(x.shape)
                    else:
                        x = projection(x)
                case ModelLayerSpec():
                    is_relu_deferred = _can_defer_relu(layer, next_layer)
                    if is_relu_deferred:
                        layer = dataclasses.replace(layer, relu=False)
                    module = _FusedModelLayer(
                        **_get_layer_kwargs(layer, x.dtype), folded=self.folded, name=next(names)
                    )
                    x = module(x, layer, deferred_projection, options)
                    deferred_projection = None
                case DropoutSpec(rate) if options.dropout_keys and rate:
                    x = ops.dropout(x, rate, next(options.dropout_keys))
                case MaxPoolSpec(size):
                    x = ops.max_pool(x, size, relu=is_relu_deferred)
                    is_relu_deferred = False
                case MeanPoolSpec():
                    x = x.mean((1, 2))
                case ResidualSpec(main, shortcut):
                    residual = self._apply_layers(main, x, options, names)
                    x = nn.relu(residual + self._apply_layers(shortcut, x, options, names))
        return x


def intercept_layer_outputs(hook: LayerHook) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which `hook` can read and replace the outputs of a network's layers.

    Those are each `ModelLayer`, before its bias or batch norm, and the dense layers of a
    transformer, after their bias.

    Args:
        hook: Called as `hook(path, inputs, outputs)`, and returns the outputs to use. `path` is
            like "model_2" or "transformer/block_0/qkv". `inputs` is None if the layer is merged
            with a 3 x 3 projection.
    """

    def intercept_method(next_fn: Any, args: tuple, kwargs: dict, context: Any) -> Any:
        outputs = next_fn(*args, **kwargs)
        if context.method_name == _FusedModelLayer.compute_linear_outputs.__name__:
            inputs, projection, _ = args
            return hook(context.module.name, inputs if projection is None else None, outputs)
        if context.method_name == "__call__" and isinstance(context.module, nn.Dense | HopeDense):
            return hook("/".join(context.module.path), args[0], outputs)
        return outputs

    return nn.intercept_methods(intercept_method)


def fold_batch_norm(variables: dict) -> dict:
    """Folds each batch norm into the kernel and bias of its layer.

    Args:
        variables: The variables of a `Network`.

    Returns:
        Equivalent variables for `Network(folded=True)`, without the "batch_stats" collection.
    """
    folded_variables = dict(variables)
    batch_stats = folded_variables.pop("batch_stats", {})
    params = dict(variables["params"])
    for name, stats in batch_stats.items():
        layer_params = params[name]
        scale = layer_params["scale"] * jax.lax.rsqrt(stats["variance"] + EPSILON)
        params[name] = {
            "kernel": layer_params["kernel"] * scale,
            "bias": layer_params["bias"] - stats["mean"] * scale,
        }
    return folded_variables | {"params": params}

"""The adapter of the built-in networks, which adds optional optimizations to `ModelAdapter`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hopejax import ops
from hopejax.core.fusion import allow_fusion
from hopejax.core.masks import flatten_with_paths, map_with_paths
from hopejax.models import transformer
from hopejax.models.adapter import ModelAdapter, Variables, compute_moving_average_weight
from hopejax.models.costs import compute_layer_costs, count_multiply_adds
from hopejax.models.network import INITIAL_VALUES, STATS_WEIGHT, Network, fold_batch_norm
from hopejax.models.specs import TransformerSpec, get_named_layers
from hopejax.ops.isolation import isolate_products

# Maximum forward-pass cost of a batch for which a dense network uses `dense_steps_per_call`.
_MAX_SMALL_STEP_MULTIPLY_ADDS = 10**9


class BuiltinModelAdapter(ModelAdapter):
    """Adapts a built-in `Network` to the `ModelAdapter` interface.

    It reads the layer specifications where that avoids tracing or compiling the network.
    """

    module: Network

    def __init__(self, name: str, module: Network, image_shape: tuple[int, int, int]) -> None:
        super().__init__(name, module, image_shape)
        self._layers = dict(get_named_layers(module.layers))
        self._has_transformer = isinstance(module.layers[0], TransformerSpec)
        self.precision = str(jnp.dtype(module.dtype))
        last_layer = list(self._layers)[-1]
        self.classifier_paths = frozenset(
            {f"params/{last_layer}/kernel", f"params/{last_layer}/bias"}
        )
        self.multiply_adds = count_multiply_adds(module.layers, image_shape)
        # float32 is selected for accuracy, so it keeps the more accurate two-pass variance.
        self.needs_running_means = (
            self.precision == "bfloat16" and ops.get_platform_config().uses_running_mean
        )

    def init_variables(self, seed: int) -> Variables:
        """Samples the initial variables for `seed` with NumPy.

        They have the same distribution as those of `Network.init`, which takes about ten seconds
        to compile.
        """
        rng = np.random.default_rng(seed)
        stddevs = {name: layer.init_stddev for name, layer in self._layers.items()}
        stddevs[transformer.MODULE_NAME] = transformer.INIT_STDDEV

        def init_variable(path: str, abstract_value: Any) -> np.ndarray:
            _, layer_name, *_, name = path.split("/")
            # The patch features are not among the layers. They are zero until they are fitted.
            if name in INITIAL_VALUES or layer_name not in stddevs:
                return np.full(abstract_value.shape, INITIAL_VALUES.get(name, 0), np.float32)
            return rng.standard_normal(abstract_value.shape, np.float32) * stddevs[layer_name]

        return map_with_paths(init_variable, self.shapes)

    def predict(self, variables: Variables, images: jax.Array) -> jax.Array:
        """Computes the float32 logits (N, classes) of normalized `images` (N, H, W, C)."""
        # `_apply_module` omits the layers' barriers, and a caller may reduce the logits.
        return isolate_products(functools.partial(super().predict, variables))(images)

    def compute_features(self, variables: Variables, images: jax.Array) -> jax.Array:
        """Computes the classifier's float32 inputs (N, F) from normalized `images` (N, H, W, C)."""
        backbone = self.module.clone(layers=self.module.layers[:-1])
        features = jnp.asarray(backbone.apply(variables, images))
        return features.reshape(features.shape[0], math.prod(features.shape[1:]))

    def train(
        self, variables: Variables, images: jax.Array, key: jax.Array, step: jax.Array
    ) -> tuple[jax.Array, Variables]:
        """Computes the forward pass in training mode, with the arguments of `ModelAdapter.train`.

        The batch norm momentum starts at 0, and increases with `step` to `1 - STATS_WEIGHT`.
        """
        return self._apply_module(
            variables,
            images,
            train=True,
            stats_weight=compute_moving_average_weight(step, STATS_WEIGHT),
            running_mean_is_close=self.needs_running_means,
            rngs={"dropout": key},
            mutable=[name for name in variables if name != "params"],
        )

    def compute_batch_stats(self, variables: Variables, images: jax.Array) -> Any:
        """Computes the batch norm statistics of the batch `images`, with dropout disabled.

        Returns the "batch_stats" collection. The running statistics in `variables` do not affect
        it.
        """
        _, updates = self._apply_module(
            variables, images, train=True, dropout=False, stats_weight=1.0, mutable="batch_stats"
        )
        return updates["batch_stats"]

    def get_steps_per_call(self, batch_size: int) -> int:
        """Returns the number of training steps to compile into one call at `batch_size`."""
        is_dense = not (self._has_transformer or any(layer.size for layer in self._layers.values()))
        costs = compute_layer_costs(self.module.layers, self.image_shape).values()
        step_multiply_adds = batch_size * sum(cost.multiply_adds for cost in costs)
        if is_dense and step_multiply_adds <= _MAX_SMALL_STEP_MULTIPLY_ADDS:
            return ops.get_platform_config().dense_steps_per_call
        return super().get_steps_per_call(batch_size)

    def downcast_params(self, params: Any) -> Any:
        """Casts the parameters named "kernel" in `params` to the activation dtype.

        Storing these copies during the update saves the next step one pass over the float32
        kernels.

        Returns:
            The copies by path, or None if the activations are float32.
        """
        if self.precision == "float32":
            return None
        return {
            path: param.astype(self.module.dtype)
            for path, param in flatten_with_paths(params).items()
            if path.endswith("/kernel")
        }

    def merge_downcast_params(self, params: Any, downcast_kernels: Any) -> Any:
        """Replaces kernels in `params` by `downcast_kernels`, the result of `downcast_params`."""
        return map_with_paths((downcast_kernels or {}).get, params)

    def prepare_model_for_export(self, variables: Variables) -> tuple[ModelAdapter, Variables]:
        """Returns an equivalent adapter and `variables` with batch norm folded into the kernels."""
        if self._has_transformer:
            _ = self.shapes  # Caches them, because `init` fails while jax2onnx patches Flax.
            return self, variables
        adapter = BuiltinModelAdapter(self.name, self.module.clone(folded=True), self.image_shape)
        return adapter, jax.device_get(jax.jit(fold_batch_norm)(variables))

    def _init(self, key: jax.Array) -> Variables:
        # The GPU's operations in evaluation mode are the fastest to trace, and give equal shapes.
        with ops.use_target_platform("gpu"):
            return dict(self.module.init(key, jnp.zeros((1, *self.image_shape))))

    def _apply_module(
        self, variables: Variables, images: jax.Array, train: bool, **kwargs: Any
    ) -> Any:
        if self._has_transformer:  # It consists of ordinary layers, like a custom network.
            return super()._apply_module(variables, images, train, **kwargs)
        # No cast to the declared dtypes: the parameters are float32 or intentionally downcast.
        with allow_fusion():
            return self.module.apply(variables, images, train, **kwargs)

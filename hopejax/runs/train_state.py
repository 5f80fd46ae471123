"""Defines the arrays that change during training, which are also those that a checkpoint stores."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from hopejax.models.adapter import ModelAdapter, Variables


class InferenceState(NamedTuple):
    """Holds the arrays that are needed to compute logits from pixels.

    Attributes:
        params: The network's parameters.
        batch_stats: Batch norm's statistics. Empty if the network has none.
        normalization: The arrays "mean" and "deviation" (the standard deviation) of the pixels.
        collections: The network's other variable collections by name, or None.
    """

    params: Any
    batch_stats: Any
    normalization: dict[str, Any]
    collections: Any = None

    @property
    def variables(self) -> Variables:
        """Returns the Flax variables dict for `Module.apply`, keyed by collection name."""
        statistics = {"batch_stats": self.batch_stats} if self.batch_stats else {}
        return {"params": self.params, **statistics, **(self.collections or {})}

    def normalize(self, pixels: jax.Array) -> jax.Array:
        """Returns `(pixels - mean) / deviation` in float32, which is the network's input."""
        if pixels.ndim == 2:  # Precomputed features come from images that were already normalized.
            return pixels
        centered = pixels.astype(jnp.float32) - self.normalization["mean"]
        return centered / self.normalization["deviation"]

    def compute_logits(self, adapter: ModelAdapter, pixels: jax.Array) -> jax.Array:
        """Normalizes `pixels` and computes their logits with these weights.

        Args:
            adapter: The network.
            pixels: Images of shape (batch, height, width, channels), with values in [0, 255].

        Returns:
            Logits of shape (batch, classes).
        """
        return adapter.predict(self.variables, self.normalize(pixels))


class TrainState(NamedTuple):
    """Holds the state of a training run. The PRNG keys and data order are derived from `step`.

    Attributes:
        step: Number of completed steps.
        params: The network's parameters.
        batch_stats: Batch norm's statistics. Empty if the network has none.
        normalization: The input normalization, as in `InferenceState`.
        optimizer: The optimizer's state.
        averaged_params: Moving average of `params`, or None without weight averaging.
        epoch_loss_sum: Sum of the losses of the current epoch's completed steps.
        epoch_error_count: Number of images that those steps misclassified. It is negative if the
            epoch began in run format 10 or earlier, which did not count them.
        collections: The network's other variable collections by name, or None.
        rounded_params: Low-precision copies of the kernels, or None. Not checkpointed.
        gradients: Loss gradients of the monitored kernels, from the first step of the last
            `run_train_steps` call. Not checkpointed.
    """

    step: Any
    params: Any
    batch_stats: Any
    normalization: dict[str, Any]
    optimizer: optax.OptState
    averaged_params: Any
    epoch_loss_sum: Any
    epoch_error_count: Any
    collections: Any = None
    rounded_params: Any = None
    gradients: Any = None

    @property
    def predictor(self) -> InferenceState:
        """Returns the weights for inference, using `averaged_params` if averaging is enabled."""
        params = self.params if self.averaged_params is None else self.averaged_params
        return InferenceState(params, self.batch_stats, self.normalization, self.collections)


def split_variables(variables: Variables) -> dict[str, Any]:
    """Splits `variables` into the state fields `params`, `batch_stats` and `collections`."""
    collections = dict(variables)
    params = collections.pop("params")
    batch_stats = collections.pop("batch_stats", {})
    return {"params": params, "batch_stats": batch_stats, "collections": collections or None}


def resize_normalization(normalization: dict[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
    """Resizes the mean in `normalization` to the image `shape` if it is spatially constant.

    A per-pixel mean image is returned unchanged.
    """
    mean = normalization["mean"]
    is_single_color = (mean == mean[0, 0]).all()
    resized = {"mean": np.tile(mean[0, 0], (*shape[:2], 1))} if is_single_color else {}
    return normalization | resized

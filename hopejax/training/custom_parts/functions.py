"""Wraps a user-defined loss function or augmentation."""

from collections.abc import Callable
from typing import Any, override

import jax
import jax.numpy as jnp

from hopejax.augment import Augmentation
from hopejax.errors import HopejaxError
from hopejax.models.custom import wrap_user_errors
from hopejax.models.programs import Program, lower_program
from hopejax.training.custom_parts.base import CustomPart

# Maps logits (N, classes) and integer labels (N,) to the losses (N,), or to their mean.
LossFn = Callable[[jax.Array, jax.Array], jax.Array]


def _validate_result(name: str, result: Any, *shapes: tuple[int, ...]) -> None:
    """Raises `HopejaxError` unless `result` is a floating-point array with one of `shapes`.

    The message refers to the function that returned `result` as `name`.
    """
    if isinstance(result, jax.Array):
        if result.shape in shapes and jnp.issubdtype(result.dtype, jnp.floating):
            return
        received = f"{result.dtype} of shape {result.shape}"
    else:
        received = type(result).__name__
    raise HopejaxError(
        f"{name} must return a floating-point JAX array of shape "
        f"{' or '.join(map(str, shapes))}, got {received}."
    )


class CustomLoss(CustomPart):
    """Wraps `loss_fn`, which receives logits of `logits_shape` (microbatch size, classes)."""

    name = "loss_fn"

    def __init__(self, loss_fn: LossFn, logits_shape: tuple[int, int]) -> None:
        self._loss_fn = loss_fn
        self._logits_shape = logits_shape
        super().__init__(logits_shape)

    def __call__(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        """Computes the mean loss of `logits` and `labels`, in float32."""
        return self.compute_losses(logits, labels).mean()

    def compute_losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        """Returns `loss_fn(logits, labels)` in float32: the loss of each image, or their mean."""
        losses = self._loss_fn(logits.astype(jnp.float32), labels)
        _validate_result(self.name, losses, labels.shape, ())
        return losses.astype(jnp.float32)

    def is_per_example(self) -> bool:
        """Returns whether `loss_fn` returns the loss of each image, and not their mean."""
        return jax.eval_shape(self.compute_losses, *self._get_input_specs()).ndim == 1

    def _get_input_specs(self) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        logits = jax.ShapeDtypeStruct(self._logits_shape, jnp.float32)
        return logits, jax.ShapeDtypeStruct(self._logits_shape[:1], jnp.int32)

    @override
    def _lower_programs(self) -> list[Program]:
        logits, labels = self._get_input_specs()
        with wrap_user_errors(
            f"Cannot differentiate loss_fn(logits, labels) for logits of shape {logits.shape} and "
            f"integer labels of shape {labels.shape}"
        ):
            return [
                lower_program(lambda *inputs: jax.value_and_grad(self)(*inputs), logits, labels)
            ]

    @override
    def _compute_test_values(self, params: Any, noise: jax.Array) -> dict[str, Any]:
        batch_size, num_classes = self._logits_shape
        logits = jnp.resize(noise, self._logits_shape)
        labels = jnp.arange(batch_size, dtype=jnp.int32) % num_classes
        loss, gradients = jax.value_and_grad(self)(logits, labels)
        return {"loss": loss, "gradients": gradients}


class CustomAugmentation(CustomPart):
    """Wraps `augment_fn`, which receives normalized images of `batch_shape` (N, H, W, C)."""

    name = "augment_fn"

    def __init__(self, augment_fn: Augmentation, batch_shape: tuple[int, ...]) -> None:
        self._augment_fn = augment_fn
        self._batch_shape = batch_shape
        super().__init__(batch_shape)

    def __call__(self, key: jax.Array, images: jax.Array) -> jax.Array:
        """Returns `images` augmented with the PRNG `key`, in float32."""
        augmented = self._augment_fn(key, images)
        _validate_result(self.name, augmented, images.shape)
        return augmented.astype(jnp.float32)

    @override
    def _lower_programs(self) -> list[Program]:
        images = jax.ShapeDtypeStruct(self._batch_shape, jnp.float32)
        with wrap_user_errors(
            f"Cannot call augment_fn(key, images) on images of shape {images.shape}"
        ):
            return [lower_program(lambda *inputs: self(*inputs), jax.random.key(0), images)]

    @override
    def _compute_test_values(self, params: Any, noise: jax.Array) -> dict[str, Any]:
        return {"images": self(jax.random.key(0), jnp.resize(noise, self._batch_shape))}

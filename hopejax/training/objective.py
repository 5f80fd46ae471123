"""The loss function that the training step differentiates."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from hopejax.errors import HopejaxError
from hopejax.models.adapter import ModelAdapter, Variables
from hopejax.training.custom_parts.functions import CustomLoss, LossFn
from hopejax.training.mixing import MixedLabels

Labels = jax.Array | MixedLabels
# Maps (variables, images, labels, key, step) to the mean loss, the number of misclassified images
# and the updated collections.
Objective = Callable[
    [Variables, jax.Array, Labels, jax.Array, jax.Array], tuple[jax.Array, jax.Array, Variables]
]


def create_loss_fn(
    label_smoothing: float, custom_loss: CustomLoss | None, class_weights: np.ndarray | None
) -> LossFn:
    """Creates the training loss as a function of logits and labels.

    Args:
        label_smoothing: Label smoothing coefficient of the softmax cross-entropy.
        custom_loss: Replaces the softmax cross-entropy.
        class_weights: The factor on the loss of an image, by its label. None is equivalent to 1.

    Raises:
        HopejaxError: If `class_weights` is given and `custom_loss` returns a scalar.
    """

    def compute_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
        targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[1]), label_smoothing)
        return optax.softmax_cross_entropy(logits, targets)

    loss_fn = custom_loss.compute_losses if custom_loss else compute_cross_entropy
    if class_weights is None:
        return loss_fn
    if custom_loss and not custom_loss.is_per_example():
        raise HopejaxError(
            "loss_fn must return one loss per image if config.class_weights is set, got a scalar. "
            "Remove the mean from loss_fn, or set config.class_weights=none."
        )
    # Dividing by the sum of a batch's weights would make the loss depend on the accumulation.
    return lambda logits, labels: jnp.asarray(class_weights)[labels] * loss_fn(logits, labels)


def create_objective(adapter: ModelAdapter, loss_fn: LossFn) -> Objective:
    """Creates the objective that averages `loss_fn` of the logits of `adapter` over a batch.

    The loss excludes the penalty and the weight decay, whose gradients the optimizer adds.
    """

    def compute_loss(
        variables: Variables, images: jax.Array, labels: Labels, key: jax.Array, step: jax.Array
    ) -> tuple[jax.Array, jax.Array, Variables]:
        logits, updated_collections = adapter.train(variables, images, key, step)
        loss = _compute_losses(loss_fn, logits, labels).mean()
        return loss, _count_errors(logits, labels), updated_collections

    return compute_loss


def _count_errors(logits: jax.Array, labels: Labels) -> jax.Array:
    """Counts the misclassified images. A mixed image has the label of its larger fraction."""
    if isinstance(labels, MixedLabels):
        labels = jnp.where(labels.first_fraction >= 0.5, labels.first, labels.second)
    return jnp.sum(logits.argmax(1) != labels, dtype=jnp.int32)


def _compute_losses(loss_fn: LossFn, logits: jax.Array, labels: Labels) -> jax.Array:
    """Returns `loss_fn(logits, labels)`, interpolated between the two labels of mixed images."""
    if not isinstance(labels, MixedLabels):
        return loss_fn(logits, labels)
    # This equals the cross-entropy with mixed targets, and a custom loss keeps its integer labels.
    first_losses = loss_fn(logits, labels.first)
    second_losses = loss_fn(logits, labels.second)
    return labels.first_fraction * first_losses + (1 - labels.first_fraction) * second_losses

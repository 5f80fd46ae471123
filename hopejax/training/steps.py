"""Implements the train step as pure functions of the global batch, independent of its sharding."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from hopejax import ops
from hopejax.augment import AUGMENTATIONS
from hopejax.config.fields import uses_augmentation, uses_mixing
from hopejax.core.fusion import insert_cpu_barrier
from hopejax.models.adapter import Variables, compute_moving_average_weight
from hopejax.models.frozen import FrozenBackboneAdapter
from hopejax.runs.train_state import TrainState, split_variables
from hopejax.training.mixing import mix_batch
from hopejax.training.objective import Labels
from hopejax.training.setup import TrainingSetup


def run_train_steps(
    setup: TrainingSetup, state: TrainState, images: jax.Array, labels: jax.Array, seed: jax.Array
) -> tuple[TrainState, jax.Array]:
    """Runs one train step for each batch along the leading axis of `images` and `labels`.

    Args:
        setup: The model, objective, optimizer and config.
        state: The train state, including the buffers of `add_step_buffers`.
        images: Pixels of shape (steps, N, H, W, C).
        labels: Class indices of shape (steps, N).
        seed: The run's seed, from which each step derives its PRNG key.

    Returns:
        The state after the last step, and the loss of the first step. The state's `gradients` are
        also those of the first step, which is the one that a dynamics record describes.
    """
    adapter = setup.adapter
    if not isinstance(adapter, FrozenBackboneAdapter):
        return _run_steps(setup, state, images, labels, seed)

    # The backbone bypasses the steps, so that it costs no gradient, update or copy.
    params = adapter.select_classifier(state.params)
    averaged_params = state.averaged_params and adapter.select_classifier(state.averaged_params)
    classifier_state = state._replace(params=params, averaged_params=averaged_params)
    new_state, loss = _run_steps(setup, classifier_state, images, labels, seed)
    new_state = new_state._replace(
        params=state.params | new_state.params,
        averaged_params=averaged_params and state.averaged_params | new_state.averaged_params,
    )
    return new_state, loss


def _run_steps(
    setup: TrainingSetup, state: TrainState, images: jax.Array, labels: jax.Array, seed: jax.Array
) -> tuple[TrainState, jax.Array]:
    """Implements `run_train_steps` for a `state` whose parameters are all trained."""
    if len(images) == 1:  # XLA's CPU backend is slower inside a loop.
        return _run_step(setup, state, images[0], labels[0], seed)

    def run_scan_step(old_state: TrainState, batch: tuple) -> tuple[TrainState, jax.Array]:
        batch_images, batch_labels = batch
        new_state, loss = _run_step(setup, old_state, batch_images, batch_labels, seed)
        is_first_step = old_state.step == state.step
        gradients = optax.tree.where(is_first_step, new_state.gradients, old_state.gradients)
        return new_state._replace(gradients=gradients), loss

    final_state, losses = lax.scan(run_scan_step, state, (images, labels))
    return final_state, losses[0]


def add_step_buffers(setup: TrainingSetup, state: TrainState) -> TrainState:
    """Returns `state` with its fields `rounded_params` and `gradients` initialized for `setup`.

    They hold low-precision copies of the kernels and the gradients of the monitored kernels. Only
    the train step uses them, and checkpoints do not store them.
    """
    return state._replace(
        rounded_params=setup.adapter.downcast_params(state.params),
        gradients=optax.tree.zeros_like(setup.get_monitored_kernels(state.params)),
    )


def _run_step(
    setup: TrainingSetup, state: TrainState, images: jax.Array, labels: jax.Array, seed: jax.Array
) -> tuple[TrainState, jax.Array]:
    """Runs one train step: augmentation, gradient computation and the optimizer update.

    Args:
        setup: The model, objective, optimizer and config.
        state: The train state before the step.
        images: One batch of pixels, of shape (N, H, W, C).
        labels: Class indices of shape (N,).
        seed: The run's seed, from which the step derives its PRNG key.

    Returns:
        The updated state and the batch's mean loss.
    """
    config = setup.config
    step_key = jax.random.fold_in(jax.random.key(seed), state.step)
    augment_key, model_key = jax.random.split(step_key)
    images = state.predictor.normalize(images)
    builtin_augment_fn = AUGMENTATIONS[config.augmentation] if uses_augmentation(config) else None
    augment_fn = setup.custom_parts.augment_fn or builtin_augment_fn
    if augment_fn:
        images = augment_fn(augment_key, images)
    targets: Labels = labels
    if uses_mixing(config):
        mixing_key = jax.random.fold_in(step_key, 2)  # The split above gave the keys 0 and 1.
        images, targets = mix_batch(
            mixing_key, images, labels, config.mixup_alpha, config.cutmix_alpha
        )
    loss, error_count, gradients, collections = _accumulate_gradients(
        setup, state, images, targets, model_key
    )
    if config.clip_grad_norm:
        gradients = _clip_gradients(gradients, config.clip_grad_norm)
    updates, optimizer_state = setup.optimizer.update(
        gradients, state.optimizer, state.params, value=loss
    )
    params = optax.apply_updates(state.params, updates)
    if config.weight_averaging:
        weight = compute_moving_average_weight(state.step, 1 - config.weight_averaging)
        averaged_params = optax.incremental_update(params, state.averaged_params, weight)
        state = state._replace(averaged_params=averaged_params)
    state = state._replace(
        step=state.step + 1,
        optimizer=optimizer_state,
        epoch_loss_sum=state.epoch_loss_sum + loss,
        epoch_error_count=state.epoch_error_count + error_count,
        rounded_params=setup.adapter.downcast_params(params),
        gradients=setup.get_monitored_kernels(gradients),
        **split_variables(collections | {"params": params}),
    )
    return state, loss


def _clip_gradients(gradients: Any, max_norm: float) -> Any:
    """Scales the loss's `gradients` down to a global L2 norm of at most `max_norm`.

    Clipping is not part of the optimizer, where `hope` would add the penalty's gradient first.
    """
    # The norm is a reduction over matrix products, which must not be fused (see core/fusion.py).
    gradients = insert_cpu_barrier(gradients)
    gradients, _ = optax.clip_by_global_norm(max_norm).update(gradients, optax.EmptyState())
    return gradients


def _accumulate_gradients(
    setup: TrainingSetup, state: TrainState, images: jax.Array, labels: Labels, key: jax.Array
) -> tuple[jax.Array, jax.Array, Any, Variables]:
    """Averages the loss and its gradients over `config.accumulation` microbatches of `images`.

    Args:
        setup: The model, objective and config.
        state: The train state.
        images: One batch of normalized and augmented images.
        labels: The class index of each image, or its two labels after mixing.
        key: PRNG key for the network's stochastic layers.

    Returns:
        The loss, the number of misclassified images, the gradients, and the updated variable
        collections other than "params".
    """
    microbatch_count = setup.config.accumulation
    params = setup.adapter.merge_downcast_params(state.params, state.rounded_params)

    def compute_loss(
        params: Any, collections: Variables, microbatch: tuple
    ) -> tuple[jax.Array, tuple[jax.Array, Variables]]:
        images, labels, key = microbatch
        variables = collections | {"params": params}
        loss, error_count, updated = setup.objective(variables, images, labels, key, state.step)
        loss = loss / microbatch_count
        updated = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), updated, collections)
        return loss, (error_count, updated)

    def accumulate_microbatch(carry: tuple, microbatch: tuple) -> tuple:
        loss_sum, error_sum, gradient_sum, collections = carry
        gradient_fn = jax.value_and_grad(compute_loss, has_aux=True)
        (loss, (error_count, collections)), gradients = gradient_fn(params, collections, microbatch)
        gradient_sum = optax.tree.add(gradient_sum, gradients)
        return loss_sum + loss, error_sum + error_count, gradient_sum, collections

    def split_batch(array: jax.Array) -> jax.Array:
        # Microbatches are strided, not contiguous, so that no image moves to another device.
        return array.reshape(-1, microbatch_count, *array.shape[1:]).swapaxes(0, 1)

    variables = state.predictor.variables
    collections = {name: tree for name, tree in variables.items() if name != "params"}
    carry = (jnp.float32(0), jnp.int32(0), optax.tree.zeros_like(state.params), collections)
    if microbatch_count == 1:
        return accumulate_microbatch(carry, (images, labels, key))
    microbatches = (
        split_batch(images),
        jax.tree.map(split_batch, labels),
        jax.random.split(key, microbatch_count),
    )
    return ops.fold_left(accumulate_microbatch, carry, microbatches)

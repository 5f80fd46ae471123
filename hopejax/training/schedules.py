"""The schedules of the learning rate and of the penalty coefficient beta."""

from typing import Any

import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from hopejax.config.fields import uses_penalty_constraint

MAX_STEPS = 2**31 - 1  # The step counter is an int32.


def _create_step_decay(initial_value: float, divisor: float, interval: int) -> optax.Schedule:
    """Creates a schedule that divides `initial_value` by `divisor` every `interval` steps."""
    return optax.exponential_decay(
        initial_value, min(interval, MAX_STEPS), 1 / divisor, staircase=True
    )


def _create_linear_decay(warmup_steps: float, total_steps: int) -> optax.Schedule:
    """Creates a schedule that rises to 1 at `warmup_steps`, and falls to 0 at `total_steps`."""
    boundaries = jnp.array([0, warmup_steps, total_steps])
    return lambda step: jnp.interp(step, boundaries, jnp.array([0, 1, 0]))


def _create_cosine_decay(warmup_steps: Any, total_steps: int) -> optax.Schedule:
    """Creates the schedule of `_create_linear_decay`, but with half a cosine period as decay."""
    return optax.warmup_cosine_decay_schedule(0.0, 1.0, warmup_steps, total_steps)


def create_learning_rate_schedule(config: ConfigDict, steps_per_epoch: int) -> optax.Schedule:
    """Creates the learning rate schedule that `config.schedule` selects.

    "step" halves the rate every `config.halving_epochs` epochs of `steps_per_epoch` steps.
    "warmup_decay" is a linear warmup followed by a linear decay, and "cosine" has the same warmup
    followed by a cosine decay. Both decay to zero.
    """
    if config.schedule == "step":
        return _create_step_decay(config.learning_rate, 2, config.halving_epochs * steps_per_epoch)
    total_steps = config.epochs * steps_per_epoch
    create_factor_fn = _create_cosine_decay if config.schedule == "cosine" else _create_linear_decay
    factor_fn = create_factor_fn(config.warmup * total_steps, total_steps)
    # The offset of 0.5 keeps the rates of the first and the last step above zero.
    return lambda step: config.learning_rate * factor_fn(step + 0.5)


def create_beta_schedule(
    config: ConfigDict, steps_per_epoch: int, initial_beta: float | None = None
) -> optax.Schedule:
    """Creates the step decay schedule of beta, the coefficient of the orthogonality penalty.

    Args:
        config: The run's config.
        steps_per_epoch: Number of training steps in an epoch.
        initial_beta: Value at step 0. It defaults to `config.beta`.

    Returns:
        A schedule that maps a step to beta, scaled for a loss that is summed over
        `config.beta_batch_size` images. Its value is 0 if the config has no penalty.
    """
    if not uses_penalty_constraint(config):
        initial_beta = 0.0
    elif initial_beta is None:
        initial_beta = config.beta
    interval = config.beta_decay_epochs * steps_per_epoch
    return _create_step_decay(initial_beta, config.beta_decay, interval)

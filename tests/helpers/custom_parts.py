"""A custom optimizer, loss function and augmentation. The format 9 fixture was trained on them."""

import jax
import jax.numpy as jnp
import optax

from tests.helpers.runs import create_tiny_config


def create_optimizer(momentum=0.9):
    """Creates SGD whose state has a PRNG key, integers, inf, `MaskedNode` and an empty array."""
    empty_state = optax.GradientTransformation(
        lambda params: {"a/b": jnp.zeros(0), "best": jnp.inf},
        lambda updates, state, params: (updates, state),
    )
    return optax.chain(
        empty_state,
        optax.add_noise(1e-4, 0.5, key=jax.random.key(1)),
        optax.masked(
            optax.trace(momentum), lambda params: jax.tree.map(lambda x: x.ndim > 1, params)
        ),
        optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.04, 0.0, 40)),
    )


def compute_squared_error(logits, labels):
    return optax.l2_loss(logits, jax.nn.one_hot(labels, logits.shape[1])).mean(1)


def add_noise(key, images):
    return images + 0.1 * jax.random.normal(key, images.shape)


def create_parts():
    """Returns the three parts as keyword arguments of `train_and_evaluate`."""
    return {
        "optimizer": create_optimizer(),
        "loss_fn": compute_squared_error,
        "augment_fn": add_noise,
    }


def create_linear_config(**overrides):
    """Returns the tiny config for a linear classifier with a constrained kernel."""
    fields = {"network": "linear", "variant": "hope", "mask": "kernel", "epochs": 2}
    return create_tiny_config(**fields | overrides)

"""Selection of the layers' ranks that minimizes the error within a budget of multiply-adds.

`list_rank_options` lists the choices of one layer, `compute_budget` converts a fraction of the
model's multiply-adds to their budget, and `select_options` selects one choice for each layer. With
`compute_layer_samples` and `sample_output_gradients`, `PrincipalComponents` weights the directions
of a layer's error by their effect on the model's outputs.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hopejax.core.patches import sample_patches

RANK_MULTIPLE = 8  # Vector units and tensor cores process channels in multiples of 8.
MIN_ALIGNED_SIZE = 4 * RANK_MULTIPLE  # Below this size, those multiples are too coarse.

# Takes the name, the inputs and the outputs of a layer, and returns the outputs to continue with.
type LayerHook = Callable[[str, Any, jax.Array], jax.Array]


class RankOption(NamedTuple):
    """Holds one choice for a layer.

    Attributes:
        rank: Number of filters of the projection, or 0 to leave the layer unfactorized.
        multiply_adds: Cost of the layer with that choice.
    """

    rank: int
    multiply_adds: int


class LayerSample(NamedTuple):
    """Holds the activations of one layer on one batch.

    Attributes:
        inputs: The layer's inputs, or None if the model does not compute them.
        output_gradients: Gradient of a scalar function of the model's outputs with respect to the
            layer's outputs, or None.
    """

    inputs: Any
    output_gradients: Any


def list_rank_options(full_cost: int, cost_per_rank: int, num_filters: int) -> list[RankOption]:
    """Lists a layer's candidate ranks with their costs, starting with the unfactorized layer.

    Args:
        full_cost: Multiply-adds of the unfactorized layer.
        cost_per_rank: Multiply-adds of the projection and the model layer at rank 1.
        num_filters: Number of filters of the layer. If it is at least 32, the ranks from 32 are
            multiples of 8.
    """
    options = [RankOption(0, full_cost)]
    for rank in range(1, math.ceil(full_cost / cost_per_rank)):
        if min(rank, num_filters) < MIN_ALIGNED_SIZE or rank % RANK_MULTIPLE == 0:
            options.append(RankOption(rank, rank * cost_per_rank))
    return options


def compute_budget(
    options: Mapping[str, Sequence[RankOption]],
    total_cost: int,
    compute: float,
    model_name: str = "the selected layers of this model",
) -> float:
    """Returns the multiply-adds that the fraction `compute` leaves for the layers in `options`.

    Args:
        options: The result of `list_rank_options`, by layer name.
        total_cost: Multiply-adds of the unfactorized model, including the layers in `options`.
        compute: Maximum fraction of `total_cost`.
        model_name: Name of the model in the error message.

    Raises:
        ValueError: If the cheapest options exceed the budget.
    """
    fixed_cost = total_cost - sum(choices[0].multiply_adds for choices in options.values())
    min_cost = fixed_cost
    for choices in options.values():
        min_cost += min(option.multiply_adds for option in choices)
    if min_cost > compute * total_cost:
        min_compute = math.ceil(1000 * min_cost / total_cost) / 1000
        raise ValueError(f"compute must be >= {min_compute} for {model_name}, got {compute}.")
    return compute * total_cost - fixed_cost


def select_options(
    options: Mapping[str, Sequence[RankOption]],
    losses: Mapping[str, Sequence[float]],
    budget: float,
) -> dict[str, int]:
    """Selects the options with the lowest total loss within `budget`, by Lagrangian relaxation.

    Each layer minimizes `loss + multiplier * multiply_adds` independently. Bisection finds the
    smallest multiplier at which the total fits the budget.

    Args:
        options: The options of each layer.
        losses: The loss of each of those options.
        budget: Maximum sum of the multiply-adds.

    Returns:
        The index of the selected option, by layer name.
    """
    costs = {name: np.array([option.multiply_adds for option in options[name]]) for name in options}

    def select_option(name: str, multiplier: float) -> int:
        return int(np.argmin(multiplier * costs[name] + losses[name]))

    lower_bound = 1e-60
    upper_bound = 1e30
    for _ in range(50):
        multiplier = math.sqrt(lower_bound * upper_bound)
        if sum(costs[name][select_option(name, multiplier)] for name in options) <= budget:
            upper_bound = multiplier
        else:
            lower_bound = multiplier
    return {name: select_option(name, upper_bound) for name in options}


def allocate_ranks(
    options: Mapping[str, Sequence[RankOption]], losses: Mapping[str, np.ndarray], budget: float
) -> dict[str, int]:
    """Calls `select_options` for layers whose loss depends on the rank alone.

    Args:
        options: The options of each layer.
        losses: The loss of each layer at each rank from 0, such as its residual variances. The last
            entry is that of the full rank.
        budget: Maximum sum of the multiply-adds.

    Returns:
        The rank by layer name, for the layers to factorize.
    """
    option_losses = {
        name: [losses[name][option.rank or -1] for option in options[name]] for name in options
    }
    indices = select_options(options, option_losses, budget)
    ranks = {name: options[name][index].rank for name, index in indices.items()}
    return {name: rank for name, rank in ranks.items() if rank}


def compute_layer_samples(scalar_fn: Callable[[LayerHook], jax.Array]) -> dict[str, LayerSample]:
    """Computes the inputs and the output gradients of a model's layers. It can be jitted.

    Args:
        scalar_fn: Runs the model and returns a scalar, such as a randomly weighted sum of its
            outputs. It passes each layer's outputs through its argument, once for each name and
            outside any `scan` or `vmap`.

    Returns:
        The sample of each layer, by the name that the hook received.
    """

    def compute_scalar(perturbations: dict[str, jax.Array]) -> tuple[jax.Array, Any]:
        activations = {}

        def perturb_outputs(name: str, inputs: Any, outputs: jax.Array) -> jax.Array:
            activations[name] = (inputs, outputs)
            return outputs + perturbations.get(name, 0)

        return scalar_fn(perturb_outputs), activations

    # The gradient with respect to a zero perturbation is that with respect to the outputs.
    _, shapes = jax.eval_shape(compute_scalar, {})
    zeros = {name: jnp.zeros_like(outputs) for name, (_, outputs) in shapes.items()}
    gradients, activations = jax.grad(compute_scalar, has_aux=True)(zeros)
    return {name: LayerSample(inputs, gradients[name]) for name, (inputs, _) in activations.items()}


def sample_output_gradients(
    output_gradients: np.ndarray, max_samples: int, seed: int, num_columns: int = 1, stride: int = 1
) -> np.ndarray:
    """Samples the `gradients` of `PrincipalComponents` from those of a layer's outputs.

    A separable factorization approximates the partial sums of the kernel's columns. At one input
    position, these contribute to `num_columns` adjacent outputs.

    Args:
        output_gradients: Gradients (batch, positions..., C) with respect to the layer's outputs.
        max_samples: Maximum number of samples.
        seed: Random seed of the sampled positions.
        num_columns: Width of the kernel if the factorization is separable, and otherwise 1.
        stride: Stride along that axis if the factorization is separable, and otherwise 1.

    Returns:
        An array (samples, num_columns * C).
    """
    _, *positions, channels = output_gradients.shape
    width = positions[-1] if positions else 1
    rows = output_gradients.reshape(-1, width, channels)
    dilated = np.zeros((len(rows), width * stride, channels), rows.dtype)
    dilated[:, ::stride] = rows
    samples = sample_patches(dilated, (num_columns,), max_samples, seed)
    samples = samples.reshape(-1, num_columns, channels)[:, ::-1]
    return samples.reshape(-1, num_columns * channels)

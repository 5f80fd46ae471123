"""Times `hopejax.stiefel` against PyTorch libraries that keep weights orthonormal.

    pip install torch pogo-torch geoopt
    python benchmarks/stiefel.py

Each library takes optimizer steps on given gradients from the same orthonormal weights, in
interleaved rounds. A cell has the median step time, and the final largest entry of UᵀU - I.
"""

import argparse
import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import optax
import pogo.base
import torch
from methods import compute_gram_error
from reporting import print_header, print_row, wait_for_idle_threads
from torch.nn.utils import parametrizations
from transform import SINGLE_BLOCK, list_resnet50_shapes

import hopejax

# Stacks (K, D, M), which is the fastest layout for every library.
TREES = {
    "Single-HOPE-Block's 3 kernels": [(1, np.prod(s[:-1]), s[-1]) for s in SINGLE_BLOCK],
    "ResNet-50's 53": [(1, np.prod(s[:-1]), s[-1]) for s in list_resnet50_shapes()],
    "1,000 matrices of 32 x 16": [(1000, 32, 16)],
}
# With unit-norm filter gradients, SGD rotates a filter by about 0.005 radians per step.
LEARNING_RATE = 0.001
MOMENTUM = 0.9
ROUND_COUNT = 7
ROUND_SECONDS = 0.3
MAX_GRAM_ERROR = 1e-5
MAX_SECONDS = 10  # total step time after which a library skips its rounds
Arrays = list[np.ndarray]


class Implementation(NamedTuple):
    step_fn: Callable[[int], object]  # takes the index of the gradients
    get_weights: Callable[[], Arrays]


def transpose_if_wide(matrices: np.ndarray) -> np.ndarray:
    return matrices if matrices.shape[1] >= matrices.shape[2] else matrices.mT


def compute_max_error(weights: Arrays) -> float:
    return max(compute_gram_error(transpose_if_wide(np.asarray(x))) for x in weights)


def create_hopejax_optimizer(
    initial_weights: Arrays, gradients: list[Arrays], adam: bool
) -> Implementation:
    inner = optax.adam(LEARNING_RATE) if adam else optax.sgd(LEARNING_RATE, MOMENTUM)
    tx = hopejax.stiefel(inner, ".", axes=hopejax.KernelAxes(stack=0))
    params, on_device = jax.device_put(([x.copy() for x in initial_weights], gradients))
    carry = [params, tx.init(params)]

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(params: Arrays, state: optax.OptState, grads: Arrays) -> tuple:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def run_step(index: int) -> None:
        carry[:] = jax.block_until_ready(update(*carry, on_device[index]))

    return Implementation(run_step, lambda: carry[0])


def convert_to_tensors(arrays: Arrays, rows: bool = False) -> list[torch.Tensor]:
    return [
        torch.tensor(
            np.ascontiguousarray(transpose_if_wide(x).mT if rows else transpose_if_wide(x))
        )
        for x in arrays
    ]


def wrap_torch_optimizer(
    optimizer: torch.optim.Optimizer, gradients: list[list[torch.Tensor]]
) -> Implementation:
    (group,) = optimizer.param_groups

    def run_step(index: int) -> None:
        for parameter, gradient in zip(group["params"], gradients[index], strict=True):
            parameter.grad = gradient
        optimizer.step()

    return Implementation(run_step, lambda: [x.detach().numpy() for x in group["params"]])


def create_pogo_optimizer(
    initial_weights: Arrays, gradients: list[Arrays], adam: bool
) -> Implementation:
    """Creates POGO, whose Adam has one scale per matrix and so takes much smaller steps."""
    inner = pogo.base.VectorAdam() if adam else pogo.base.SGD(MOMENTUM)
    parameters = list(map(torch.nn.Parameter, convert_to_tensors(initial_weights, rows=True)))
    return wrap_torch_optimizer(
        pogo.POGO(parameters, inner, LEARNING_RATE),
        [convert_to_tensors(g, rows=True) for g in gradients],
    )


def create_geoopt_optimizer(
    initial_weights: Arrays, gradients: list[Arrays], adam: bool
) -> Implementation:
    """Creates geoopt with the Euclidean metric, since the canonical one solves a D x D system."""
    import geoopt  # It requires torch.jit.script, which torch 2.16 lacks.

    parameters = [
        geoopt.ManifoldParameter(x, geoopt.EuclideanStiefel())
        for x in convert_to_tensors(initial_weights)
    ]
    sgd = functools.partial(geoopt.optim.RiemannianSGD, momentum=MOMENTUM)
    optimizer = (geoopt.optim.RiemannianAdam if adam else sgd)(parameters, LEARNING_RATE)
    return wrap_torch_optimizer(optimizer, list(map(convert_to_tensors, gradients)))


def create_parametrized_optimizer(
    initial_weights: Arrays, gradients: list[Arrays], adam: bool
) -> Implementation:
    """Creates PyTorch's fastest parametrization, Cayley, with `initial_weights` as its input."""
    layers, on_device = torch.nn.ModuleList(), list(map(convert_to_tensors, gradients))
    for weight in convert_to_tensors(initial_weights):
        layers.append(torch.nn.Module())
        layers[-1].weight = torch.nn.Parameter(weight)
        parametrizations.orthogonal(layers[-1], "weight", "cayley", use_trivialization=False)
    sgd = functools.partial(torch.optim.SGD, momentum=MOMENTUM)
    optimizer = (torch.optim.Adam if adam else sgd)(layers.parameters(), LEARNING_RATE)

    def run_step(index: int) -> None:
        optimizer.zero_grad()
        torch.autograd.backward([layer.weight for layer in layers], on_device[index])
        optimizer.step()

    return Implementation(run_step, lambda: [layer.weight.detach().numpy() for layer in layers])


IMPLEMENTATIONS = {
    "hopejax": create_hopejax_optimizer,
    "pogo-torch": create_pogo_optimizer,
    "geoopt": create_geoopt_optimizer,
    "orthogonal": create_parametrized_optimizer,
}


def run_round(implementation: Implementation, gradient_count: int, step_times: list[float]) -> None:
    wait_for_idle_threads()
    deadline = time.perf_counter() + ROUND_SECONDS
    while time.perf_counter() < deadline:
        start_time = time.perf_counter()
        implementation.step_fn(len(step_times) % gradient_count)
        step_times.append(time.perf_counter() - start_time)


def compare_optimizers(
    title: str, shapes: list[tuple[int, ...]], adam: bool, names: list[str]
) -> None:
    rng = np.random.default_rng(0)

    def sample_arrays() -> Arrays:
        return [rng.standard_normal(s, "float32") / np.float32(max(s[1:]) ** 0.5) for s in shapes]

    initial_weights = jax.device_get(
        hopejax.orthonormalize(sample_arrays(), ".", axes=hopejax.KernelAxes(stack=0))
    )
    gradients = [sample_arrays() for _ in range(4)]
    implementations = {
        name: IMPLEMENTATIONS[name](initial_weights, gradients, adam) for name in names
    }
    times: dict[str, list[float]] = {name: [] for name in names}
    implementations["hopejax"].step_fn(-1)  # compiles
    for _ in range(ROUND_COUNT):
        for name in (name for name in names if sum(times[name]) < MAX_SECONDS):
            implementation = implementations[name]
            run_round(implementation, len(gradients), times[name])
    medians = {name: 1000 * statistics.median(times[name]) for name in names}
    errors = {
        name: compute_max_error(implementation.get_weights())
        for name, implementation in implementations.items()
    }
    best = min(
        (medians[name] for name in names[1:] if errors[name] < MAX_GRAM_ERROR), default=np.nan
    )
    digits = {name: 2 if medians[name] < 100 else 0 for name in names}
    cells = [f"{medians[n]:,.{digits[n]}f} ms, {errors[n]:.0e}" for n in names]
    optimizer_name = "Adam" if adam else "SGD"
    print_row(title, optimizer_name, *cells, f"{best / medians['hopejax']:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peers", nargs="*", choices=[*IMPLEMENTATIONS][1:], default=[*IMPLEMENTATIONS][1:]
    )
    names = ["hopejax", *parser.parse_args().peers]
    print(f"jax {jax.__version__}, torch {torch.__version__}, {os.cpu_count()} cores")
    print_header("kernels", "optimizer", *names, "speedup")
    for title, shapes in TREES.items():
        for adam in (False, True):
            compare_optimizers(title, shapes, adam, names)


if __name__ == "__main__":
    main()

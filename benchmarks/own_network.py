"""Times training on custom networks: hopejax's trainer, a Flax loop, and PyTorch.

    python benchmarks/own_network.py [NETWORK...] [--skip CASE...]

All take AdamW steps in float32 without the constraint, in interleaved rounds. PyTorch is skipped if
it is not installed. The speeds are medians in images/s, and each ratio is the median over the
rounds against the faster of eager and compiled PyTorch.
"""

import argparse
import functools
import importlib.util
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import flax_networks
import jax
import numpy as np
import optax
from reporting import time_call

import hopejax
from hopejax import ops, recipes
from hopejax.data import from_arrays
from hopejax.training import compilation_cache
from hopejax.training.setup import create_training_setup
from hopejax.training.throughput import StepBenchmark

CLASS_COUNT = 10
ROUND_SECONDS = 0.5


class Network(NamedTuple):
    class_name: str  # In flax_networks.py and torch_networks.py.
    arguments: dict[str, Any]
    batch_size: int = 64
    image_size: int = 32


RESNET18 = {"widths": (64, 128, 256, 512), "depth": 2}
NETWORKS = {
    "vgg": Network("Vgg", {"widths": (32, 64, 128)}),
    "resnet18": Network("ResNet", RESNET18),
    "resnet18_128px": Network("ResNet", RESNET18 | {"has_imagenet_stem": True}, 32, 128),
    "resnet20": Network("ResNet", {"widths": (16, 32, 64), "depth": 3}),
    "mobilenet": Network("MobileNet", {"widths": (32, 64, 128, 128, 256, 256, 512, 512, 512)}),
    "transformer": Network("Transformer", {"size": 192, "depth": 6}),
    "small_transformer": Network("Transformer", {"size": 64, "depth": 2}),
}


def create_trainer_step(factory: Any, pixels: np.ndarray, labels: np.ndarray) -> Callable[[], Any]:
    train_pixels = np.random.default_rng(1).integers(0, 256, (50, *pixels.shape), np.uint8)
    data = from_arrays((np.concatenate(train_pixels), np.tile(labels, 50)), (pixels, labels))
    config = recipes.fast(variant="lin", optimizer="adamw", learning_rate=1e-3, augment=False)
    config.batch_size = len(pixels)
    config.image_size = pixels.shape[1]
    trainer = StepBenchmark(create_training_setup(config, data, factory))
    return functools.partial(trainer.measure_throughput, 0, 1)


def create_flax_step(
    model: nn.Module, apply_fn: Any, pixels: np.ndarray, labels: np.ndarray
) -> Callable[[], Any]:
    images = np.float32(pixels / 255)
    collections = jax.jit(model.init, static_argnums=2)(jax.random.key(0), images, True)
    optimizer = optax.adamw(1e-3)
    params = collections.pop("params")

    @functools.partial(jax.jit, donate_argnums=0)
    def train_step(state: Any, images: jax.Array, labels: jax.Array) -> Any:
        def compute_loss(params: Any) -> Any:
            variables = state[1] | {"params": params}
            logits, updated = apply_fn(variables, images, True, mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), updated

        grads, collections = jax.grad(compute_loss, has_aux=True)(state[0])
        updates, moments = optimizer.update(grads, state[2], state[0])
        return optax.apply_updates(state[0], updates), collections, moments

    state = [params, collections, optimizer.init(params)]

    def run_step() -> None:
        state[:] = jax.block_until_ready(train_step(tuple(state), images, labels))

    return run_step


def create_torch_step(
    network: Network, is_compiled: bool, pixels: np.ndarray, labels: np.ndarray
) -> Callable[[], Any]:
    import torch
    import torch_networks

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = getattr(torch_networks, network.class_name)(CLASS_COUNT, **network.arguments)
    model = model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    forward_fn = torch.compile(model) if is_compiled else model
    x = torch.tensor(pixels, device=device).permute(0, 3, 1, 2) / 255
    y = torch.tensor(labels, device=device)

    def run_step() -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(forward_fn(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return run_step


def time_steps(run_step: Callable[[], Any]) -> list[float]:
    seconds: list[float] = []
    while sum(seconds) < ROUND_SECONDS:
        seconds.append(time_call(run_step))
    return seconds


def measure_steps_per_second(run_step: Callable[[], Any]) -> float:
    # The cases share a heap, so the first steps after another case's have page faults.
    time_steps(run_step)
    return 1 / statistics.median(time_steps(run_step))


def create_steps(network: Network, skipped_cases: list[str]) -> dict[str, Callable[[], Any]]:
    shape = (network.batch_size, network.image_size, network.image_size, 3)
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    labels = np.arange(network.batch_size) % CLASS_COUNT
    factory = functools.partial(getattr(flax_networks, network.class_name), **network.arguments)
    model = factory(CLASS_COUNT)
    optimized_fn = hopejax.optimize_for_cpu(model.apply)
    cases = {
        "trainer": functools.partial(create_trainer_step, factory),
        "optimized": functools.partial(create_flax_step, model, optimized_fn),
        "flax": functools.partial(create_flax_step, model, model.apply),
    }
    if importlib.util.find_spec("torch"):
        cases["torch_eager"] = functools.partial(create_torch_step, network, False)
        cases["torch_compiled"] = functools.partial(create_torch_step, network, True)
    return {name: cases[name](pixels, labels) for name in cases if name not in skipped_cases}


def print_comparison(
    network: Network, steps: dict[str, Callable[[], Any]], round_count: int
) -> None:
    rounds = [
        {name: measure_steps_per_second(run_step) for name, run_step in steps.items()}
        for _ in range(round_count)
    ]
    medians = {name: statistics.median(speeds[name] for speeds in rounds) for name in steps}
    torch_names = [name for name in steps if name.startswith("torch")]
    peer = max(torch_names or steps, key=medians.__getitem__)
    for name, median in medians.items():
        ratios = [speeds[name] / speeds[peer] for speeds in rounds]
        print(
            f"  {name:15} {median * network.batch_size:7,.0f} images/s, "
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) of {peer}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", choices=NETWORKS, help="Default: all.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--skip", nargs="+", default=[], help="Names of cases to leave out.")
    parser.add_argument(
        "--default-allocator",
        action="store_true",
        help="Do not call keep_freed_memory, which the command does and which benefits all cases.",
    )
    options = parser.parse_args()
    if not options.default_allocator:
        ops.keep_freed_memory()
    compilation_cache.enable_compilation_cache()
    for name in options.networks or NETWORKS:
        print(name)
        print_comparison(NETWORKS[name], create_steps(NETWORKS[name], options.skip), options.rounds)


if __name__ == "__main__":
    main()

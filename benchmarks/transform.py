"""Times `hopejax.hope` against `jax.grad` of a naive penalty that is added to the loss.

    python benchmarks/transform.py

Each implementation is one jitted SGD step on given gradients, so the times are what HOPE adds to a
training step. The import time is measured too.
"""

import functools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from reporting import print_header, print_row, time_call

import hopejax

Shapes = list[tuple[int, ...]]
Tree = dict[str, jax.Array]
BETA = 0.0015
LEARNING_RATE = 0.05
ROUND_COUNT = 7


def list_resnet50_shapes() -> Shapes:
    """Returns the shapes of the 53 convolution kernels of ResNet-50."""
    shapes: Shapes = [(7, 7, 3, 64)]
    channels = 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        shapes.append((1, 1, channels, 4 * width))
        for _ in range(blocks):
            shapes += [(1, 1, channels, width), (3, 3, width, width), (1, 1, width, 4 * width)]
            channels = 4 * width
    return shapes


SINGLE_BLOCK: Shapes = [(3, 3, 3, 20), (3, 3, 64, 48), (2, 2, 64, 128)]
MULTI_BLOCKS: Shapes = [
    *SINGLE_BLOCK,
    *[(3, 3, 128, 128), (2, 2, 128, 256)],
    *[(3, 3, 256, 256), (3, 3, 256, 256), (2, 2, 256, 512)],
    *[(3, 3, 512, 512), (3, 3, 512, 512), (2, 2, 512, 512)] * 2,
]
TREES = {
    "Single-HOPE-Block": SINGLE_BLOCK,
    "Multi-HOPE-Blocks": MULTI_BLOCKS,
    "ResNet-50, 3 x 3 kernels": [shape for shape in list_resnet50_shapes() if shape[0] == 3],
    "ResNet-50, all kernels": list_resnet50_shapes(),
}


def normalize_columns(kernel: jax.Array) -> jax.Array:
    matrix = kernel.reshape(-1, kernel.shape[-1])
    return matrix / jnp.linalg.norm(matrix, axis=0)


def compute_naive_penalty(params: Tree) -> jax.Array:
    matrices = [kernel.reshape(-1, kernel.shape[-1]) for kernel in params.values()]
    units = [normalize_columns(u.T if u.shape[1] > u.shape[0] else u) for u in matrices]
    return jnp.stack([jnp.abs(jnp.triu(unit.T @ unit, 1)).sum() for unit in units]).sum()


def apply_naive_step(params: Tree, grads: Tree) -> Tree:
    penalty_grads = jax.grad(compute_naive_penalty)(params)
    updated = jax.tree.map(
        lambda u, g, p: u - LEARNING_RATE * (g + BETA * p), params, grads, penalty_grads
    )
    norms = {
        path: jnp.linalg.norm(u.reshape(-1, u.shape[-1]), axis=0) for path, u in params.items()
    }
    return {
        path: (normalize_columns(u) * norms[path]).reshape(u.shape) for path, u in updated.items()
    }


def apply_optax_step(tx: optax.GradientTransformation, params: Tree, grads: Tree) -> optax.Params:
    return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])


IMPLEMENTATIONS: dict[str, Callable[[Tree, Tree], optax.Params]] = {
    "SGD alone": functools.partial(apply_optax_step, optax.sgd(LEARNING_RATE)),
    "jax.grad": apply_naive_step,
    "hopejax": functools.partial(
        apply_optax_step, hopejax.hope(optax.sgd(LEARNING_RATE), BETA, "kernel")
    ),
}


def compare_steps(title: str, shapes: Shapes) -> None:
    rng = np.random.default_rng(0)
    params, grads = (
        {f"{i}/kernel": jnp.float32(rng.normal(0, size, s)) for i, s in enumerate(shapes)}
        for size in (0.03, 0.001)
    )
    steps, compile_times = {}, {}
    for name, step in IMPLEMENTATIONS.items():
        jax.clear_caches()
        start = time.perf_counter()
        steps[name] = jax.jit(step).lower(params, grads).compile()
        compile_times[name] = time.perf_counter() - start
    results = {name: step(params, grads) for name, step in steps.items()}
    distance = optax.tree.norm(optax.tree.sub(results["hopejax"], results["jax.grad"]))
    # Rounding flips the sign of a few tiny cosines; leaving the penalty out would fail this.
    if not distance < 0.3 * LEARNING_RATE * BETA * optax.tree.norm(results["jax.grad"]):
        raise SystemExit(
            f"{title}: expected hopejax and jax.grad to agree, got a distance of {distance}."
        )
    rounds = [
        {n: time_call(s, params, grads) for n, s in steps.items()} for _ in range(ROUND_COUNT)
    ]
    cells = [
        f"{compile_times[name]:.2f} s, {1000 * statistics.median(r[name] for r in rounds):.2f} ms"
        for name in steps
    ]
    print_row(title, len(shapes), *cells)


def measure_import_seconds() -> float:
    code = "import flax.linen, optax, time; t = time.time(); from hopejax import *"
    code += "; print(time.time() - t)"
    runs = [subprocess.check_output([sys.executable, "-c", code]) for _ in range(3)]
    return statistics.median(map(float, runs))


def main() -> None:
    print(f"jax {jax.__version__}, {jax.devices()[0].device_kind}, {os.cpu_count()} cores")
    print("Each cell: tracing and compilation, then the median step.")
    print_header("tree", "kernels", *IMPLEMENTATIONS)
    jax.jit(jnp.matmul)(np.eye(64), np.eye(64))  # Excludes the compiler's start-up.
    for title, shapes in TREES.items():
        compare_steps(title, shapes)
    print(f"\nimport hopejax, after Flax and optax: {measure_import_seconds():.3f} s")


if __name__ == "__main__":
    main()

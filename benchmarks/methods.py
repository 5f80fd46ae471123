"""Compares the orthogonality methods by their cost and by the orthogonality that they reach.

    python benchmarks/methods.py

Each trains the same small network on the bundled Fashion-MNIST subset, constraining one
convolution. A penalty gets the lowest beta that reduces its value to a twentieth of that of
unconstrained training. A second table runs `stiefel` for 10,000 steps on a known covariance.
"""

import functools
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from reporting import print_header, print_row, time_call
from transform import SINGLE_BLOCK, TREES

import hopejax
from hopejax.data import open_dataset

STEP_COUNT = 400
BATCH_SIZE = 64
SEED_COUNT = 3
BETAS = (0.001, 0.01, 0.1, 1.0)
MASK = "constrained/kernel"
STRIDES = 2
PENALTIES = {
    "orthogonal_penalty": hopejax.orthogonal_penalty,
    "soft_orthogonality": hopejax.soft_orthogonality,
    "mutual_coherence": hopejax.mutual_coherence,
    "srip": hopejax.srip,
    "OperatorPenalty": hopejax.OperatorPenalty(STRIDES),
}
METHODS = ("none", *PENALTIES, "stiefel")


def constrain_optimizer(
    method: str, optimizer: Any, beta: Any, mask: str
) -> optax.GradientTransformation:
    if method not in PENALTIES:
        return hopejax.stiefel(optimizer, mask) if method == "stiefel" else optimizer
    # Cosines do not depend on the filter norms. The other penalties constrain the norms too.
    preserves_norms = method in ("orthogonal_penalty", "mutual_coherence")
    return hopejax.hope(optimizer, beta, mask, penalty=PENALTIES[method], normalize=preserves_norms)


class Network(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(nn.LayerNorm()(nn.Conv(16, (3, 3), 2)(x)))
        x = nn.Conv(32, (3, 3), STRIDES, use_bias=False, name="constrained")(x)
        x = nn.relu(nn.LayerNorm()(nn.Conv(32, (1, 1))(x)))
        return nn.Dense(10)(x.reshape(len(x), -1))


def train_network(method: str, data: Any, beta: float, seed: int) -> tuple[jax.Array, jax.Array]:
    """Returns the validation error in percent, and the constrained kernel."""
    (images, labels), (validation_images, validation_labels) = data
    learning_rate = optax.warmup_cosine_decay_schedule(0, 0.02, STEP_COUNT // 10, STEP_COUNT)
    tx = constrain_optimizer(method, optax.sgd(learning_rate, 0.9), beta, MASK)
    apply = Network().apply

    def compute_loss(params: Any, indices: jax.Array) -> jax.Array:
        logits: Any = apply(params, images[indices])
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[indices]).mean()

    def run_step(carry: Any, indices: jax.Array) -> tuple[Any, None]:
        updates, state = tx.update(jax.grad(compute_loss)(carry[0], indices), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    init_key, batch_key = jax.random.split(jax.random.key(seed))
    params = Network().init(init_key, images[:1])
    params = hopejax.orthonormalize(params, MASK) if method == "stiefel" else params
    batches = jax.random.randint(batch_key, (STEP_COUNT, BATCH_SIZE), 0, len(images))
    (params, _), _ = jax.lax.scan(run_step, (params, tx.init(params)), batches)
    error = 100 * (apply(params, validation_images).argmax(axis=1) != validation_labels).mean()
    return error, params["params"]["constrained"]["kernel"]


def compute_gram_error(kernels: Any) -> float:
    """Returns the largest absolute entry of UᵀU - I over the stack `kernels` (K, ..., M)."""
    u = np.asarray(kernels, np.float64).reshape(len(kernels), -1, kernels.shape[-1])
    return np.abs(u.mT @ u - np.eye(u.shape[2])).max()


def measure_update_milliseconds(method: str, shapes: list[tuple[int, ...]]) -> float:
    rng = np.random.default_rng(0)
    grads = {f"{i}": jnp.float32(rng.normal(0, 0.01, shape)) for i, shape in enumerate(shapes)}
    params = hopejax.orthonormalize(jax.tree.map(lambda x: x[::-1], grads), ".")
    tx = constrain_optimizer(method, optax.sgd(0.001, 0.9), 0.01, ".")

    @jax.jit
    def run_step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    arguments = params, tx.init(params), grads
    time_call(run_step, *arguments)
    repeats = int(np.clip(1 / time_call(run_step, *arguments), 5, 500))
    return 1000 * statistics.median(time_call(run_step, *arguments) for _ in range(repeats))


def compare_methods() -> None:
    dataset = open_dataset("fashion_mnist_subset", image_size=28, validation=0.2)
    splits: Any = dataset.train, dataset.test
    data = jax.device_put([(x.images / np.float32(127.5) - 1, x.labels) for x in splits])
    runs = {method: jax.jit(functools.partial(train_network, method)) for method in METHODS}
    _, unconstrained_kernel = runs["none"](data, 0.0, 0)

    def find_lowest_beta(method: str) -> float:
        penalty = PENALTIES[method]
        sufficient_betas = (
            b
            for b in BETAS
            if penalty(runs[method](data, b, 0)[1]) < penalty(unconstrained_kernel) / 20
        )
        return next(sufficient_betas, BETAS[-1])

    print_header("method", "beta", "cos", "UᵀU - I", "operator", "error", "small, ms", "large, ms")
    for method in METHODS:
        beta = find_lowest_beta(method) if method in PENALTIES else 0.0
        results = [runs[method](data, beta, seed) for seed in range(SEED_COUNT)]
        errors, kernels = map(np.array, zip(*results, strict=True))
        trees = SINGLE_BLOCK, TREES["ResNet-50, 3 x 3 kernels"]
        print_row(
            method,
            f"{beta:g}",
            f"{max(map(hopejax.mutual_coherence, kernels)):.1g}",
            f"{compute_gram_error(kernels):.1g}",
            f"{max(map(PENALTIES['OperatorPenalty'], kernels)):.2g}",
            f"{errors.mean():.1f} ± {errors.std(ddof=1):.1f}",
            *(f"{measure_update_milliseconds(method, shapes):.3g}" for shapes in trees),
        )


def find_subspace(
    optimizer: Callable, learning_rate: float, shape: tuple[int, int], samples: int | None
) -> tuple[float, float]:
    """Returns the largest Gram error, sampled every 100 steps, and the final variance ratio."""
    dimensions, filters = shape
    steps = 10_000
    rng = np.random.default_rng(0)
    variances = 1 / np.arange(1, dimensions + 1) ** 0.5
    rotation = np.linalg.qr(rng.standard_normal((dimensions, dimensions)))[0]
    mixing = np.float32(np.sqrt(variances)[:, None] * rotation)
    covariance = jnp.asarray(mixing.T @ mixing)
    tx = hopejax.stiefel(optimizer(optax.linear_schedule(learning_rate, 0, steps)), True)

    def run_step(carry: Any, key: jax.Array) -> tuple[Any, None]:
        gradient = -2 * covariance @ carry[0]
        if samples:
            batch = jax.random.normal(key, (samples, dimensions)) @ mixing
            gradient = -2 * batch.T @ (batch @ carry[0]) / samples
        updates, state = tx.update(gradient, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    def run_100_steps(carry: Any, keys: jax.Array) -> tuple[Any, jax.Array]:
        carry, _ = jax.lax.scan(run_step, carry, keys)
        return carry, carry[0]

    start = hopejax.orthonormalize(rng.standard_normal(shape, "float32"), True)
    keys = jax.random.split(jax.random.key(0), (steps // 100, 100))
    _, kernels = jax.lax.scan(run_100_steps, (start, tx.init(start)), keys)
    retained_variance = np.square(mixing @ np.asarray(kernels[-1], np.float64)).sum()
    return compute_gram_error(kernels), retained_variance / variances[:filters].sum()


def check_stiefel() -> None:
    optimizers = {
        "SGD": (optax.sgd, 0.1),
        "Adam": (optax.adam, 0.003),
        "Muon": (optax.contrib.muon, 0.01),
    }
    print_header(
        "kernel",
        "gradient",
        *(f"{name} from {learning_rate}" for name, (_, learning_rate) in optimizers.items()),
    )
    for shape, samples in itertools.product(((576, 48), (256, 128)), (None, 128)):
        results = (find_subspace(*optimizer, shape, samples) for optimizer in optimizers.values())
        cells = (f"{error:.0e}, {ratio:.3%}" for error, ratio in results)
        print_row("{} x {}".format(*shape), f"of {samples} samples" if samples else "exact", *cells)


if __name__ == "__main__":
    print(f"jax {jax.__version__}, {jax.devices()[0].device_kind}")
    compare_methods()
    check_stiefel()

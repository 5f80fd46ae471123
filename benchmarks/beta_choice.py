"""Measures the effect of beta and of the mask on a small network, under three optimizers.

    python benchmarks/beta_choice.py

The network is dense and the data is the bundled Fashion-MNIST subset. Errors are on a held-out
fifth of its training images, so the test images do not influence the recommendation.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from reporting import print_header, print_row

import hopejax
from hopejax.data import ArraySplit, Split, open_dataset

STEP_COUNT = 400
BATCH_SIZE = 100
SEED_COUNT = 3
BETAS = [0, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1]
LAYER_BETA = 1e-3
MASKS = {
    "the ReLU layers": "hidden.*/kernel",
    "the projection and the ReLU layers": "(projection|hidden.*)/kernel",
    "those and the classifier": "kernel",
}


def create_schedule(peak: float) -> optax.Schedule:
    return optax.warmup_cosine_decay_schedule(0, peak, STEP_COUNT // 10, STEP_COUNT)


OPTIMIZERS = {
    "SGD": optax.sgd(create_schedule(0.05), momentum=0.9),
    "AdamW": optax.adamw(create_schedule(0.003)),
    "Muon": optax.contrib.muon(create_schedule(0.02)),
}


class Network(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Dense(64, use_bias=False, name="projection")(x)
        for index in range(2):
            x = nn.relu(nn.LayerNorm()(nn.Dense(64, name=f"hidden_{index}")(x)))
        return nn.Dense(10, name="classifier")(x)


def flatten_split(split: Split) -> tuple[np.ndarray, np.ndarray]:
    assert isinstance(split, ArraySplit)
    return split.images.reshape(len(split.images), -1) / np.float32(127.5) - 1, split.labels


def train_network(
    optimizer: optax.GradientTransformation, mask: str | None, data: Any, beta: float, seed: int
) -> tuple[jax.Array, jax.Array]:
    """Returns the error in percent, and the mean |cos| of the `mask` kernels or the projection."""
    (images, labels), (validation_images, validation_labels) = data
    tx = hopejax.hope(optimizer, beta, mask) if mask else optimizer
    apply: Callable[..., Any] = Network().apply

    def compute_loss(params: Any, indices: jax.Array) -> jax.Array:
        logits = apply(params, images[indices])
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[indices]).mean()

    def train_step(carry: Any, indices: jax.Array) -> tuple[Any, None]:
        params, state = carry
        updates, state = tx.update(jax.grad(compute_loss)(params, indices), state, params)
        return (optax.apply_updates(params, updates), state), None

    init_key, batch_key = jax.random.split(jax.random.key(seed))
    params = Network().init(init_key, images[:1])
    batches = jax.random.randint(batch_key, (STEP_COUNT, BATCH_SIZE), 0, len(images))
    (params, _), _ = jax.lax.scan(train_step, (params, tx.init(params)), batches)
    report = hopejax.orthogonality_report(params, mask or "projection/kernel")
    error = 100 * (apply(params, validation_images).argmax(axis=1) != validation_labels).mean()
    return error, jnp.stack([stats.mean_cosine for stats in report.values()]).mean()


def main() -> None:
    dataset = open_dataset("fashion_mnist_subset", image_size=28, validation=0.2)
    data = jax.device_put((flatten_split(dataset.train), flatten_split(dataset.test)))

    @functools.cache
    def compile_training(name: str, mask: str | None) -> Callable[..., Any]:
        return jax.jit(functools.partial(train_network, OPTIMIZERS[name], mask))

    def format_result(name: str, mask: str | None, beta: float) -> str:
        runs = [compile_training(name, mask)(data, float(beta), seed) for seed in range(SEED_COUNT)]
        errors, cosines = np.array(runs).T
        return f"{errors.mean():.1f} ± {errors.std(ddof=1):.1f}, {cosines.mean():.2g}"

    print(f"jax {jax.__version__}; {len(data[0][1])} images to train, {len(data[1][1])} held out")
    print(f"Each cell: error in percent ± stddev over {SEED_COUNT} seeds, then mean |cos|.")
    print_header("beta", *OPTIMIZERS)
    print_row("no HOPE", *(format_result(name, None, 0) for name in OPTIMIZERS))
    for beta in BETAS:
        print_row(
            f"{beta:g}", *(format_result(name, "projection/kernel", beta) for name in OPTIMIZERS)
        )
    print_header("selected kernels", f"SGD, beta {LAYER_BETA:g}")
    for label, mask in MASKS.items():
        print_row(label, format_result("SGD", mask, LAYER_BETA))


if __name__ == "__main__":
    main()

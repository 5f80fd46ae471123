"""Times the unsupervised model against the same arithmetic in PyTorch.

    pip install torch
    python benchmarks/mixture.py

Both are interleaved in one process, on the bundled images. PyTorch gets the best of three batch
sizes, and its fit is the 1,000 steps alone, without the sampling, initialization and threshold.
"""

import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch
from reporting import print_header, print_row, time_call, wait_for_idle_threads
from scipy.special import ive
from torch.nn import functional

import hopejax
from hopejax.data import open_dataset

ROUND_COUNT = 3
Comparison = tuple[str, Callable[[], Any], list[Callable[[], Any]]]


def compute_log_normalizer(kappa: torch.Tensor, dimensions: int) -> torch.Tensor:
    """Computes ln C(`kappa`) with SciPy, since PyTorch has no Bessel function of this order."""
    order, k = dimensions / 2 - 1, kappa.double().numpy()
    logs = order * np.log(k) - np.log(ive(order, k)) - k - dimensions / 2 * np.log(2 * np.pi)
    return torch.from_numpy(logs).float()


def fit_in_torch(vectors: torch.Tensor, basis: torch.Tensor, means: torch.Tensor) -> None:
    basis = basis.clone().requires_grad_()
    dimensions, count = means.shape
    sums = functional.normalize(means, dim=0) * 0.9 / count
    mixture_weights = torch.ones(count) / count
    adam = torch.optim.Adam([basis], 1e-3, fused=True)
    for _ in range(1000):
        mean = sums.norm(dim=0) / (mixture_weights + 1e-8)
        kappa = (mean * (dimensions - mean**2) / (1 - mean**2)).clamp(0.01, 2 * dimensions)
        kernel = functional.normalize(sums, dim=0) * kappa
        bias = (mixture_weights + 1e-8).log() + compute_log_normalizer(kappa, dimensions)
        batch = vectors[torch.randint(len(vectors), (1000,))]
        signal = batch @ basis
        z = functional.normalize(signal)
        posterior = torch.addmm(bias, z.detach(), kernel).softmax(1)
        noise = (batch - signal @ basis.T).square().sum(1).mean() / 0.2
        penalty = (basis.T @ basis).triu(1).abs().sum()
        adam.zero_grad()
        (noise - (z * (posterior @ kernel.T)).sum(1).mean() + 0.1 * penalty).backward()
        adam.step()
        with torch.no_grad():
            basis /= basis.norm(dim=0)
            sums.lerp_(z.T @ posterior / len(z), 0.05)
            mixture_weights.lerp_(posterior.mean(0), 0.05)


def extract_normalized_patches(images: torch.Tensor) -> torch.Tensor:
    patches = images[..., 0].unfold(1, 6, 1).unfold(2, 6, 1).flatten(3)
    return functional.normalize(patches - patches.mean(-1, keepdim=True), dim=-1)


def pool_features_in_torch(
    images: torch.Tensor, weights: list[torch.Tensor], size: int
) -> torch.Tensor:
    basis, means, bias = weights
    side = images.shape[1] - 5
    halves = torch.stack([torch.arange(side) < side - side // 2, torch.arange(side) >= side // 2])
    quadrants = torch.einsum("ay,bx->abyx", halves.float(), halves.float()).reshape(4, -1)
    signals = (
        extract_normalized_patches(part).flatten(1, 2) @ basis for part in images.split(size)
    )
    features = (functional.linear(signal, means.T, bias).relu_() for signal in signals)
    return torch.cat([(quadrants @ part).flatten(1) for part in features])


def compute_scores_in_torch(
    x: torch.Tensor, weights: list[torch.Tensor], size: int
) -> torch.Tensor:
    basis, means, bias = weights
    scores = []
    for part in map(functional.normalize, x.split(size)):
        signal = part @ basis
        noise = (part - signal @ basis.T).square().sum(1)
        scores.append(torch.addmm(bias, functional.normalize(signal), means).logsumexp(1) - noise)
    return torch.cat(scores)


def list_comparisons(
    images: np.ndarray, components: int, patch: tuple[int, int] | None
) -> Iterator[Comparison]:
    dimensions, inputs = (20, images) if patch else (100, images.reshape(len(images), -1))
    fit = functools.partial(
        hopejax.fit_mixture,
        inputs,
        components,
        dimensions,
        patch=patch,
        noise_variance=0.1,
        max_concentration=2 * dimensions,
    )
    start_time = time.perf_counter()
    model = jax.block_until_ready(fit())
    first = f"(the first call took {time.perf_counter() - start_time:.1f} s)"
    arrays = model.projection.reshape(-1, dimensions), model.means, model.bias
    weights, x = [torch.tensor(np.asarray(array)) for array in arrays], torch.tensor(inputs)
    vectors = (
        extract_normalized_patches(x[:750]).flatten(0, 2) if patch else functional.normalize(x)
    )
    title = f"{'6 x 6 patches' if patch else 'whole images'}, K = {components}"
    steps = functools.partial(fit_in_torch, vectors[vectors.norm(dim=1) > 0.9], *weights[:2])
    yield f"fit to {title} {first}", fit, [steps]
    if patch:
        torch_fns = [
            functools.partial(pool_features_in_torch, x[:2000], weights, n) for n in (1, 4, 16)
        ]
        jax_fn = functools.partial(model.pooled_features, inputs[:2000])
        np.testing.assert_allclose(
            np.median(np.abs(jax_fn() - torch_fns[1]().numpy())), 0, atol=1e-3
        )
        yield f"pooled features of 2,000 images, K = {components}", jax_fn, torch_fns
    else:
        torch_fns = [
            functools.partial(compute_scores_in_torch, x, weights, n) for n in (256, 1024, 8192)
        ]
        yield f"likelihood of {len(x):,} {title}", lambda: model.log_likelihood(inputs), torch_fns


def time_when_idle(function: Callable[[], Any]) -> float:
    wait_for_idle_threads()
    return time_call(function)


def main() -> None:
    images = open_dataset("fashion_mnist_subset", image_size=28).train.images.astype("f4")
    print(f"jax {jax.__version__}, torch {torch.__version__}, {os.cpu_count()} cores")
    print_header("task", "hopejax", "PyTorch", "speedup")
    for components, patch in [(50, (6, 6)), (1200, (6, 6)), (200, None)]:
        for title, jax_fn, torch_fns in list_comparisons(images, components, patch):
            rounds = [
                [time_when_idle(function) for function in (jax_fn, *torch_fns)]
                for _ in range(ROUND_COUNT)
            ]
            jax_seconds, *torch_times = map(statistics.median, zip(*rounds, strict=True))
            torch_seconds = min(torch_times)
            print_row(
                title,
                f"{jax_seconds:.3g} s",
                f"{torch_seconds:.3g} s",
                f"{torch_seconds / jax_seconds:.1f}",
            )


if __name__ == "__main__":
    main()

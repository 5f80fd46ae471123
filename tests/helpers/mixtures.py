"""Random HOPE mixtures, and SciPy references for their components."""

import numpy as np
from scipy import linalg, special, stats

from hopejax import HopeMixture


def normalize_rows(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def create_random_model(shape, dimensions, kappas, seed=0):
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.normal(size=(np.prod(shape), dimensions)))[0]
    means = normalize_rows(rng.normal(size=(len(kappas), dimensions))).T * kappas
    weights = rng.dirichlet(np.full(len(kappas), 20))
    fields = basis.reshape(*shape, dimensions), means, np.log(weights), 0.01, -6, 1
    return HopeMixture(*(np.asarray(field, np.float32) for field in fields))


def get_components(model):
    means = np.asarray(model.means, np.float64).T
    return [stats.vonmises_fisher(normalize_rows(mean), np.linalg.norm(mean)) for mean in means]


def sample_vectors(model, count, noise, seed=0):
    """Samples unit vectors from `model`, with residuals of standard deviation `noise`."""
    rng = np.random.default_rng(seed)
    basis = np.asarray(model.projection, np.float64)
    counts = rng.multinomial(count, special.softmax(model.log_weights.astype(np.float64)))
    parts = [
        component.rvs(size, random_state=rng)
        for component, size in zip(get_components(model), counts, strict=True)
    ]
    complement = linalg.null_space(basis.T)
    noises = noise * rng.normal(size=(count, complement.shape[1])) @ complement.T
    return normalize_rows(np.concatenate(parts) @ basis.T + noises)

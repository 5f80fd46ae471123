"""Float64 reference implementations of the paper's formulas, as loops over pairs of filters."""

import itertools

import numpy as np


def _get_filters(kernel):
    kernel = np.asarray(kernel).astype(np.float64)
    return list(kernel.reshape(-1, kernel.shape[-1]).T)


def compute_correlations(kernel):
    filters = _get_filters(kernel)
    norm = np.linalg.norm
    return np.array([[abs(u @ v) / norm(u) / norm(v) for v in filters] for u in filters])


def compute_penalty(kernel):
    return np.triu(compute_correlations(kernel), 1).sum()


def compute_gradient(kernel):
    """Computes the paper's Eq. 5, one pair of filters at a time."""
    filters = _get_filters(kernel)
    result = np.zeros_like(filters)
    for (i, u), (_, v) in itertools.permutations(enumerate(filters), 2):
        cosine = abs(u @ v) / np.linalg.norm(u) / np.linalg.norm(v)
        result[i] += cosine * (v / (u @ v) - u / (u @ u))
    return result.T.reshape(kernel.shape)

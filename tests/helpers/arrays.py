"""Seeded random arrays."""

import numpy as np
import pytest


def sample_normal(*shape, seed=0):
    """Returns a float32 standard normal array that depends only on `shape` and `seed`."""
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.fixture
def normal():
    """Returns a seeded sampler: each call of `normal(*shape)` gives a new float32 array."""
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32)

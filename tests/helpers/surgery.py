"""Assertions and inputs that the tests of model surgery share."""

import jax
import numpy as np

import hopejax


def create_inputs(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def fill_randomly(tree):
    """Replaces each array or shape in `tree` by random values, without compiling initializers."""
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(x.dtype), tree)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def assert_orthonormal(params, count):
    """Asserts that `params` has `count` projections, orthonormal along the default axes."""
    kernels = hopejax.core.axes.select_kernels(params, None, None)
    assert len(kernels) == count
    for kernel, axes in kernels.values():
        stack, _, _ = axes.partition_axes(kernel.shape)
        matrices = np.reshape(kernel, (-1, *axes.compute_matrix_shape(kernel.shape)))
        assert stack == tuple(range(len(stack)))
        assert np.abs(matrices.mT @ matrices - np.eye(kernel.shape[-1])).max() < 1e-5

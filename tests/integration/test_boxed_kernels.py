"""Tests that public functions accept a kernel inside an NNX Variable or a Linen box."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import hopejax
from hopejax import ops
from hopejax.analysis import dynamics, kernel_plots
from hopejax.penalty import PENALTIES
from tests.helpers import reference

IMAGES = np.random.default_rng(0).standard_normal((2, 4, 4, 3), np.float32)


FUNCTIONS = PENALTIES | {
    "gradient": hopejax.orthogonal_penalty_grad,
    "correlations": hopejax.filter_correlations,
    "split": lambda kernel: hopejax.split_kernel(kernel, rank=2),
    "signal": lambda kernel: hopejax.signal_stats(kernel, IMAGES),
    "collapse": lambda kernel: ops.collapse_kernels(kernel, kernel),
    "conv": lambda kernel: ops.conv(IMAGES, kernel),
    "collapsed_conv": lambda kernel: ops.collapsed_conv(IMAGES, kernel, kernel),
    "plot_correlations": kernel_plots.compute_off_diagonal_cosines,
    "plot_filters": lambda kernel: kernel_plots.plot_filters(kernel).axes[0].images[0].get_array(),
    "trace": lambda kernel: dynamics.trace_kernel(optax.identity(), kernel, 1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_with_boxed_kernel_matches_bare_array(name):
    kernel = jnp.asarray(np.random.default_rng(0).standard_normal((1, 1, 3, 3), np.float32))
    function = FUNCTIONS[name]
    expected = function(kernel)
    for boxed in (nnx.Param(kernel), nn.Partitioned(kernel, (None,) * 4)):
        jax.tree.map(np.testing.assert_array_equal, function(boxed), expected)


def test_penalty_of_nnx_param_has_the_reference_gradient():
    layer = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
    grads = nnx.grad(lambda layer: hopejax.orthogonal_penalty(layer.kernel))(layer)
    expected = reference.compute_gradient(np.asarray(layer.kernel[...]))
    np.testing.assert_allclose(grads["kernel"][...], expected, atol=1e-5)

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hopejax
from hopejax import ops
from tests.helpers.arrays import sample_normal
from tests.helpers.convolutions import (
    compute_reference_conv,
    compute_reference_conv_pair,
)

pytestmark = pytest.mark.slow


def test_conv_under_vmap_matches_reference_hessian_vector_product():
    x = sample_normal(3, 2, 6, 6, 8)
    kernel = sample_normal(3, 3, 8, 8)

    def compute_hvp(conv_fn):
        def compute_loss(kernel):
            return jnp.tanh(jax.vmap(conv_fn, (0, None))(x, kernel) / 9).sum()

        return jax.jit(lambda kernel: jax.jvp(jax.grad(compute_loss), [kernel], [kernel])[1])(
            kernel
        )

    np.testing.assert_allclose(
        compute_hvp(ops.conv), compute_hvp(compute_reference_conv), atol=1e-4
    )


def apply_hope_conv(x, projection, model):
    layer = hopejax.HopeConv(5, 8, model_kernel_size=(1, 1), use_bias=False)
    params = {"projection": {"projection_kernel": projection}, "model": {"kernel": model}}
    return layer.apply({"params": params}, x)


def compute_derivatives(conv_fn):
    """Differentiates `conv_fn` in forward mode, in reverse mode twice, and through `jax.vmap`."""

    @jax.jit
    def compute_arrays(x, projection, model):
        def compute_loss(x, projection):
            return jnp.tanh(conv_fn(x, projection, model)).sum()

        def compute_gradient_penalty(projection):
            return (jax.grad(compute_loss)(x, projection) ** 2).sum()

        def compute_batched_loss(projection):
            return jax.vmap(compute_loss, (1, None))(jnp.stack([x, -2 * x], 1), projection).sum()

        return (
            jax.jvp(conv_fn, (x, projection, model), (x[::-1], projection[::-1], model))[1],
            jax.jacfwd(lambda scales: compute_loss(x, projection * scales))(jnp.ones(8)),
            jax.grad(compute_gradient_penalty)(projection),
            jax.grad(compute_batched_loss)(projection),
        )

    return compute_arrays(
        sample_normal(2, 4, 8, 8), sample_normal(3, 3, 8, 8) / 8, sample_normal(1, 1, 8, 5)
    )


@pytest.fixture(scope="module")
def reference_derivatives():
    return compute_derivatives(compute_reference_conv_pair)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_hope_conv_in_both_autodiff_modes_matches_reference(platform, reference_derivatives):
    with ops.use_target_platform(platform):
        derivatives = compute_derivatives(apply_hope_conv)
    for actual, expected in zip(derivatives, reference_derivatives, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.signal import correlate

from hopejax import ops


def convolve_with_scipy(x, kernel):
    padded = np.pad(x.astype(np.float64), [(0, 0), (1, 1), (1, 1), (0, 0)])
    channels = [correlate(padded, weights[None], "valid") for weights in np.moveaxis(kernel, 3, 0)]
    return np.concatenate(channels, -1)


def create_fixed_conv(kernel):
    return ops.jit_with_fixed_weights(lambda kernel, x: ops.conv(x, kernel), kernel)


@pytest.mark.parametrize(
    ("dtype", "shapes"),
    [
        (
            jnp.float32,
            [(1, 1, 1), (1, 2, 2), (1, 2, 7), (1, 7, 2), (1, 3, 3), (5, 4, 4), (9, 30, 33)],
        ),
        (jnp.bfloat16, [(1, 3, 3), (5, 4, 4)]),  # one for each tile size
    ],
)
def test_fixed_kernel_with_any_image_shape_matches_scipy(dtype, shapes):
    rng = np.random.default_rng(0)
    kernel = jnp.asarray(rng.standard_normal((3, 3, 9, 40)), dtype)
    conv_fn = create_fixed_conv(kernel)
    for shape in shapes:
        x = rng.standard_normal((*shape, 9), np.float32)
        expected = convolve_with_scipy(x, np.asarray(kernel, np.float64))
        np.testing.assert_allclose(conv_fn(x), expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU transforms kernels")
def test_fixed_kernel_transform_is_shared_across_batch_sizes():
    conv_fn = create_fixed_conv(jnp.ones((3, 3, 8, 16)))

    def get_large_constants(batch_size):
        traced = jax.make_jaxpr(conv_fn.__wrapped__)(np.zeros((batch_size, 8, 8, 8), np.float32))
        return [array for array in traced.consts if array.size >= 9 * 8 * 16]

    (first,) = get_large_constants(4)
    (second,) = get_large_constants(8)
    assert first.shape == (36, 16, 8)
    assert first is second


def test_fixed_kernels_of_equal_shape_have_separate_transforms():
    kernels = [jnp.full((3, 3, 8, 8), value) for value in (1.0, 2.0)]
    conv_fn = ops.jit_with_fixed_weights(
        lambda kernels, x: jnp.stack([ops.conv(x, kernel) for kernel in kernels]), kernels
    )
    centers = conv_fn(np.ones((1, 5, 5, 8), np.float32))[:, 0, 2, 2, 0]
    np.testing.assert_allclose(centers, [72, 144], rtol=1e-3)

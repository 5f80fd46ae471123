import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hopejax import ops
from tests.helpers.arrays import sample_normal
from tests.helpers.convolutions import (
    assert_matches_reference,
    compute_reference_conv,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("size", "strides", "padding"),
    [
        ((2, 2), (2, 2), "SAME"),
        ((2, 2), (2, 2), "VALID"),
        ((3, 3), (2, 2), "SAME"),
        ((1, 1), (1, 1), "SAME"),
        ((5, 3), (1, 1), ((0, 2), (1, 1))),
    ],
)
def test_conv_with_other_kernel_sizes_matches_reference(platform, size, strides, padding):
    with ops.use_target_platform(platform):
        assert_matches_reference(
            lambda x, kernel: ops.conv(x, kernel, strides, padding),
            lambda x, kernel: compute_reference_conv(x, kernel, strides, padding),
            sample_normal(2, 7, 5, 8),
            sample_normal(*size, 8, 3),
        )


@pytest.mark.parametrize("image_size", [(2, 2), (1, 2), (1, 1)])
def test_conv_on_gpu_with_tiny_inputs_matches_reference(image_size):
    with ops.use_target_platform("gpu"):
        assert_matches_reference(
            ops.conv,
            compute_reference_conv,
            sample_normal(3, *image_size, 8),
            sample_normal(3, 3, 8, 5),
        )


def test_conv_lowers_to_xla_convolution_only_on_gpu():
    x = sample_normal(4, 8, 8, 8)
    kernel = sample_normal(3, 3, 8, 8)

    def trace_program(platform):
        with ops.use_target_platform(platform):
            return str(jax.make_jaxpr(ops.conv)(x, kernel))

    assert "conv_general_dilated" in trace_program("gpu")
    assert "transpose" not in trace_program("gpu")
    assert "conv_general_dilated" not in trace_program("cpu")


@ops.use_target_platform("cpu")
def test_conv_on_cpu_with_bfloat16_rounds_only_the_output():
    x = sample_normal(4, 8, 8, 32).astype(jnp.bfloat16)
    kernel = sample_normal(3, 3, 32, 32)
    y = jax.jit(ops.conv)(x, kernel)
    expected = compute_reference_conv(x.astype(np.float32), kernel)
    assert y.dtype == jnp.bfloat16
    np.testing.assert_allclose(y.astype(np.float32), expected, rtol=2**-8, atol=1e-3)


def test_conv_with_integer_images_returns_floats():
    x = np.arange(48, dtype=np.uint8).reshape(1, 4, 4, 3)
    kernel = sample_normal(3, 3, 3, 2)
    np.testing.assert_allclose(
        ops.conv(x, kernel), compute_reference_conv(np.float32(x), kernel), atol=1e-3
    )

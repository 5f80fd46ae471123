import pytest

from hopejax import ops
from tests.helpers.arrays import sample_normal
from tests.helpers.convolutions import (
    assert_matches_reference,
    compute_reference_conv,
    compute_reference_conv_pair,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("shape", "kernel_shape", "stride"),
    [
        ((2, 5, 8, 6), (3, 3, 6, 4), 1),  # packs 2 pixels
        ((2, 5, 9, 6), (3, 3, 6, 4), 1),
        ((2, 3, 16, 3), (3, 3, 3, 5), 1),  # packs 8 pixels
        ((2, 6, 10, 4), (2, 2, 4, 5), 2),
        ((2, 7, 10, 4), (2, 2, 4, 5), 2),
        ((2, 6, 10, 4), (3, 3, 4, 5), 2),
    ],
)
def test_packed_conv_on_gpu_with_few_channels_matches_reference(shape, kernel_shape, stride):
    with ops.use_target_platform("gpu"):
        assert_matches_reference(
            lambda x, kernel: ops.packed_conv(x, kernel, (stride, stride)),
            lambda x, kernel: compute_reference_conv(x, kernel, (stride, stride)),
            sample_normal(*shape),
            sample_normal(*kernel_shape),
        )


@pytest.mark.parametrize("shape", [(2, 5, 16, 3), (2, 7, 10, 1), (2, 1, 2, 3), (2, 4, 8, 5)])
def test_apply_conv_pair_on_gpu_is_exact_at_borders(shape):
    with ops.use_target_platform("gpu"):
        assert_matches_reference(
            lambda *arrays: ops.apply_conv_pair(*arrays, may_train=True),
            compute_reference_conv_pair,
            sample_normal(*shape),
            sample_normal(3, 3, shape[3], 7),
            sample_normal(3, 3, 7, 6),
        )

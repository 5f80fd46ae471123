import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hopejax import ops
from hopejax.ops import winograd
from tests.helpers.arrays import sample_normal
from tests.helpers.convolutions import (
    assert_matches_reference,
    compute_reference_conv,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("shape", "num_filters"),
    [
        ((3, 1, 1, 8), 8),
        ((3, 2, 2, 16), 9),
        ((2, 1, 7, 8), 5),
        ((2, 3, 2, 8), 8),
        ((2, 4, 4, 8), 8),
        ((2, 7, 9, 12), 20),
        ((5, 13, 6, 3), 4),  # too few channels for Winograd
        ((1, 2, 2, 64), 64),  # too few tiles
        ((24, 30, 32, 64), 48),  # several blocks
        ((8, 4, 4, 512), 128),
        ((3, 8, 8, 96), 40),  # so few windows that the backward pass puts the weights first
    ],
)
def test_conv_with_3x3_kernel_matches_reference(shape, num_filters):
    assert_matches_reference(
        ops.conv,
        compute_reference_conv,
        sample_normal(*shape),
        sample_normal(3, 3, shape[3], num_filters),
    )


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(1, 19), st.integers(1, 19), st.sampled_from([1, 40, 200, 10**6]))
def test_winograd_conv_with_any_size_and_blocking_matches_reference(
    height, width, values_per_block
):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "_VALUES_PER_BLOCK", values_per_block)
        # A cached trace would ignore the patch.
        winograd._compute_forward_pass.clear_cache()
        winograd._compute_backward_pass.clear_cache()
        assert_matches_reference(
            ops.conv,
            compute_reference_conv,
            sample_normal(5, height, width, 8),
            sample_normal(3, 3, 8, 10),
        )

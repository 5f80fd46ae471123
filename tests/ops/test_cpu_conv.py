import functools

import pytest
from jax import lax

from hopejax.ops import cpu_conv
from hopejax.ops.windows import AxisWindows
from tests.helpers.arrays import sample_normal
from tests.helpers.convolutions import assert_matches_reference
from tests.helpers.rewriting import list_primitive_names

pytestmark = pytest.mark.slow


def create_conv_fns(x, kernel, strides, padding, dilation=(1, 1)):
    """Returns `convolve_on_cpu` and XLA's convolution, as functions of `x` and `kernel`."""
    windows = tuple(map(AxisWindows, x.shape[:2], kernel.shape[:2], strides, padding, dilation))
    reference_fn = functools.partial(
        lax.conv_general_dilated,
        window_strides=strides,
        padding=padding,
        rhs_dilation=dilation,
        dimension_numbers=("HWNC", "HWIO", "HWNC"),
        feature_group_count=x.shape[3] // kernel.shape[2],
    )
    return functools.partial(cpu_conv.convolve_on_cpu, windows=windows), reference_fn


@pytest.mark.parametrize(
    ("shape", "kernel_shape", "geometry"),
    [
        pytest.param((4, 4, 2, 8), (3, 3, 8, 3), [(1, 1), ((2, 0), (-1, 3))], id="winograd"),
        pytest.param((11, 16, 65, 8), (3, 2, 8, 3), [(2, 1), ((1, 1), (-1, 0))], id="row_blocks"),
        pytest.param(
            (5, 11, 2, 4), (3, 2, 1, 4), [(2, 1), ((1, 0), (2, 0)), (1, 2)], id="depthwise"
        ),
        pytest.param((4, 3, 2, 6), (2, 2, 3, 4), [(1, 1), ((1, 0), (0, 1))], id="grouped"),
        pytest.param((1, 1, 2, 3), (1, 1, 3, 4), [(2, 2), ((1, 1), (0, 0))], id="only_padding"),
    ],
)
def test_convolve_on_cpu_matches_float64(shape, kernel_shape, geometry):
    arrays = (sample_normal(*shape), sample_normal(*kernel_shape))
    assert_matches_reference(*create_conv_fns(*arrays, *geometry), *arrays)


def test_convolve_on_cpu_with_too_many_patch_values_uses_xla(monkeypatch):
    arrays = (sample_normal(6, 5, 2, 4), sample_normal(5, 5, 4, 3))
    conv_fn, reference_fn = create_conv_fns(*arrays, (1, 1), ((2, 2), (2, 1)))
    assert "conv_general_dilated" not in list_primitive_names(lambda: conv_fn(*arrays))
    monkeypatch.setattr(cpu_conv, "_MAX_PATCH_VALUES", 1000)
    assert "conv_general_dilated" in list_primitive_names(lambda: conv_fn(*arrays))
    assert_matches_reference(conv_fn, reference_fn, *arrays)

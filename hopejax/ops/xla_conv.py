"""XLA's own 2-D convolution, for accelerators and for the shapes that no CPU algorithm covers."""

from collections.abc import Sequence

import jax
from jax import lax

from hopejax.core.patches import Padding
from hopejax.ops.isolation import isolate_products


@isolate_products
def compute_xla_conv(
    x: jax.Array,
    kernel: jax.Array,
    strides: Sequence[int],
    padding: Padding,
    dilation: Sequence[int] = (1, 1),
) -> jax.Array:
    """Convolves `x` (N, H, W, C) with `kernel` (S, T, C / groups, K), dilated by `dilation`."""
    return lax.conv_general_dilated(
        x,
        kernel,
        strides,
        padding,
        rhs_dilation=dilation,
        # XLA converts any other layout to this one, except inside a loop, where it is very slow.
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[3] // kernel.shape[2],
    )

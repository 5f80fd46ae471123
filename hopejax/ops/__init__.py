"""Array operations of the networks, and the only package that depends on the platform.

On every platform, the operations take and return (N, H, W, C) images and Flax's (S, T, C, K)
kernels.
"""

from hopejax.ops.collapse import collapse_kernels, collapsed_conv
from hopejax.ops.conv import conv
from hopejax.ops.fixed_weights import jit_with_fixed_weights
from hopejax.ops.heap import ScratchBufferManager, keep_freed_memory
from hopejax.ops.loops import fold_left
from hopejax.ops.norm import add_bias, batch_norm, dropout, scale_and_shift
from hopejax.ops.packing import apply_conv_pair, packed_conv
from hopejax.ops.platform import (
    get_compiler_options,
    get_platform_config,
    use_full_precision,
    use_target_platform,
)
from hopejax.ops.pool import max_pool

__all__ = [
    "ScratchBufferManager",
    "add_bias",
    "apply_conv_pair",
    "batch_norm",
    "collapse_kernels",
    "collapsed_conv",
    "conv",
    "dropout",
    "fold_left",
    "get_compiler_options",
    "get_platform_config",
    "jit_with_fixed_weights",
    "keep_freed_memory",
    "max_pool",
    "packed_conv",
    "scale_and_shift",
    "use_full_precision",
    "use_target_platform",
]

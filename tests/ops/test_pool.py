import functools

import flax.linen as nn
import jax
import numpy as np
import pytest

from hopejax import ops
from tests.helpers.convolutions import compute_values_and_gradients

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("image_size", [(4, 6), (7, 3), (1, 1)])
@pytest.mark.parametrize("relu", [False, True])
def test_max_pool_with_ties_and_odd_sizes_matches_flax(image_size, relu):
    x = np.random.default_rng(0).integers(-3, 3 * relu, (2, *image_size, 3)).astype(np.float32)

    def apply_flax(x):
        return nn.max_pool(nn.relu(x) if relu else x, (2, 2), (2, 2), "SAME")

    expected = compute_values_and_gradients(apply_flax, x)
    for platform in ("cpu", "gpu"):
        with ops.use_target_platform(platform):
            actual = compute_values_and_gradients(functools.partial(ops.max_pool, relu=relu), x)
        jax.tree.map(
            functools.partial(np.testing.assert_array_equal, err_msg=platform), actual, expected
        )

"""Tests of `config.initialization="identity"`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hopejax import recipes
from hopejax.core.masks import flatten_with_paths
from hopejax.data import from_arrays
from hopejax.training.distributed import DeviceMesh
from hopejax.training.initialization import create_train_state
from hopejax.training.setup import TrainingSetup
from tests.helpers.convolutions import compute_reference_conv


def create_initial_params(initialization, **overrides):
    pixels = np.random.RandomState(0).randint(0, 256, (12, 32, 32, 3), np.uint8)
    labels = np.arange(12) % 2
    dataset = from_arrays((pixels[:8], labels[:8]), (pixels[8:], labels[8:]))
    config = recipes.cifar(width=0.125, batch_size=4, initialization=initialization, **overrides)
    return flatten_with_paths(
        create_train_state(TrainingSetup.create(config, dataset, DeviceMesh())).params
    )


@pytest.mark.parametrize("overrides", [{}, {"variant": "baseline", "ranks": "1:2+3:5"}])
def test_identity_init_copies_inputs_in_later_convolutions_and_keeps_other_params(overrides):
    identity_params = create_initial_params("identity", **overrides)
    random_params = create_initial_params("random", **overrides)
    for path, kernel in identity_params.items():
        if kernel.ndim < 4 or path.split("/")[0] in ("projection_1", "model_1"):
            assert_array_equal(kernel, random_params[path])
            continue
        num_copies = min(kernel.shape[2:])
        is_pooling = kernel.shape[0] == 2
        x = np.random.RandomState(1).randn(1, 4, 4, kernel.shape[2]).astype("f4")
        y = np.asarray(compute_reference_conv(x, kernel, (2, 2) if is_pooling else (1, 1)))
        expected = x.reshape(1, 2, 2, 2, 2, -1).sum((2, 4)) / 2 if is_pooling else x
        assert_allclose(y[..., :num_copies], expected[..., :num_copies], atol=1e-6)
        assert_array_equal(kernel[..., num_copies:], random_params[path][..., num_copies:])

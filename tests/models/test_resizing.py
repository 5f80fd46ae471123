import numpy as np
import pytest
from numpy.testing import assert_allclose

from hopejax.models.resizing import compute_bicubic_matrix, resize_dense_layers
from hopejax.models.specs import MaxPoolSpec, ModelLayerSpec
from tests.helpers.torch_transformers import compute_interpolation_matrix


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize(("size", "new_size"), [(37, 16), (14, 24), (4, 1), (1, 3)])
def test_compute_bicubic_matrix_matches_cubic_kernel(size, new_size, antialias):
    expected = compute_interpolation_matrix(size, new_size, antialias)
    assert_allclose(compute_bicubic_matrix(size, new_size, antialias), expected, atol=1e-5)


def test_resize_dense_layers_equals_adaptive_average_pooling_before_original_kernel():
    rng = np.random.default_rng(0)
    layers = (MaxPoolSpec(), ModelLayerSpec(4, size=0), ModelLayerSpec(2, size=0))
    params = {
        "model_1": {"kernel": rng.random((2 * 2 * 3, 4))},
        "model_2": {"kernel": np.eye(4, 2)},
    }
    resized = resize_dense_layers(layers, params, (4, 4, 3), (6, 2, 3))
    x = rng.random((3, 1, 3))
    pooled = np.stack([x[:2].mean(0), x[1:].mean(0)]).repeat(2, 1)
    expected = pooled.ravel() @ params["model_1"]["kernel"]
    assert_allclose(x.ravel() @ resized["model_1"]["kernel"], expected, rtol=1e-6)
    assert resized["model_2"]["kernel"] is params["model_2"]["kernel"]

import jax
import numpy as np
import pytest

from hopejax.analysis import load_model
from hopejax.errors import HopejaxError
from tests.helpers.trained_models import create_random_model, create_random_pixels

pytestmark = pytest.mark.slow


def test_trained_model_call_with_any_image_count_matches_apply():
    model = create_random_model("mlp", width=0.125)
    pixels = create_random_pixels(131)
    expected = jax.jit(model.apply)(pixels.astype(np.float32))
    expected = np.asarray(expected)
    assert np.ptp(expected, axis=0).min() > 0.01
    for count in (0, 100, 131):
        np.testing.assert_allclose(model(pixels[:count]), expected[:count], atol=1e-4)


@pytest.mark.parametrize(
    "pixels",
    [np.ones((2, 8, 8, 3)), np.ones((8, 8, 3), np.uint8), np.ones((2, 3, 8, 8), np.uint8)],
    ids=["floats", "no batch axis", "channels first"],
)
def test_trained_model_call_with_invalid_pixels_raises(quadrant_model, pixels):
    with pytest.raises(ValueError, match=r"pixels must be a uint8 array of shape \(N, 8, 8, 3\)"):
        quadrant_model(pixels)


def test_choose_batch_size_uses_few_sizes_and_little_padding(quadrant_model):
    sizes = {count: quadrant_model.choose_batch_size(count) for count in range(1, 2000)}
    assert len(set(sizes.values())) <= 11
    assert all(quadrant_model.choose_batch_size(size) == size for size in sizes.values())
    assert all(-count % size <= count / 4 for count, size in sizes.items() if count > 128)


def test_load_model_with_best_loads_epoch_with_lowest_error(quadrant_run, quadrant_model):
    history = quadrant_model.history
    best_record = min(history, key=lambda record: record["test_error"])
    assert load_model(quadrant_run, best=True).step == best_record["step"]
    assert quadrant_model.step == history[-1]["step"] == 3 * history[0]["step"]


def test_load_model_without_run_raises(tmp_path):
    with pytest.raises(HopejaxError, match="is not a hopejax run directory"):
        load_model(tmp_path)

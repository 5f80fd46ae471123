import numpy as np
import pytest

from hopejax.conversion.calibration_images import CalibrationImages
from hopejax.conversion.distillation import distill_layers
from hopejax.conversion.sources import load_source_model
from hopejax.conversion.teacher import Teacher
from tests.helpers.conversion import write_random_run, write_two_class_dataset

pytestmark = pytest.mark.slow


def test_distill_layers_with_noise_restores_weights_that_no_image_activates(tmp_path):
    directory = write_two_class_dataset(tmp_path / "data", 5)
    run = write_random_run(tmp_path / "run", directory, network="mlp2", width=0.01, image_size=2)
    source_model = load_source_model(run)
    params = source_model.params
    pixels = np.random.default_rng(0).integers(0, 256, (8, 2, 2, 3), np.uint8)
    # The first hidden unit is inactive, and the second layer's ReLU is always active.
    params["model_1"]["bias"] = np.float32([-6, *params["model_1"]["bias"][1:]])
    params["model_1"]["kernel"] = np.random.default_rng(1).normal(0, 0.3, (12, 12)).astype("f4")
    params["model_2"]["bias"] = params["model_2"]["bias"] + 100
    depth = len(source_model.layers) - 1
    teacher = Teacher(source_model, depth, CalibrationImages(list(pixels), np.zeros(0)), 2)
    expected = params["model_2"]["kernel"]
    student_params = params | {"model_2": params["model_2"] | {"kernel": expected / 2}}

    def compute_row_errors(noise_levels):
        result = distill_layers(teacher, teacher.layers, student_params, 200, 0.1, noise_levels)
        np.testing.assert_array_equal(result["model_1"]["kernel"], params["model_1"]["kernel"])
        errors = result["model_2"]["kernel"] - expected
        return np.linalg.norm(errors, axis=1) / np.linalg.norm(expected, axis=1)

    assert compute_row_errors({})[0] == pytest.approx(0.5)
    assert compute_row_errors({"model_1": 8.0}).max() < 0.1

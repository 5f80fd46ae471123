import json
import shutil

import numpy as np
import pytest

from hopejax.analysis import evaluate
from hopejax.data import find_images
from tests.helpers.trained_models import write_quadrant_images

pytestmark = pytest.mark.slow


def compute_reference_metrics(model, files, labels):
    """Returns the mean cross-entropy and the error in percent, computed with NumPy."""
    logits = model(np.stack([model.read(file) for file in files])).astype(np.float64)
    losses = np.log(np.exp(logits).sum(1)) - logits[range(len(files)), labels]
    return losses.mean(), 100 * np.mean(logits.argmax(1) != labels)


def test_evaluate_command_without_dataset_reproduces_logged_metrics(
    run_cli, quadrant_run, quadrant_model
):
    status, output, _ = run_cli("evaluate", quadrant_run, "--json")
    assert status == 0
    result = json.loads(output)
    logged_metrics = quadrant_model.history[-1]
    assert result["scored"] == logged_metrics["test_count"]
    assert result["error"] == logged_metrics["test_error"]
    assert result["loss"] == pytest.approx(logged_metrics["test_loss"], abs=1e-5)
    assert result["error_interval"][0] <= result["error"] < result["error_interval"][1]
    assert tuple(entry["name"] for entry in result["classes"]) == quadrant_model.class_names


def test_evaluate_on_copy_of_training_directory_uses_only_held_out_images(
    quadrant_model, quadrant_images, tmp_path
):
    result = evaluate(quadrant_model, shutil.copytree(quadrant_images, tmp_path / "moved"))
    logged_metrics = quadrant_model.history[-1]
    assert result.scored == logged_metrics["test_count"]
    assert result.loss == pytest.approx(logged_metrics["test_loss"], abs=1e-5)


def test_evaluate_with_reordered_class_subset_matches_classes_by_name(quadrant_model, tmp_path):
    # These sort as "T_Shirt", "coat": the reverse of the model's order, and at other indices.
    write_quadrant_images(tmp_path, (None, "coat", "T_Shirt"), count=7, seed=1)
    write_quadrant_images(tmp_path, ("coat",), count=1, seed=2)  # This one is misclassified.
    files = find_images(tmp_path)
    labels = [{"coat": 1, "T_Shirt": 2}[file.parent.name] for file in files]
    (tmp_path / "coat" / "empty.jpg").touch()
    result = evaluate(quadrant_model, tmp_path)
    assert result.scored == 15
    assert result.unreadable == 1
    expected = compute_reference_metrics(quadrant_model, files, labels)
    assert (result.loss, result.error) == pytest.approx(expected, rel=1e-4)


def test_evaluate_command_with_split_dataset_uses_only_test_split(run_cli, quadrant_run, tmp_path):
    write_quadrant_images(tmp_path / "train", count=5)
    write_quadrant_images(tmp_path / "test", count=2, seed=1)
    _, output, _ = run_cli("evaluate", quadrant_run, tmp_path)
    assert "on 8 images: the test split of" in output
    assert "top-5" not in output


def test_evaluate_command_with_mislabelled_images_prints_interval_and_class_metrics(
    run_cli, quadrant_run, tmp_path
):
    write_quadrant_images(tmp_path, (None, "Coat", "犬"), count=3, seed=1)
    _, output, _ = run_cli("evaluate", quadrant_run, tmp_path)
    assert output.splitlines()[1:] == [
        "      3 x 犬 misclassified as t shirt",
        "95% confidence interval of the top-1 error: 18.76% to 81.24%",
        "",
        " Recall  Precision   Images  Class",
        "   0.0%        n/a        3  犬",
        " 100.0%     100.0%        3  Coat",
        "    n/a       0.0%        0  t shirt",
    ]


def test_evaluate_command_with_unknown_class_fails(run_cli, quadrant_run, tmp_path):
    write_quadrant_images(tmp_path, ("Coat", "Hat"), seed=1)
    status, output, messages = run_cli("evaluate", quadrant_run, tmp_path)
    assert (status, output) == (1, "")
    assert "The model has no class 'Hat'" in messages

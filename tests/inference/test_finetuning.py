import json
import shutil

import numpy as np
import pytest

from hopejax.analysis import load_model, plan_finetuning, report
from hopejax.errors import HopejaxError
from tests.helpers.trained_models import write_quadrant_images

pytestmark = pytest.mark.slow


def test_finetune_command_starts_from_source_weights_and_learns_new_classes(
    run_cli, quadrant_run, quadrant_model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    # The step counts match those of `quadrant_run`, so the train step is already compiled.
    write_quadrant_images(tmp_path / "pets", ("dog", "cat", "eel", "ant"), count=38, seed=1)
    arguments = ["finetune", quadrant_run, "pets", "--config.epochs=3", "--config.batch_size=16"]
    status, output, _ = run_cli(*arguments)
    assert status == 0
    tuned_model = load_model("runs/quadrants-pets")
    assert tuned_model.class_names == ("ant", "cat", "dog", "eel")
    # Chance level is 75% and 1.39. After three epochs, two of the classes may still be confused.
    assert tuned_model.history[-1]["test_error"] < 40
    assert tuned_model.history[-1]["train_loss"] < 0.9
    source_kernel = quadrant_model.predictor.params["model_5"]["kernel"]
    tuned_kernel = tuned_model.predictor.params["model_5"]["kernel"]
    assert np.corrcoef(source_kernel.ravel(), tuned_kernel.ravel())[0, 1] > 0.5
    report_file = tmp_path / "runs" / "quadrants-pets" / "report.html"
    assert f"Report: {report_file}" in output
    assert report_file.exists()

    # A finished run prints the same result again, even if its report fails.
    monkeypatch.setattr(report, "write_report", lambda *_: 1 / 0)
    status, second_output, messages = run_cli(*arguments)
    assert (status, second_output) == (0, output.partition("Report:")[0])
    assert "Test error" in second_output
    assert "report could not be written" in messages


@pytest.mark.parametrize(("count", "batch_size", "epochs"), [(4, 4, 30), (360, 32, 15)])
def test_plan_finetuning_derives_batch_size_and_epochs_from_dataset_size(
    quadrant_run, tmp_path, count, batch_size, epochs
):
    config, _ = plan_finetuning(quadrant_run, write_quadrant_images(tmp_path, ("a", "b"), count))
    assert (config.batch_size, config.epochs) == (batch_size, epochs)
    assert (config.width, config.image_size, config.init_from) == (0.05, 8, str(quadrant_run))


def test_plan_finetuning_with_grayscale_source_converts_rgb_images(
    quadrant_run, quadrant_images, tmp_path
):
    gray_run = shutil.copytree(quadrant_run, tmp_path / "gray")
    metadata = json.loads((gray_run / "config.json").read_text()) | {"image_shape": [8, 8, 1]}
    (gray_run / "config.json").write_text(json.dumps(metadata))
    _, rgb_dataset = plan_finetuning(quadrant_run, quadrant_images)
    _, gray_dataset = plan_finetuning(gray_run, quadrant_images)
    (batch,) = gray_dataset.train.batches(np.arange(5)[None], training=True)
    assert gray_dataset.image_shape == batch.images.shape[1:] == (8, 8, 1)
    luma = rgb_dataset.train.images[:5] @ [0.299, 0.587, 0.114]
    np.testing.assert_allclose(batch.images[..., 0], luma, atol=0.51)


def test_plan_finetuning_without_checkpoint_raises(quadrant_run, quadrant_images, tmp_path):
    shutil.copy(quadrant_run / "config.json", tmp_path)
    with pytest.raises(HopejaxError, match="has no checkpoint"):
        plan_finetuning(tmp_path, quadrant_images)

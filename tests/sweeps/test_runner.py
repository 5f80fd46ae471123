"""Whole sweeps: one trains a tiny network, and the others replace the training with a stub."""

import json
import logging
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from hopejax.data import open_dataset
from hopejax.runs.directory import RunDirectory
from hopejax.sweeps import timing, trainer
from hopejax.sweeps.results import ResultStore
from hopejax.training import Interrupted
from tests.helpers.datasets import FORMAT_1_FINGERPRINT
from tests.helpers.runs import create_config_flags
from tests.helpers.sweeps import RESULTS_DIRECTORY, TINY_SWEEP_FLAGS, read_summary_rows, run_sweep

pytestmark = pytest.mark.slow

IMAGE_SWEEP_FLAGS = (*TINY_SWEEP_FLAGS, "--config.batch_size=8", "--config.image_size=8")


@pytest.fixture
def training_stub(monkeypatch):
    """Makes each trial write only its metadata, and every throughput 1 image per second."""

    def write_metadata(setup, workdir, _stop_signal):
        with RunDirectory(workdir).acquire_training_lock(
            setup.metadata, setup.dataset, setup.start
        ):
            return [{"test_error": 50.0, "test_top5_error": 0.0}]

    stub = mock.Mock(side_effect=write_metadata)
    monkeypatch.setattr(trainer, "run_training", stub)
    monkeypatch.setattr(timing, "measure_throughput", lambda _setup: 1.0)
    return stub


def install_spy(monkeypatch, module, function_name):
    spy = mock.Mock(wraps=getattr(module, function_name))
    monkeypatch.setattr(module, function_name, spy)
    return spy


def write_random_images(directory, seed):
    """Writes 20 images in two classes to `directory`, and returns the flag that selects them."""
    for index, pixels in enumerate(np.random.default_rng(seed).integers(0, 256, (20, 8, 8, 3))):
        class_directory = directory / str(index % 2)
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(class_directory / f"{index}.png")
    return f"--config.dataset={directory}"


def test_sweep_sharded_with_divergence_merges_results_without_retraining(
    monkeypatch, tmp_path, caplog, image_directory
):
    caplog.set_level(logging.INFO, "hopejax")
    setup_spy = install_spy(monkeypatch, trainer, "create_training_setup")
    timing_spy = install_spy(monkeypatch, timing, "measure_throughput")
    flags = (
        *create_config_flags(dataset=image_directory, epochs=1, learning_rate=None),
        "--grid=learning_rate=1e30,0.05",
        "--seeds=2",
        f"--config.data_dir={tmp_path}",
    )

    run_sweep(*flags, "--machines=2", "--machine-index=0", "--results=merged")
    assert caplog.text.index("2 of 2 trials to train: about") < caplog.text.index("Trial 1 of 2")
    assert timing_spy.call_count == 1
    estimate = run_sweep(*flags, "--results=merged", "--estimate-only")
    assert "2 of 4 trials to train: about" in estimate
    assert timing_spy.call_count == 1  # The finished trial's result has the throughput.
    assert setup_spy.call_count == 2

    shutil.copytree("merged", RESULTS_DIRECTORY)
    output = run_sweep(*flags)
    configs = [call.args[0] for call in setup_spy.call_args_list]
    trained = [(config.seed, config.learning_rate) for config in configs]
    assert trained == [(0, 1e30), (0, 0.05), (1, 1e30), (1, 0.05)]
    logs = [path.read_text() for path in Path("runs/sweep").glob("*/metrics.jsonl")]
    errors = [json.loads(log)["test_error"] for log in logs if log]
    assert len(set(errors)) == 2
    diverged_row, finished_row = read_summary_rows(*flags)
    assert (diverged_row["status"], diverged_row["diverged"]) == ("diverged", "2")
    assert float(finished_row["mean"]) == pytest.approx(np.mean(errors))
    assert finished_row["seeds"] == "2"

    shutil.copytree(RESULTS_DIRECTORY, "merged", dirs_exist_ok=True)
    shutil.rmtree("runs")
    assert run_sweep(*flags, "--results=merged") == output
    assert setup_spy.call_count == 4
    stored_text = "".join(path.read_text() for path in Path("merged").iterdir())
    assert "cosine/projection_1" in stored_text
    assert str(tmp_path) not in stored_text


def test_sweep_interrupted_trial_writes_no_result(training_stub):
    training_stub.side_effect = Interrupted(3, signal.SIGTERM)
    assert "Stopped" in run_sweep(*TINY_SWEEP_FLAGS, expected_status=143)
    assert not list(Path("runs").rglob("*.json"))


@pytest.mark.usefixtures("training_stub")
def test_validate_inputs_moved_dataset_passes_and_same_name_with_other_data_fails(tmp_path):
    flags = (*IMAGE_SWEEP_FLAGS, "--seeds=1")
    output = run_sweep(*flags, write_random_images(tmp_path / "a/images", seed=0))
    (result_path,) = RESULTS_DIRECTORY.iterdir()
    assert str(tmp_path) not in result_path.read_text()
    assert run_sweep(*flags, write_random_images(tmp_path / "b/images", seed=0)) == output
    other_dataset_flag = write_random_images(tmp_path / "c/images", seed=1)
    assert "two different datasets" in run_sweep(*flags, other_dataset_flag, expected_status=1)


@pytest.mark.usefixtures("training_stub")
def test_sweep_format_1_result_determines_split_of_new_trials_and_estimate(tmp_path):
    flags = (*IMAGE_SWEEP_FLAGS, write_random_images(tmp_path / "images", seed=0))
    run_sweep(*flags, "--seeds=1")
    (result_path,) = RESULTS_DIRECTORY.iterdir()
    # The split of format 1 has 18 training and 2 test images.
    legacy_fingerprint = open_dataset(
        str(tmp_path / "images"), image_size=8, run_fingerprint=FORMAT_1_FINGERPRINT
    ).fingerprint
    legacy_keys = {"format_version": 1, "data_fingerprint": legacy_fingerprint}
    result_path.write_text(json.dumps(json.loads(result_path.read_text()) | legacy_keys))
    run_sweep(*flags, "--seeds=2")
    results = ResultStore(RESULTS_DIRECTORY).by_name.values()
    assert [result.data_fingerprint for result in results] == [legacy_fingerprint] * 2

    # Two trials of 30 epochs at 1 image per second. An epoch trains on 16 images. An evaluation
    # has 16 images for batch norm calibration and 2 test images, at a third of the cost.
    flags += ("--config.width=0.03", "--config.epochs=30", "--seeds=2", "--estimate-only")
    assert "about 0:22:00" in run_sweep(*flags)
    assert "about 0:16:36" in run_sweep(*flags, "--config.eval_every=10")
    assert "about 0:11:00 (h:mm:ss) with 2 workers" in run_sweep(*flags, "--runs-per-device=1")

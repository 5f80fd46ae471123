"""Training, resuming and sweeping with a custom optimizer, loss function and augmentation."""

import contextlib
import json
import os
import re
import shutil
import threading
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from hopejax import recipes
from hopejax.analysis import load_model, plan_finetuning
from hopejax.config import load_config, validate_config
from hopejax.errors import HopejaxError
from hopejax.runs.directory import RunDirectory
from hopejax.runs.restore import restore_run
from hopejax.runs.resume import validate_resume
from hopejax.sweeps import timing
from hopejax.sweeps.grid import SweepConfig, Trial, expand_grid
from hopejax.sweeps.worker_process import WorkerProcess
from hopejax.training import dry_run, train_and_evaluate
from hopejax.training.distributed import DeviceMesh
from hopejax.training.initialization import create_train_state
from hopejax.training.setup import create_training_setup
from hopejax.training.steps import add_step_buffers, run_train_steps
from hopejax.training.stopping import StopSignal
from tests.helpers import custom_parts
from tests.helpers.custom_parts import create_linear_config, create_optimizer, create_parts
from tests.helpers.paths import FIXTURES_DIRECTORY, REPOSITORY_ROOT
from tests.helpers.runs import create_tiny_dataset, read_file_contents
from tests.helpers.sweeps import read_summary_rows, run_sweep

pytestmark = pytest.mark.slow


def train_with_parts(workdir, config=None, **overrides):
    config = config or create_linear_config()
    return train_and_evaluate(config, workdir, create_tiny_dataset(), **create_parts() | overrides)


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("parts")
    train_with_parts(workdir)
    return workdir


def test_train_step_applies_all_parts_and_the_constraint():
    optimizer = optax.polyak_sgd(max_learning_rate=100.0)
    config = {
        **create_linear_config(beta=0.0, normalization="unit_range", accumulation=2),
        "optimizer": optimizer,
        "loss_fn": lambda logits, labels: (logits[:, 0] - labels) ** 2,
        "augment_fn": lambda key, images: 1 - images,
    }
    dataset = create_tiny_dataset()
    setup = create_training_setup(config, dataset, mesh=DeviceMesh(jax.devices()[:1]))
    state = create_train_state(setup)
    images = dataset.train.images[:8]
    labels = dataset.train.labels[:8]

    @jax.jit
    def run_step(state):
        return run_train_steps(setup, add_step_buffers(setup, state), images[None], labels[None], 0)

    new_state, loss = run_step(state)
    ((name, layer),) = state.params.items()
    inputs = 1 - images.reshape(8, -1) / 255
    residuals = inputs @ layer["kernel"][:, 0] + layer["bias"][0] - labels
    gradient = 2 * residuals @ np.column_stack([inputs, np.ones(8)]) / 8
    update = -np.mean(residuals**2) / (gradient @ gradient) * gradient
    expected = layer["kernel"][:, 0] + update[:-1]
    expected *= np.linalg.norm(layer["kernel"][:, 0]) / np.linalg.norm(expected)
    np.testing.assert_allclose(loss, np.mean(residuals**2), rtol=1e-5)
    np.testing.assert_allclose(new_state.params[name]["kernel"][:, 0], expected, atol=1e-5)


def test_train_with_more_epochs_resumes_bit_exact(trained_run, tmp_path):
    train_with_parts(tmp_path, create_linear_config(epochs=1))
    # The changed fields are inactive.
    config = create_linear_config(learning_rate=9.0, schedule="warmup_decay", augment=False)
    history = train_with_parts(tmp_path, config)
    arrays = restore_run(tmp_path).checkpoint.arrays
    np.testing.assert_equal(arrays, restore_run(trained_run).checkpoint.arrays)
    assert any(path.endswith("rng_key") for path in arrays)
    rates = [record["learning_rate"] for record in history]
    np.testing.assert_allclose(rates, [0.04 * (1 - 7 / 40), 0.04 * (1 - 15 / 40)], rtol=1e-6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"optimizer": None}, "optimizer must be the custom one"),
        ({"loss_fn": None}, "loss_fn must be the custom one"),
        ({"augment_fn": None}, "augment_fn must be the custom one"),
        (
            {"optimizer": create_optimizer(momentum=0.8)},
            "optimizer must have the stored fingerprint",
        ),
        ({"augment_fn": lambda key, images: images}, "augment_fn must have the stored fingerprint"),
    ],
)
def test_resume_with_missing_or_changed_part_is_rejected(trained_run, overrides, message):
    original_files = read_file_contents(trained_run)
    with pytest.raises(HopejaxError, match=message):
        train_with_parts(trained_run, **overrides)
    assert read_file_contents(trained_run) == original_files


def test_resume_with_augment_fn_and_other_crops_is_rejected(trained_run):
    metadata = RunDirectory(trained_run).read_metadata()
    fields = {**metadata.config, "resize_size": 4}
    stored = metadata._replace(config=validate_config(fields | {"augmentation": "crop_flip"}))
    current = metadata._replace(config=validate_config(fields))
    with pytest.raises(HopejaxError, match="augmentation must be True and 'crop_flip'"):
        validate_resume(stored, current, trained_run, completed_epochs=2)


def test_stored_format_9_run_resumes(tmp_path):
    """Resumes a stored `train_with_parts` run at epoch 1. Never regenerate this fixture."""
    workdir = shutil.copytree(FIXTURES_DIRECTORY / "runs/format_9", tmp_path / "run")
    stored_history = RunDirectory(workdir).read_history()
    history = train_with_parts(workdir)
    assert history[:-1] == stored_history
    assert history[-1]["train_loss"] < stored_history[-1]["train_loss"]


def test_load_model_executes_no_file_that_the_run_names(trained_run, tmp_path):
    workdir = shutil.copytree(trained_run, tmp_path / "run")
    (tmp_path / "code.py").write_text("raise SystemExit")
    document = json.loads((workdir / "config.json").read_text())
    document["config"]["optimizer"] = f"{tmp_path}/code.py:optimizer"
    (workdir / "config.json").write_text(json.dumps(document))
    config = load_model(workdir).config
    assert (config.optimizer, config.loss_fn, config.augment_fn) == ("own", "own", "own")
    with pytest.raises(HopejaxError, match="optimizer is required"):
        train_and_evaluate(config, workdir, create_tiny_dataset())


def test_plan_finetuning_from_run_with_custom_parts_uses_builtin_ones(trained_run):
    setup = create_training_setup(*plan_finetuning(trained_run, create_tiny_dataset()))
    assert not any(setup.custom_parts)


def test_recipe_accepts_objects_as_parts():
    parts = create_parts()
    assert recipes.fast(**parts).optimizer is parts["optimizer"]


def test_create_train_state_initializes_optimizer_with_warm_start_weights(trained_run):
    optimizer = optax.GradientTransformation(lambda params: params, lambda g, state, p: (g, state))
    config = {**create_linear_config(init_from=str(trained_run)), "optimizer": optimizer}
    state = create_train_state(create_training_setup(config, create_tiny_dataset()))
    expected = restore_run(trained_run).predictor.params
    np.testing.assert_equal(jax.tree.leaves(state.optimizer["custom"]), jax.tree.leaves(expected))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizer": 0.1}, "optimizer must be an optax transformation.* got 0.1"),
        ({"optimizer": "lion"}, "optimizer must be one of sgd, .* or FILE.py:NAME, got 'lion'"),
        ({"loss_fn": "absent.py:loss"}, "loss_fn must name an existing Python file"),
        ({"loss_fn": "parts.py:absent"}, "of loss_fn=.* must define absent"),
        ({"augment_fn": "parts.py:size"}, "augment_fn must be a function .* got 3"),
        ({"augment_fn": lambda key, images: images[0]}, "augment_fn must return"),
    ],
)
def test_invalid_part_is_rejected_before_any_output(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("parts.py").write_text("size = 3")
    with pytest.raises(HopejaxError, match=message):
        train_and_evaluate(create_linear_config(), "run", create_tiny_dataset(), **arguments)
    with pytest.raises(HopejaxError, match=message):
        dry_run(create_linear_config(), create_tiny_dataset(), trace_to="trace", **arguments)
    assert list(tmp_path.iterdir()) == [tmp_path / "parts.py"]


def test_expand_grid_over_replaced_fields_collapses():
    config = load_config("cifar10_hope_fast", **create_parts())
    grid = {
        "learning_rate": [0.1, 0.2],
        "schedule": ["step", "warmup_decay"],
        "label_smoothing": [0.0, 0.1],
        "augment": [False, True],
    }
    assert len(expand_grid(config, [{}], grid, {})) == 1
    imagenet_config = load_config("imagenet_vgg16_hope", **create_parts())
    assert len(expand_grid(imagenet_config, [{}], grid, {})) == 2  # With and without crop_flip.


def test_worker_process_receives_closure_and_rejects_unpicklable_part():
    def call_loss(trial, _mesh, _stop_signal):
        return trial.sweep_config.build_config().loss_fn(2, 3)

    def create_trial(captured):
        config = load_config("mlp_hope", loss_fn=lambda logits, labels: captured * logits + labels)
        return Trial(SweepConfig.from_config(config), 0)

    with contextlib.closing(WorkerProcess(call_loss, sorted(os.sched_getaffinity(0)))) as worker:
        with pytest.raises(HopejaxError, match=r"config\.loss_fn must be picklable"):
            worker.train_trial(create_trial(threading.Lock()), None, StopSignal())
        assert worker.train_trial(create_trial(10), None, StopSignal()) == 23


def test_documented_parts_train_and_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (REPOSITORY_ROOT / "docs/custom-training.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    Path("parts.py").write_text(blocks[0])
    namespace = {}
    exec("\n".join(blocks), namespace)
    assert namespace["history"][-1]["test_error"] < 80
    assert callable(namespace["get_config"]().optimizer.update)

    # The same parts resume from a file, but the schedule does not allow more epochs.
    config = namespace["config"]
    config.optimizer = "parts.py:create_lion"
    config.loss_fn = "parts.py:compute_focal_loss"
    config.augment_fn = "parts.py:flip_randomly"
    assert train_and_evaluate(config, "runs/lion") == namespace["history"]
    with pytest.raises(HopejaxError, match="epochs must be 1 because optimizer depends on"):
        train_and_evaluate({**config, "epochs": 2}, "runs/lion")


def test_sweep_accepts_moved_file_and_rejects_edited_part(image_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "measure_throughput", lambda setup: 100.0)
    source = Path(custom_parts.__file__).read_text()
    source += "def get_config():\n    return {**create_linear_config(), **create_parts()}\n"
    Path("parts.py").write_text(source)
    flags = ["--config=parts.py", f"--config.dataset={image_directory}", "--config.workers=0"]
    flags += ["--seeds=1", "--runs-per-device=0"]
    run_sweep(*flags, "--grid=loss_fn=parts.py:compute_squared_error")

    Path("moved").mkdir()
    Path("moved/parts.py").write_text(f"# A comment.\n{source}")
    flags.append("--grid=loss_fn=moved/parts.py:compute_squared_error")
    assert "0 of 1 trials" in run_sweep(*flags, "--estimate-only")
    assert [row["status"] for row in read_summary_rows(*flags)] == ["finished"]
    Path("moved/parts.py").write_text(source.replace(".mean(1)", ".sum(1)"))
    assert "two different versions of loss_fn" in run_sweep(*flags, expected_status=1)
    Path("moved/parts.py").write_text(source)
    Path("parts.py").write_text(source.replace("momentum=0.9", "momentum=0.8"))
    assert "two different versions of optimizer" in run_sweep(*flags, expected_status=1)

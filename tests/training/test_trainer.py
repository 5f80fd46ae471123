"""Tests how the training loop stops, saves and resumes."""

import itertools
import json
import shutil
import signal

import numpy as np
import pytest

from hopejax.data.loader.workers import WorkerCrashedError
from hopejax.errors import HopejaxError
from hopejax.ops import heap
from hopejax.runs.directory import RunDirectory
from hopejax.runs.metric_writers import MetricWriter
from hopejax.runs.restore import restore_run
from hopejax.training import Interrupted, train_and_evaluate, trainer
from hopejax.training.evaluation import Evaluator
from hopejax.training.input_pipeline import TrainLoader
from hopejax.training.train_step import TrainStep
from tests.helpers.paths import FIXTURES_DIRECTORY
from tests.helpers.processes import digest_run, send_signals_at_call
from tests.helpers.runs import (
    SHALLOW_CONFIG_FIELDS,
    STEPS_PER_EPOCH,
    create_tiny_dataset,
    read_file_contents,
    read_tensorboard_scalars,
    train_monitored_run,
    train_tiny_run,
)

pytestmark = pytest.mark.slow


def interrupt_training(workdir, step, **overrides):
    """Trains in `workdir` until a SIGINT arrives during the call of the train step for `step`."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        send_signals_at_call(patch, TrainStep, "run_steps", step, signal.SIGINT)
        train_tiny_run(workdir, **overrides)


@pytest.fixture(scope="module")
def last_epoch_evaluation_digest(tmp_path_factory):
    """Returns the digest of an uninterrupted run that evaluates only its last epoch."""
    workdir = tmp_path_factory.mktemp("eval_every_3")
    train_tiny_run(workdir, eval_every=3)
    return digest_run(workdir)


def test_train_on_signal_saves_immediately_and_resumes_bit_exact(
    tmp_path, monkeypatch, reference_run
):
    monkeypatch.chdir(tmp_path)
    original_handler = signal.getsignal(signal.SIGTERM)
    for owner, method_name, call_number, signal_number, expected_step in [
        (TrainStep, "run_steps", 3, signal.SIGINT, 3),
        (Evaluator, "__call__", 2, signal.SIGTERM, 2 * STEPS_PER_EPOCH),
        # A signal after the last step must still keep a sweep from starting its next run.
        (MetricWriter, "close", 1, signal.SIGTERM, 3 * STEPS_PER_EPOCH),
    ]:
        with monkeypatch.context() as patch, pytest.raises(Interrupted) as error_info:
            send_signals_at_call(patch, owner, method_name, call_number, signal_number)
            train_tiny_run("a relative/directory")
        assert error_info.value.exit_status == 128 + signal_number
        assert restore_run("a relative/directory").checkpoint.arrays["step"] == expected_step
    assert signal.getsignal(signal.SIGTERM) == original_handler

    workdir = tmp_path / "a relative/directory"
    assert digest_run(workdir) == digest_run(reference_run)
    history = RunDirectory(workdir).read_history()
    assert all(record["images_per_second"] > 0 for record in history)
    for tag in ("train_loss", "test_error", "cosine/projection_1"):
        expected = [(record["step"], np.float32(record[tag])) for record in history]
        assert read_tensorboard_scalars(workdir, tag) == expected


def test_train_on_signal_during_evaluation_resumes_with_that_evaluation(
    tmp_path, monkeypatch, reference_run
):
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        send_signals_at_call(patch, Evaluator, "__call__", 3, signal.SIGTERM)
        train_tiny_run(tmp_path)
    assert len(RunDirectory(tmp_path).read_history()) == 2
    assert RunDirectory(tmp_path).checkpoints.all_steps()[-1] == 3 * STEPS_PER_EPOCH - 1

    monkeypatch.delattr(TrainStep, "lower")  # No step is left to compile.
    train_tiny_run(tmp_path)
    assert digest_run(tmp_path) == digest_run(reference_run)


def test_train_with_muon_resumes_bit_exact(tmp_path):
    # This is the train step of test_sharding.py.
    overrides = SHALLOW_CONFIG_FIELDS | {"optimizer": "muon", "weight_averaging": 0.9}
    train_tiny_run(tmp_path / "reference", **overrides)
    interrupt_training(tmp_path / "resumed", 3, **overrides)
    train_tiny_run(tmp_path / "resumed", **overrides)
    assert digest_run(tmp_path / "resumed") == digest_run(tmp_path / "reference")


def test_train_on_second_sigint_raises_keyboard_interrupt(tmp_path, monkeypatch):
    send_signals_at_call(
        monkeypatch, trainer, "_restore_or_create_state", 1, signal.SIGINT, signal.SIGINT
    )
    with pytest.raises(KeyboardInterrupt):
        train_tiny_run(tmp_path)


def test_train_with_more_epochs_continues_finished_run(tmp_path, reference_run):
    first_history = train_tiny_run(tmp_path, epochs=1)
    assert train_tiny_run(tmp_path, checkpoint_seconds=0.0)[:1] == first_history
    assert digest_run(tmp_path) == digest_run(reference_run)
    assert RunDirectory(tmp_path).read_metadata().config.epochs == 3


def test_train_corrupt_latest_checkpoint_is_quarantined_and_recomputed(
    finished_run, reference_run, caplog
):
    for path in finished_run.glob("checkpoints/24/state/**/d/*"):  # Small arrays are stored twice.
        path.write_bytes(path.read_bytes()[:100])
    (finished_run / "checkpoints/24.orbax-checkpoint-tmp/state").mkdir(parents=True)
    train_tiny_run(finished_run)
    assert "24 is corrupt" in caplog.text
    assert digest_run(finished_run) == digest_run(reference_run)
    assert len(list(finished_run.glob("damaged-checkpoint-24-*"))) == 1
    assert not list(finished_run.glob("checkpoints/*tmp*"))


@pytest.mark.parametrize("nan_call_number", [2, STEPS_PER_EPOCH])
def test_train_nan_loss_raises_and_keeps_last_finite_checkpoint(
    finished_run, monkeypatch, nan_call_number
):
    call_count = 0
    original_fn = TrainStep.run_steps

    def inject_nan(train_step, state, images, labels):
        nonlocal call_count
        call_count += 1
        if call_count == nan_call_number:
            layer = {name: array * np.nan for name, array in state.params["model_4"].items()}
            state = state._replace(params=state.params | {"model_4": layer})
        return original_fn(train_step, state, images, labels)

    monkeypatch.setattr(TrainStep, "run_steps", inject_nan)
    with pytest.raises(HopejaxError, match="diverged"):
        train_tiny_run(finished_run, epochs=5, checkpoint_seconds=0.0)
    arrays = restore_run(finished_run).checkpoint.arrays
    assert 3 * STEPS_PER_EPOCH <= arrays["step"] < 3 * STEPS_PER_EPOCH + nan_call_number
    assert all(np.isfinite(array).all() for array in arrays.values())
    assert call_count <= nan_call_number + 1
    assert len(RunDirectory(finished_run).read_history()) == 3


@pytest.mark.parametrize("name", ["format_1", "format_2", "format_3", "format_6", "format_11"])
def test_train_stored_run_directory_opens_and_resumes(tmp_path, name):
    """Each fixture is `create_tiny_config` at epoch 2. Never regenerate one: users have these."""
    workdir = shutil.copytree(FIXTURES_DIRECTORY / "runs" / name, tmp_path / "run")
    original_files = read_file_contents(workdir)
    stored_history = RunDirectory(workdir).read_history()
    stored_dynamics = RunDirectory(workdir).dynamics.read_records()
    assert len(stored_dynamics) == (2 if name in ("format_6", "format_11") else 0)
    metadata, predictor, _ = restore_run(workdir)
    assert read_file_contents(workdir) == original_files
    norms = np.linalg.norm(predictor.params["projection_1"]["projection_kernel"], axis=0)
    np.testing.assert_allclose(norms, 1, rtol=1e-5)

    history = train_and_evaluate({**metadata.config, "epochs": 3}, workdir, create_tiny_dataset())
    assert history[:-1] == stored_history
    assert "largest_cosine" not in json.dumps(history)
    assert 0 <= history[-1]["train_error"] < 100
    assert RunDirectory(workdir).dynamics.read_records()[: len(stored_dynamics)] == stored_dynamics
    assert (history[-1]["epoch"], history[-1]["step"]) == (3, 3 * STEPS_PER_EPOCH)
    assert history[-1]["test_loss"] < stored_history[-1]["test_loss"]
    assert json.loads((workdir / "config.json").read_text())["format_version"] == 11


@pytest.mark.parametrize("step", [STEPS_PER_EPOCH, STEPS_PER_EPOCH + 1, 2 * STEPS_PER_EPOCH + 3])
def test_train_interrupted_before_first_evaluation_resumes_bit_exact(
    tmp_path, last_epoch_evaluation_digest, step
):
    interrupt_training(tmp_path, step, eval_every=3)
    if step > 2 * STEPS_PER_EPOCH:
        with pytest.raises(HopejaxError, match="epochs must be 3, got 2"):
            train_tiny_run(tmp_path, eval_every=3, epochs=2)
    train_tiny_run(tmp_path, eval_every=3)
    assert digest_run(tmp_path) == last_epoch_evaluation_digest


def test_train_worker_crash_saves_checkpoint(tmp_path, monkeypatch):
    iterate_epoch = TrainLoader.iterate_epoch

    def crash_after_five_chunks(*args):
        yield from itertools.islice(iterate_epoch(*args), 5)
        raise WorkerCrashedError("crashed")

    monkeypatch.setattr(TrainLoader, "iterate_epoch", crash_after_five_chunks)
    with pytest.raises(WorkerCrashedError):
        train_tiny_run(tmp_path)
    assert restore_run(tmp_path).checkpoint.arrays["step"] == 5


def test_train_callback_error_and_kill_lose_and_duplicate_no_record(tmp_path, monitored_run):
    def raise_at_step_12(record):
        if record["step"] == 12:
            raise KeyError("no connection")

    with pytest.raises(KeyError, match="no connection"):
        train_monitored_run(tmp_path, raise_at_step_12)
    assert RunDirectory(tmp_path).checkpoints.all_steps()[-1] == 13
    shutil.rmtree(tmp_path / "checkpoints/13")  # Simulates a kill before the save.
    with (tmp_path / "dynamics.jsonl").open("a") as file:
        file.write('{"step": 16, "mean_cos')
    train_monitored_run(tmp_path)

    expected_workdir, _ = monitored_run
    expected_text = (expected_workdir / "dynamics.jsonl").read_text()
    assert (tmp_path / "dynamics.jsonl").read_text() == expected_text
    tag = "max_cosine/projection_1"
    assert read_tensorboard_scalars(tmp_path, tag) == read_tensorboard_scalars(
        expected_workdir, tag
    )


def test_train_as_library_call_leaves_heap_policy_unchanged(reference_run):
    assert RunDirectory(reference_run).read_history()
    assert heap._libc is None

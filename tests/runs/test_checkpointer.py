import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from hopejax.core.masks import flatten_with_paths
from hopejax.ops import platform
from hopejax.runs import checkpointer as checkpointer_module
from hopejax.runs.checkpointer import Checkpointer
from hopejax.runs.checkpoints import CheckpointManager
from hopejax.runs.directory import RunDirectory
from hopejax.runs.error_analysis import ErrorAnalysis
from hopejax.runs.train_state import TrainState
from hopejax.training.initialization import create_train_state
from hopejax.training.train_step import TrainStep
from tests.helpers.runs import STEPS_PER_EPOCH, create_tiny_setup, train_tiny_run

pytestmark = pytest.mark.slow


def test_set_precision_differs_from_checkpoint_warns(finished_run, monkeypatch, caplog):
    train_tiny_run(finished_run, epochs=4)
    assert "config.dtype=auto" not in caplog.text

    monkeypatch.setattr(platform, "CPU", platform.CPU._replace(dtype="bfloat16"))
    train_tiny_run(finished_run, epochs=5)
    assert "to bfloat16 on these devices. The run's earlier steps used float32." in caplog.text
    assert RunDirectory(finished_run).checkpoints.read_precision(5 * STEPS_PER_EPOCH) == "bfloat16"


def test_save_concurrent_with_donating_step_stores_earlier_values(tmp_path, monkeypatch):
    step_finished = threading.Event()
    write_checkpoint = CheckpointManager._write_checkpoint

    def write_after_step(*args):
        assert step_finished.wait(60)
        write_checkpoint(*args)

    monkeypatch.setattr(CheckpointManager, "_write_checkpoint", write_after_step)
    setup = create_tiny_setup()
    train_step = TrainStep(setup)
    state = train_step.shard_state(create_train_state(setup))
    checkpointer = Checkpointer(RunDirectory(tmp_path), interval_seconds=0)
    checkpointer.save(1, train_step.gather_state(state), images_per_second=0.0)
    jax.block_until_ready(train_step.run_steps(state, *next(train_step.loader.iterate_epoch(1, 0))))
    assert state.step.is_deleted()
    assert not checkpointer.should_save()  # Only one save runs at a time.

    step_finished.set()
    checkpointer.wait_until_finished()
    saved = RunDirectory(tmp_path).checkpoints.restore(1).arrays
    expected = flatten_with_paths(create_train_state(setup))
    jax.tree.map(np.testing.assert_array_equal, saved, expected)


def test_should_save_epoch_short_epochs_selects_best_and_every_ten_seconds(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    saved_steps = []
    monkeypatch.setattr(checkpointer_module, "time", clock)
    monkeypatch.setattr(CheckpointManager, "save", lambda _, step, __: saved_steps.append(step))
    state = TrainState(np.int32(1), {}, {}, {}, (), None, np.zeros(()), np.int32(0))
    checkpointer = Checkpointer(RunDirectory(tmp_path), interval_seconds=600)
    analysis = ErrorAnalysis(1, 0, *[np.zeros((0, 3), int)] * 5)
    for epoch, error in enumerate([50, 60, 40, 45, 45, 45, 45, 45], 1):
        clock.monotonic = lambda epoch=epoch: 4 * epoch
        checkpointer.add_evaluation({"step": epoch, "test_error": error}, analysis)
        if checkpointer.should_save_epoch():
            checkpointer.save(epoch, state, images_per_second=0.0)
    assert saved_steps == [1, 3, 6]

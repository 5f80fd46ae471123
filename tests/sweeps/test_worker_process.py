"""The communication with a worker process, and its configuration."""

import contextlib
import logging
import os
import resource
import signal
import warnings

import jax
import numpy as np
import pytest

from hopejax.errors import HopejaxError
from hopejax.runs.checkpoints import Checkpoint, CheckpointManager
from hopejax.sweeps.worker_process import WorkerProcess
from hopejax.training.stopping import StopSignal
from tests.helpers.sweeps import create_trials

pytestmark = pytest.mark.slow


def test_worker_process_logs_errors_and_crash_reach_parent(caplog):
    def log_and_fail(trial, _mesh, _stop_signal):
        logging.getLogger("hopejax").warning("seed %d on %s", trial.seed, os.sched_getaffinity(0))
        if trial.seed == 0:
            raise HopejaxError("the disk is full")
        if trial.seed == 1:
            raise KeyError("a bug")
        os.kill(os.getpid(), signal.SIGKILL)

    core = min(os.sched_getaffinity(0))
    trials = create_trials("mlp_hope", 3)
    expected_errors = [
        (HopejaxError, "disk is full"),
        (RuntimeError, "a bug"),
        (HopejaxError, "exited unexpectedly"),
    ]
    with contextlib.closing(WorkerProcess(log_and_fail, [core])) as worker:
        for trial, (error_type, message) in zip(trials, expected_errors, strict=True):
            with pytest.raises(error_type, match=message):
                worker.train_trial(trial, None, StopSignal())
    assert f"seed 1 on {{{core}}}" in caplog.text


def test_worker_process_configuration_matches_command(tmp_path, caplog, capfd):
    def probe_configuration(trial, _mesh, _stop_signal):
        if trial.seed == 0:
            warnings.warn("a deprecated call", stacklevel=1)
            return jax.config.jax_default_matmul_precision, jax.config.jax_compilation_cache_dir
        if trial.seed == 1:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 9 GB")
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        arrays = {f"a/{index}": np.ones(100_000) for index in range(8)}
        checkpoints = CheckpointManager(tmp_path / "checkpoints")
        checkpoints.save(1, Checkpoint(arrays, [], []))
        checkpoints.wait_until_finished()

    trials = create_trials("mlp_hope", 3)
    with jax.default_matmul_precision("highest"):
        worker = WorkerProcess(probe_configuration, sorted(os.sched_getaffinity(0)))
    with contextlib.closing(worker):
        jax_options = worker.train_trial(trials[0], None, StopSignal())
        assert jax_options == ("highest", jax.config.jax_compilation_cache_dir)
        with pytest.raises(MemoryError, match="9 GB"):
            worker.train_trial(trials[1], None, StopSignal())
        with pytest.raises(HopejaxError, match="Could not save a checkpoint"):
            worker.train_trial(trials[2], None, StopSignal())
    assert "Warning: a deprecated call" in caplog.text
    assert "Traceback" not in capfd.readouterr().err

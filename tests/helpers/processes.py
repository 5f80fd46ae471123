"""Runs the hopejax command in a subprocess, and kills it at a seeded random time."""

import hashlib
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
from tqdm import tqdm

from hopejax import cli
from hopejax.runs.directory import RunDirectory
from hopejax.runs.restore import restore_run
from hopejax.training import hosts, sharding
from hopejax.training.throughput import Throughput
from tests.helpers.runs import SHALLOW_CONFIG_FIELDS, create_config_flags

# A narrow Single-HOPE-Block with dropout, augmentation and weight averaging that saves constantly.
RUN_ARGUMENTS = [
    "--config=quickstart",
    "--config.width=0.06",
    "--config.image_size=16",
    "--config.workers=0",
    "--config.augment",
    "--config.weight_averaging=0.9",
    "--config.batch_size=50",
    "--config.epochs=3",
    "--config.checkpoint_seconds=0.1",
]
_TIMEOUT_SECONDS = 300

# Forking from a server that has already imported the libraries saves seconds per process.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "hopejax.commands.train",
        "hopejax.commands.sweep",
        "hopejax.analysis.report",
        "orbax.checkpoint",
        "tensorboardX",
    ]
)


def create_process_flags(dataset: Path | None, **overrides: object) -> list[str]:
    """Returns the flags of a shallow network, whose compiled step all subprocesses share."""
    fields = SHALLOW_CONFIG_FIELDS | {"dataset": dataset, "weight_averaging": 0.9}
    return create_config_flags(**fields | overrides)


def _run_command(
    arguments: list[str],
    log_path: Path,
    device_count: int,
    cache_directory: str,
    setup_fn: Callable[[], None] | None,
) -> None:
    with log_path.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ["XDG_CACHE_HOME"] = cache_directory
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", device_count)
    tqdm.set_lock(threading.RLock())  # The default lock is a semaphore, which a kill would leak.
    if setup_fn:
        setup_fn()
    sys.argv[1:] = arguments
    cli.main()


class CommandProcess:
    """Runs the hopejax command in a subprocess.

    Args:
        arguments: The command-line arguments, without --workdir.
        workdir: The run directory. The log file is created in its parent.
        devices: Number of CPU devices.
        setup_fn: Called in the subprocess before the command.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        workdir: Path,
        devices: int = 1,
        setup_fn: Callable[[], None] | None = None,
    ) -> None:
        descriptor, log_name = tempfile.mkstemp(".log", dir=workdir.parent)
        os.close(descriptor)
        self._log_path = Path(log_name)
        self._process = _context.Process(
            target=_run_command,
            kwargs={
                "arguments": [*arguments, f"--workdir={workdir}"],
                "log_path": self._log_path,
                "device_count": devices,
                "cache_directory": os.environ.get("XDG_CACHE_HOME", ""),
                "setup_fn": setup_fn,
            },
        )
        self._process.start()

    @property
    def output(self) -> str:
        """Returns everything that the process has written to stdout and stderr so far."""
        return self._log_path.read_text()

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Polls `condition` until it is true, and raises on a timeout or if the process exits."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not condition():
            if time.monotonic() > deadline or not self._process.is_alive():
                self._process.kill()
                raise RuntimeError(
                    "Expected condition to become true, but the command exited or exceeded the "
                    f"timeout of {_TIMEOUT_SECONDS} s:\n{self.output}"
                )
            time.sleep(0.005)

    def send_signal(self, signal_number: int) -> None:
        """Sends `signal_number` to the process if it is still running."""
        if self._process.is_alive() and self._process.pid:
            os.kill(self._process.pid, signal_number)

    def wait_for_exit(self) -> int:
        """Waits for the exit status, which is -N if signal N terminated the process."""
        self._process.join(_TIMEOUT_SECONDS)
        if self._process.exitcode is None:
            self._process.kill()
            raise RuntimeError(
                f"The command exceeded the timeout of {_TIMEOUT_SECONDS} s:\n{self.output}"
            )
        return self._process.exitcode

    def wait_for_success(self) -> None:
        """Waits for the process to exit, and raises unless its exit status is 0."""
        exit_status = self.wait_for_exit()
        if exit_status:
            raise RuntimeError(f"Expected exit status 0, got {exit_status}:\n{self.output}")


def disable_report() -> None:
    """Makes the command in this process skip the HTML report, which takes seconds to render."""
    mock.patch("hopejax.analysis.report.write_report").start()


def shard_all_dense_kernels() -> None:
    """Makes this process shard dense kernels of any size."""
    sharding.MIN_SHARDED_KERNEL_SIZE = 1


def shard_kernels_without_report() -> None:
    """Calls `shard_all_dense_kernels` and `disable_report`."""
    shard_all_dense_kernels()
    disable_report()


def shorten_heartbeat_timeout() -> None:
    """Makes this process detect a lost host sooner, and calls `shard_all_dense_kernels`."""
    hosts._HEARTBEAT_TIMEOUT_SECONDS = 10
    shard_all_dense_kernels()


def limit_file_size() -> None:
    """Simulates a full disk without a mount: a tiny run's logs fit, and its weights do not."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))


def digest_run(workdir: Path) -> str:
    """Hashes the latest and best checkpoints of `workdir`, and its metrics without throughput."""
    history = [
        record | dict.fromkeys(Throughput._fields)
        for record in RunDirectory(workdir).read_history()
    ]
    digest = hashlib.sha256(repr(history).encode())
    for best in (False, True):
        for path, array in sorted(restore_run(workdir, best=best).checkpoint.arrays.items()):
            digest.update(path.encode() + array.tobytes())
    return digest.hexdigest()[:16]


class RunDurations(NamedTuple):
    """Holds the durations of an uninterrupted run.

    Attributes:
        startup_seconds: Time until the first save.
        training_seconds: Time from the first save to the last.
    """

    startup_seconds: float
    training_seconds: float


def run_uninterrupted(workdir: Path, arguments: Sequence[str] = RUN_ARGUMENTS) -> RunDurations:
    """Trains in `workdir` with the command-line `arguments`, and returns the durations."""
    process = CommandProcess(arguments, workdir, setup_fn=disable_report)
    start_time = time.monotonic()
    process.wait_until((workdir / "checkpoints").exists)
    first_save_time = time.monotonic()
    process.wait_until(lambda: "Test error" in process.output)
    durations = RunDurations(first_save_time - start_time, time.monotonic() - first_save_time)
    process.wait_for_success()
    return durations


def start_and_kill(
    workdir: Path, seed: int, durations: RunDurations, arguments: Sequence[str] = RUN_ARGUMENTS
) -> None:
    """Starts a run in `workdir`, and sends SIGKILL at a random time within `durations`.

    One `seed` in ten kills the run during startup, and the others during training.
    """
    rng = random.Random(seed)
    while True:
        process = CommandProcess(arguments, workdir)
        if seed % 10 == 9:
            time.sleep(rng.uniform(0, durations.startup_seconds))
        else:
            process.wait_until((workdir / "checkpoints").exists)
            time.sleep(rng.uniform(0, durations.training_seconds))
        process.send_signal(signal.SIGKILL)
        if process.wait_for_exit() == -signal.SIGKILL:
            return
        process.wait_for_success()  # The run finished before the kill, so it is repeated.
        shutil.rmtree(workdir)


def send_signals_at_call(monkeypatch, owner, method_name, call_number, *signal_numbers):
    """Raises `signal_numbers` at the `call_number`th call of `method_name` on `owner`."""
    original_fn = getattr(owner, method_name)
    call_count = 0

    def signal_and_call(*args, **kwargs):
        nonlocal call_count
        call_count += 1
        if call_count == call_number:
            for signal_number in signal_numbers:
                signal.raise_signal(signal_number)
        return original_fn(*args, **kwargs)

    monkeypatch.setattr(owner, method_name, signal_and_call)

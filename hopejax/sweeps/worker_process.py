"""A worker process that is pinned to a subset of the CPU cores, and trains the trials it receives.

The parent sends a `Trial` to start it, or a signal number to stop it. The worker replies with any
number of log records, followed by the trial's result or exception.
"""

import contextlib
import logging
import logging.handlers
import os
import signal
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import jax

from hopejax.config.fields import list_custom_parts
from hopejax.data.loader import workers as data_workers
from hopejax.errors import HopejaxError
from hopejax.models.custom import wrap_user_errors
from hopejax.sweeps.grid import Trial
from hopejax.sweeps.results import TrialResult
from hopejax.training.distributed import DeviceMesh
from hopejax.training.process_setup import configure_process
from hopejax.training.stopping import Interrupted, StopSignal, is_out_of_memory

TrainFn = Callable[[Trial, DeviceMesh, StopSignal], TrialResult | None]

_POLL_INTERVAL_SECONDS = 0.1

logger = logging.getLogger("hopejax")


class WorkerProcess:
    """A subprocess that is pinned to a subset of the CPU cores, and trains one trial at a time.

    Args:
        train_fn: Picklable function that the subprocess calls for each trial.
        cores: Indices of the CPU cores in the subprocess's affinity mask.
    """

    def __init__(self, train_fn: TrainFn, cores: Sequence[int]) -> None:
        from loky.backend import get_context

        context = get_context("loky")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(
            target=_serve_trials,
            kwargs={
                "connection": child_connection,
                "train_fn": train_fn,
                "cores": cores,
                "jax_options": _get_jax_options(),
                "log_level": logger.getEffectiveLevel(),
            },
        )
        self._process.start()
        child_connection.close()

    def train_trial(self, trial: Trial, _mesh: DeviceMesh, stop_signal: StopSignal) -> TrialResult:
        """Trains `trial` in the process, and returns its result or reraises its exception.

        Args:
            trial: The trial to train.
            _mesh: Unused. It is required by `TrainFn`, but the process creates its own mesh.
            stop_signal: Forwarded to the process when it is set.

        Raises:
            HopejaxError: If a custom part of `trial` cannot be pickled, or if the process dies.
        """
        message = _serialize_trial(trial)
        try:
            self._connection.send_bytes(message)
            reply = self._receive_reply(stop_signal)
        except (EOFError, ConnectionError) as error:
            if stop_signal.is_set():  # The signal killed the process before it could ignore it.
                raise Interrupted(None, stop_signal.signal_number) from error
            self._process.join(timeout=5)  # Makes the exit code available.
            raise HopejaxError(
                f"The worker process of trial {trial.name} exited unexpectedly with exit code "
                f"{self._process.exitcode}, before returning a result. Rerun the command to resume "
                "the sweep. If it ran out of memory, add --runs-per-device=0 to train one trial "
                "at a time."
            ) from error
        if isinstance(reply, BaseException):
            raise reply
        return reply

    def close(self) -> None:
        """Closes the connection, which stops any running trial, and joins the process."""
        self._connection.close()
        self._process.join()

    def _receive_reply(self, stop_signal: StopSignal) -> Any:
        """Blocks until the worker sends the trial's result or exception, and returns it.

        While it waits, it passes the worker's log records to the logger, and sends a stop request
        to the worker if `stop_signal` is set.
        """
        has_sent_stop = False
        while True:
            if stop_signal.is_set() and not has_sent_stop:
                self._connection.send(stop_signal.signal_number)
                has_sent_stop = True
            if self._connection.poll(_POLL_INTERVAL_SECONDS):
                message = self._connection.recv()
                if not isinstance(message, logging.LogRecord):
                    return message
                logger.handle(message)


def _serialize_trial(trial: Trial) -> bytes:
    """Pickles `trial` with cloudpickle, since its custom parts may be closures in a config file."""
    fields = trial.sweep_config.local_fields
    for name in list_custom_parts(fields):
        with wrap_user_errors(
            f"config.{name} must be picklable, or be given as FILE.py:NAME, for a worker process"
        ):
            cloudpickle.dumps(fields[name])
    return cloudpickle.dumps(trial)


def _get_jax_options() -> dict[str, Any]:
    """Returns the picklable values of `jax.config`, to be applied in the worker process."""
    options = dict(jax.config.values)
    del options["jax_default_device"]  # A device cannot be pickled.
    return options


def _serve_trials(
    connection: Connection,
    train_fn: TrainFn,
    cores: Sequence[int],
    jax_options: dict[str, Any],
    log_level: int,
) -> None:
    """Runs the worker process's main loop, which trains trials until `connection` is closed.

    Args:
        connection: Pipe to the parent process.
        train_fn: Called for each trial that the parent sends.
        cores: Indices of the CPU cores to pin the process to.
        jax_options: The parent's `jax.config` values.
        log_level: Level of the "hopejax" logger.
    """
    os.sched_setaffinity(0, cores)  # JAX starts one thread per core when its backend initializes.
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # The parent forwards these.
        signal.signal(signal_number, signal.SIG_IGN)
    for name, value in jax_options.items():
        if jax.config.values.get(name, value) != value:  # Some exist only after an import.
            jax.config.update(name, value)
    handler = _ConnectionHandler(connection)
    configure_process(handler, log_level)
    stop_signal = StopSignal()

    def run_trial(trial: Trial) -> None:
        try:
            handler.send_message(train_fn(trial, DeviceMesh(), stop_signal))
        except (HopejaxError, OSError) as error:  # The command prints these without a traceback.
            handler.send_message(error)
        except BaseException as error:  # Converted to text, because it may not be picklable.
            if is_out_of_memory(error):
                handler.send_message(MemoryError(str(error)))
            else:
                message = f"Trial {trial.name} failed:\n{traceback.format_exc()}"
                handler.send_message(RuntimeError(message))

    # Training runs in a second thread, so that this one can receive a stop request.
    with ThreadPoolExecutor(1) as executor:
        try:
            while True:
                request = connection.recv()
                if isinstance(request, Trial):
                    executor.submit(run_trial, request)
                else:
                    stop_signal.set(request)
        except (EOFError, ConnectionError):  # The parent has finished, or was killed.
            stop_signal.set()
    data_workers.shut_down_workers()


class _ConnectionHandler(logging.handlers.QueueHandler):
    """A logging handler that sends log records and trial results through `connection`.

    The handler's lock serializes the sends of all threads.
    """

    def __init__(self, connection: Connection) -> None:
        logging.Handler.__init__(self)
        self._connection = connection

    def enqueue(self, record: logging.LogRecord) -> None:
        """Sends `record` to the parent process instead of a queue."""
        self.send_message(record)

    def send_message(self, message: Any) -> None:
        """Sends `message` to the parent process, or discards it if the connection is closed."""
        assert self.lock
        with self.lock, contextlib.suppress(ConnectionError):
            self._connection.send(message)

"""A pool of workers that train a sweep's trials concurrently, each driven by a thread."""

import contextlib
import contextvars
import functools
import logging
import math
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import jax
import jax.extend

from hopejax.config.fields import ConfigValues, is_builtin_network
from hopejax.errors import HopejaxError
from hopejax.ops.cuda import CUDA13_PACKAGES, supports_concurrent_streams, validate_gpu_setup
from hopejax.ops.hardware import (
    can_partition_cores,
    describe_hardware,
    get_host_memory_bytes,
    partition_cores,
)
from hopejax.support.system import count_available_cores
from hopejax.sweeps.grid import Trial
from hopejax.sweeps.results import TrialResult
from hopejax.sweeps.worker_process import TrainFn, WorkerProcess
from hopejax.training.distributed import DeviceMesh
from hopejax.training.stopping import Interrupted, StopSignal, handle_stop_signals

_MAX_TRIALS_PER_DEVICE = 16
_DEFAULT_TRIALS_PER_GPU = 3
_MAX_SMALL_BATCH_PIXELS = 2**19  # The fast CIFAR recipe is just below this.
# A generous memory budget for a small trial's state, dataset, training step and autotuning.
_SMALL_TRIAL_BYTES = 4 << 30

_log_prefix = contextvars.ContextVar("log_prefix", default="")

logger = logging.getLogger("hopejax")


def create_client_meshes(clients_per_device: int) -> list[DeviceMesh]:
    """Creates `clients_per_device` JAX clients, and returns a mesh for each client and device.

    Each mesh has one device, and all meshes can execute programs concurrently.
    """
    meshes: list[DeviceMesh] = []
    for client_index in range(clients_per_device):
        if client_index > 0:
            # A JAX client runs one program at a time on a device. A new client's devices have
            # separate streams, and the devices of the earlier clients remain usable.
            jax.extend.backend.clear_backends()
        meshes += [DeviceMesh([device]) for device in jax.devices()]
    return meshes


class WorkerPool:
    """Workers that train trials concurrently: threads on GPUs, or processes on a Linux CPU.

    Create it before JAX's first computation, because it configures the GPU allocator.

    Args:
        trials: The trials to train, whose number and size limit the number of workers.
        trials_per_device: Number of concurrent trials per device. With 0, one trial at a time
            uses all devices. With None, small trials share the GPUs or cores of a single host.

    Attributes:
        trials_per_device: The resolved number of concurrent trials per device.
        meshes: The devices of each worker.

    Raises:
        HopejaxError: If `trials_per_device` is invalid or unsupported, or a GPU is unusable.
    """

    def __init__(self, trials: Sequence[Trial], trials_per_device: int | None) -> None:
        if trials_per_device is not None and not 0 <= trials_per_device <= _MAX_TRIALS_PER_DEVICE:
            raise HopejaxError(
                f"--runs-per-device must be in [0, {_MAX_TRIALS_PER_DEVICE}], "
                f"got {trials_per_device}."
            )
        if jax.distributed.is_initialized():
            if trials_per_device:
                raise HopejaxError(
                    f"--runs-per-device must be 0 in multi-host training, got {trials_per_device}. "
                    "Pass --machines and --machine-index to give each host separate trials."
                )
            trials_per_device = 0
        has_large_trial = not all(_is_small_config(trial.sweep_config.settings) for trial in trials)
        if trials_per_device is None and has_large_trial:
            trials_per_device = 0
        if trials_per_device != 0:
            # Each worker has an allocator, and the first would preallocate 75% of the memory.
            os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        if trials:  # Sweeps bypass `train_and_evaluate`, and the backend starts here.
            validate_gpu_setup()
        if trials_per_device is None:
            trials_per_device = _get_default_trials_per_device()

        self.trials_per_device = min(trials_per_device, math.ceil(len(trials) / jax.device_count()))
        if self.trials_per_device > 1 and not _can_share_devices():
            raise HopejaxError(
                f"--runs-per-device must be 0 or 1 on this GPU, got {trials_per_device}: cuBLAS "
                "before 13.2 can corrupt data when trials run concurrently on one GPU. To allow "
                f"larger values, run `pip install {CUDA13_PACKAGES}` in a new environment."
            )
        self._cores_by_process = partition_cores(self.trials_per_device)
        if self._cores_by_process:
            meshes = [DeviceMesh() for _ in self._cores_by_process]
        else:
            meshes = create_client_meshes(self.trials_per_device)
        self.meshes = meshes[: len(trials)] or [DeviceMesh()]

    @property
    def hardware(self) -> str:
        """A description of the devices of one trial, such as "4 x NVIDIA H100".

        A fraction, as in "1/3 x NVIDIA H100", means that concurrent trials share the device.
        """
        mesh = self.meshes[0]
        worker_count = len(self.meshes)
        return describe_hardware(mesh.devices[0], mesh.size, self.trials_per_device, worker_count)

    def train_trials(
        self,
        trials: Sequence[Trial],
        train_fn: TrainFn,
        save_result_fn: Callable[[TrialResult], None],
    ) -> None:
        """Trains `trials` in order, each on the next idle worker.

        If a trial raises an error, the other running trials are stopped before it is reraised.

        Args:
            trials: The trials to train.
            train_fn: Trains a trial on a mesh. It must be picklable for worker processes.
            save_result_fn: Called in this process with each result other than None.

        Raises:
            Interrupted: On SIGINT or SIGTERM, after the running trials have saved checkpoints.
        """
        queue = deque(enumerate(trials, 1))

        def run_worker(worker_train_fn: TrainFn, mesh: DeviceMesh, stop_signal: StopSignal) -> None:
            while queue and not mesh.reduce_any(stop_signal.is_set()):
                try:
                    trial_number, trial = queue.popleft()
                except IndexError:  # Another worker took the last trial.
                    return
                _log_prefix.set("")
                logger.info("Trial %d of %d: %s", trial_number, len(trials), trial.name)
                if len(self.meshes) > 1:
                    _log_prefix.set(f"{trial.name}: ")
                with jax.default_device(mesh.devices[0] if self.trials_per_device else None):
                    result = worker_train_fn(trial, mesh, stop_signal)
                    if result:
                        save_result_fn(result)

        with handle_stop_signals() as stop_signal, contextlib.ExitStack() as exit_stack:
            worker_train_fns = [train_fn] * len(self.meshes)
            for worker_index, cores in enumerate(self._cores_by_process):
                process = WorkerProcess(train_fn, cores)
                exit_stack.callback(process.close)
                worker_train_fns[worker_index] = process.train_trial
            worker_fns = [
                functools.partial(run_worker, worker_train_fn, mesh, stop_signal)
                for worker_train_fn, mesh in zip(worker_train_fns, self.meshes, strict=True)
            ]
            if len(worker_fns) == 1:
                worker_fns[0]()
            else:
                _run_worker_threads(worker_fns, stop_signal)
        if queue:
            raise Interrupted(None, stop_signal.signal_number)


def _run_worker_threads(worker_fns: Sequence[Callable[[], None]], stop_signal: StopSignal) -> None:
    """Calls each of `worker_fns` in a thread, and sets `stop_signal` if one raises an error."""
    logger.addFilter(_add_log_prefix)
    with ThreadPoolExecutor(len(worker_fns), "hopejax-worker") as executor:
        futures = [executor.submit(worker_fn) for worker_fn in worker_fns]
        if wait(futures, return_when=FIRST_EXCEPTION).not_done:
            stop_signal.set()
    errors = [error for error in (future.exception() for future in futures) if error is not None]
    if errors:  # The root cause takes precedence over the interruptions that it led to.
        raise min(errors, key=lambda error: isinstance(error, Interrupted))


def _add_log_prefix(record: logging.LogRecord) -> bool:
    """Logging filter that prefixes `record` with the thread's trial name, and returns True."""
    record.msg = f"{_log_prefix.get()}{record.msg}"
    return True


def _can_share_devices() -> bool:
    return all(map(supports_concurrent_streams, jax.devices()))


def _get_default_trials_per_device() -> int:
    """Returns the default number of concurrent trials per device, based on available memory.

    Each trial is assumed to need `_SMALL_TRIAL_BYTES`. A result of 0 means that one trial at a time
    uses all devices.
    """
    if not _can_share_devices():
        return 1
    memory_stats = jax.devices()[0].memory_stats() or {}
    device_bytes = memory_stats.get("bytes_limit")
    if device_bytes:
        return min(max(1, device_bytes // _SMALL_TRIAL_BYTES), _DEFAULT_TRIALS_PER_GPU)
    if not can_partition_cores():
        return 0
    # The memory of one trial is reserved for the parent process and the rest of the system.
    memory_limit = max(0, get_host_memory_bytes() // _SMALL_TRIAL_BYTES - 1)
    return min(count_available_cores(), memory_limit, _MAX_TRIALS_PER_DEVICE)


def _is_small_config(settings: ConfigValues) -> bool:
    """Returns whether trials with `settings` need little enough memory to share a device.

    This requires a built-in network with `width` <= 1, a `resize_size` of 0, and at most
    `_MAX_SMALL_BATCH_PIXELS` pixels per batch.
    """
    batch_pixels = settings["batch_size"] * settings["image_size"] ** 2
    width = settings.get("width", 1)  # The network "linear" has no width.
    is_narrow = is_builtin_network(settings) and width <= 1
    return batch_pixels <= _MAX_SMALL_BATCH_PIXELS and is_narrow and not settings["resize_size"]

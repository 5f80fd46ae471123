"""Manages the pools of worker processes that decode images outside the calling process."""

import contextlib
import itertools
import math
import multiprocessing.util
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, wait
from typing import Any, NamedTuple

import numpy as np

from hopejax.data.loader import shared_memory
from hopejax.data.loader.decoder import Decoder, DecodeRequest, DecodeResult
from hopejax.errors import HopejaxError
from hopejax.support.system import IS_POSIX, count_available_cores, require_posix

_MAX_DEFAULT_WORKERS = 96  # This many decode faster than eight H100 GPUs can train.
_IDLE_TIMEOUT_SECONDS = 300  # Lets the workers exit while a notebook no longer reads images.
_POOL_SEMAPHORE_COUNT = 8  # For the pool's queues and lock, in addition to one per worker.
_SINGLE_THREAD_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
}

_pools: dict[int, Executor] = {}  # By worker count.
_pools_lock = threading.Lock()
if IS_POSIX:
    os.register_at_fork(after_in_child=_pools.clear)


class WorkerCrashedError(HopejaxError):
    """Raised if a worker process crashes or is killed."""


class _PendingBatch(NamedTuple):
    slot: int
    request: DecodeRequest
    futures: list[Future[DecodeResult]]


class ParallelDecoder:
    """Runs `decoder` in a pool of worker processes that all splits share."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._shared_decoder = shared_memory.SharedObject(decoder)

    def decode_batches(
        self, requests: Iterable[DecodeRequest], batch_size: int, workers: int | None
    ) -> Generator[tuple[np.ndarray, list[DecodeResult]], None, None]:
        """Decodes `requests` in order, prefetching a few batches.

        Args:
            requests: One request per batch.
            batch_size: Number of indices in each request.
            workers: Number of worker processes. None is one per core.

        Yields:
            The uint8 images of a batch, and the result of each task that it was divided into.

        Raises:
            WorkerCrashedError: If a worker process crashes or is killed.
        """
        worker_count = _resolve_worker_count(workers)
        # The pool's overhead per task grows with the number of workers.
        task_size = 64 if worker_count <= 16 else 128
        task_starts = range(0, batch_size, task_size)
        prefetch_count = 2 + math.ceil(1.5 * worker_count / len(task_starts))
        batch_shape = (batch_size, *self._decoder.preprocess.shape)
        buffers = shared_memory.BatchBuffers(batch_shape, prefetch_count)
        pool = _get_pool(worker_count)
        requests = iter(requests)
        pending: deque[_PendingBatch] = deque()

        def submit_batch(request: DecodeRequest) -> None:
            batch = _PendingBatch(buffers.acquire_slot(), request, futures=[])
            pending.append(batch)  # Appended first, because submitting can fail.
            for start in task_starts:
                future = pool.submit(
                    _decode_images_into_buffer,
                    self._shared_decoder.handle,
                    request._replace(indices=request.indices[start : start + task_size]),
                    buffers.file.path,
                    buffers.get_byte_offset(batch.slot, start),
                )
                batch.futures.append(future)

        def describe_pending_record() -> str:
            first_index = max(pending[0].request.indices[0], 0)  # -1 is padding.
            return self._decoder.source.describe_record(first_index)

        try:
            with handle_worker_crash(worker_count, describe_pending_record):
                while True:
                    for request in itertools.islice(requests, prefetch_count - len(pending)):
                        submit_batch(request)
                    if not pending:
                        return
                    results = [future.result() for future in pending[0].futures]
                    slot = pending.popleft().slot
                    yield buffers.read_batch(slot), results
        finally:
            # The path of the buffers may be reused for another file, so no task may start later.
            futures = [future for batch in pending for future in batch.futures]
            wait([future for future in futures if not future.cancel()])


def should_use_workers(workers: int | None) -> bool:
    """Returns whether the process count `workers` is not 0, and this process can have children.

    A daemon process, such as a worker of `multiprocessing.Pool`, cannot have children.
    """
    return workers != 0 and not multiprocessing.current_process().daemon


def get_parallel_map(workers: int | None) -> Callable[..., Iterable[Any]]:
    """Returns the `map` method of the process pool with `workers` processes.

    None selects one process per core. If `workers` is 0 or this is a daemon process, the result is
    the built-in `map`.
    """
    if not should_use_workers(workers):
        return map
    return _get_pool(_resolve_worker_count(workers)).map


@contextlib.contextmanager
def handle_worker_crash(workers: int | None, describe_fn: Callable[[], str]) -> Iterator[None]:
    """Converts `BrokenExecutor` in the `with` block to `WorkerCrashedError`.

    The broken pool is discarded, so that the next request creates a new one.

    Args:
        workers: Number of processes in the pool. None is one per core.
        describe_fn: Function that returns the location of the first unfinished record.

    Raises:
        WorkerCrashedError: If a worker process crashes or is killed.
    """
    try:
        yield
    except BrokenExecutor as error:
        _pools.pop(_resolve_worker_count(workers), None)
        raise WorkerCrashedError(
            "A worker process terminated unexpectedly while decoding the images starting at "
            f"{describe_fn()} (config.workers resolves to {_resolve_worker_count(workers)}). If it "
            "ran out of memory, lower config.workers. Otherwise, check that batch for a corrupt "
            "file."
        ) from error


def _resolve_worker_count(workers: int | None) -> int:
    return workers or min(count_available_cores(), _MAX_DEFAULT_WORKERS)


def _get_pool(worker_count: int) -> Executor:
    """Returns the pool with `worker_count` processes, and creates it on first use."""
    with _pools_lock:
        if worker_count not in _pools:
            _pools[worker_count] = _create_pool(worker_count)
            # A process that multiprocessing started waits for its children before it exits.
            multiprocessing.util.Finalize(None, shut_down_workers, exitpriority=100)
        return _pools[worker_count]


def _create_pool(worker_count: int) -> Executor:
    require_posix("Decoding images in worker processes")
    # Unlike multiprocessing, loky neither forks JAX's threads nor runs the user's script again.
    import loky

    _validate_semaphore_space(worker_count + _POOL_SEMAPHORE_COUNT)
    return loky.ProcessPoolExecutor(
        max_workers=worker_count,
        timeout=_IDLE_TIMEOUT_SECONDS,
        initializer=_initialize_worker,
        initargs=(os.getpid(),),
        env=_SINGLE_THREAD_ENVIRONMENT,
    )


def _validate_semaphore_space(semaphore_count: int) -> None:
    """Raises `HopejaxError` unless `semaphore_count` semaphores can be created.

    It runs before the pool is created, because loky cannot shut down a partially started pool.
    """
    from loky.backend import get_context

    context = get_context("loky")
    semaphores = []
    try:
        for _ in range(semaphore_count):
            semaphores.append(context.Lock())
    except OSError as error:
        raise HopejaxError(
            f"Cannot create {semaphore_count} semaphores in /dev/shm for the image decoding "
            f"processes: {error.strerror}. Each semaphore needs one memory page. Free space in "
            "/dev/shm, or set workers=0 to decode in the main process."
        ) from error
    finally:
        semaphores.clear()


def shut_down_workers() -> None:
    """Shuts down all worker pools. A program that skips Python's exit handlers must call it."""
    while _pools:
        _pools.popitem()[1].shutdown()


def _initialize_worker(parent_pid: int) -> None:
    """Makes this worker ignore SIGINT and SIGTERM, and exit when its parent `parent_pid` exits."""

    def monitor_parent_process() -> None:
        while os.getppid() == parent_pid:
            time.sleep(1)
        os._exit(1)

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=monitor_parent_process, daemon=True).start()


def _decode_images_into_buffer(
    decoder_handle: shared_memory.ObjectHandle, request: DecodeRequest, path: str, offset: int
) -> DecodeResult:
    """Decodes `request` in a worker process, and writes the images to shared memory.

    Args:
        decoder_handle: Reference to the shared `Decoder`.
        request: The records to decode.
        path: Path of the shared-memory file.
        offset: Byte offset of the first image in that file.
    """
    with open(path, "r+b", buffering=0) as file:  # noqa: PTH123

        def write_image(position: int, pixels: np.ndarray) -> None:
            data = np.ascontiguousarray(pixels).data
            os.pwrite(file.fileno(), data, offset + position * pixels.size)

        decoder = shared_memory.load_object(decoder_handle)
        return decoder(request, write_image)

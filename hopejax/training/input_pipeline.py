"""Selects the images of each step, and prefetches them to the devices.

A chunk is a group of consecutive batches that one call of the compiled train step consumes.
"""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from hopejax.config.fields import uses_random_crops, uses_resized_crops
from hopejax.data import ArraySplit, Batch, Split
from hopejax.factory import get_worker_count
from hopejax.training.distributed import DeviceMesh

_PREFETCH_COUNT = 2
_MAX_DEVICE_CACHE_BYTES = 2**31  # per device


def shuffle_epoch(count: int, batch_size: int, seed: int, epoch: int) -> np.ndarray:
    """Shuffles the image indices of one epoch, and groups them into batches.

    The incomplete last batch is dropped, and contains different indices in each epoch.

    Args:
        count: Number of images.
        batch_size: Number of images per batch.
        seed: The run's random seed.
        epoch: The epoch number, which is combined with `seed`.

    Returns:
        An int32 array of shape (count // batch_size, batch_size).
    """
    # NumPy guarantees the stream of RandomState across versions, but not that of Generator.
    indices = np.random.RandomState([seed, epoch]).permutation(count).astype(np.int32)
    return indices[: count - count % batch_size].reshape(-1, batch_size)


def create_padded_indices(count: int, batch_size: int) -> np.ndarray:
    """Returns `range(count)` as rows of `batch_size` indices, with the last row padded by -1."""
    indices = np.pad(np.arange(count), (0, -count % batch_size), constant_values=-1)
    return indices.reshape(-1, batch_size)


class PrefetchLoader:
    """Loads batches in a background thread, as device arrays sharded along the batch axis.

    Args:
        split: The images and labels.
        mesh: The devices to shard each batch over.
        worker_count: Number of processes that decode images, or None for the default.

    Attributes:
        pending_result: An output of the last dispatched computation, which the consumer sets.
        wait_seconds: Total time that the devices were idle while waiting for a batch.
    """

    def __init__(self, split: Split, mesh: DeviceMesh, worker_count: int | None) -> None:
        self.pending_result: Any = None
        self.wait_seconds = 0.0
        self._split = split
        self._mesh = mesh
        self._worker_count = worker_count

    def iterate_batches(
        self, indices: np.ndarray, *, training: bool
    ) -> Generator[Batch, None, None]:
        """Yields one prefetched batch on the devices for each row of `indices`.

        Args:
            indices: Image indices of shape (steps, global batch size).
            training: If True, an unreadable image is replaced by a readable one. If False, it is
                marked in `Batch.valid`.
        """
        return self._prefetch_batches(indices, self._mesh.shard, training=training)

    def _prefetch_batches(
        self, indices: np.ndarray, transfer_fn: Callable[[Batch], Any], **options: Any
    ) -> Generator[Any, None, None]:
        """Loads this host's shard of each batch in a background thread, and yields it in order.

        Args:
            indices: Image indices of shape (steps, global batch size).
            transfer_fn: Transfers a batch to the devices. Its result is yielded.
            **options: Keyword arguments of `Split.batches`.
        """
        host_indices = self._mesh.select_host_columns(indices)
        batches = self._split.batches(host_indices, workers=self._worker_count, **options)
        with contextlib.closing(batches), ThreadPoolExecutor(1, "hopejax-prefetch") as executor:
            futures = (executor.submit(lambda: transfer_fn(next(batches))) for _ in host_indices)
            queue = deque(itertools.islice(futures, _PREFETCH_COUNT))
            while queue:
                batch = self._wait_for_batch(queue.popleft())
                queue.extend(itertools.islice(futures, 1))
                yield batch

    def _wait_for_batch(self, future: Future[Any]) -> Any:
        # Dispatch is asynchronous, so waiting costs no time while the devices are still busy.
        while self.pending_result is not None and not self.pending_result.is_ready():
            if wait([future], timeout=0.001).done:
                return future.result()
        start_time = time.perf_counter()
        batch = future.result()
        self.wait_seconds += time.perf_counter() - start_time
        return batch


class TrainLoader(PrefetchLoader):
    """Loads the shuffled training batches in chunks, which are stacks of consecutive batches.

    An in-memory split of up to 2 GiB is cached on the devices, so that only indices are
    transferred. Any other split is streamed in chunks of one batch.

    Args:
        split: The training images and labels.
        mesh: The devices to shard each batch over.
        config: The run's config, for the batch size, the seed and the augmentation.
        steps_per_call: Maximum number of batches in a chunk.
    """

    def __init__(
        self, split: Split, mesh: DeviceMesh, config: ConfigDict, steps_per_call: int = 1
    ) -> None:
        super().__init__(split, mesh, get_worker_count(config))
        self._config = config
        self._steps_per_call = steps_per_call
        self._device_cache: tuple[jax.Array, jax.Array] | None = None
        self._gather_fn = jax.jit(
            lambda arrays, indices: tuple(array[indices] for array in arrays),
            out_shardings=mesh.get_batch_sharding(axis=1),
        )

    def iterate_epoch(self, epoch: int, step: int) -> Generator[tuple[Any, Any], None, None]:
        """Yields the training batches from `step` to the end of `epoch`, stacked into chunks.

        Args:
            epoch: The epoch, counted from 1.
            step: The first step to load, counted from 0 at the start of the run.

        Yields:
            Images and labels whose leading axes are (steps, batch).
        """
        split = self._split
        indices = shuffle_epoch(len(split), self._config.batch_size, self._config.seed, epoch)
        indices = indices[step - (epoch - 1) * len(indices) :]
        if isinstance(split, ArraySplit) and split.images.nbytes <= _MAX_DEVICE_CACHE_BYTES:
            yield from self._gather_cached_chunks(split, indices)
        else:
            yield from self._stream_chunks(indices, epoch)

    def _gather_cached_chunks(
        self, split: ArraySplit, indices: np.ndarray
    ) -> Generator[tuple[Any, Any], None, None]:
        if self._device_cache is None:
            self._device_cache = self._mesh.replicate((split.images, split.labels))
        chunk_size = self._steps_per_call
        if self._config.dynamics_every > 0:  # A chunk produces at most one dynamics record.
            chunk_size = min(chunk_size, self._config.dynamics_every)
        host_indices = self._mesh.select_host_columns(indices)
        for start in range(0, len(host_indices), chunk_size):
            chunk_indices = self._mesh.shard(host_indices[start : start + chunk_size], axis=1)
            yield self._gather_fn(self._device_cache, chunk_indices)

    def _stream_chunks(
        self, indices: np.ndarray, epoch: int
    ) -> Generator[tuple[Any, Any], None, None]:
        def transfer_batch(batch: Batch) -> Any:
            return self._mesh.shard((batch.images[None], batch.labels[None]), axis=1)

        config = self._config
        crop_seed = (config.seed, epoch) if uses_random_crops(config) else None
        # A user's subclass of `Split` need not accept this keyword unless the run requires it.
        options = {"min_crop_scale": config.min_crop_scale} if uses_resized_crops(config) else {}
        return self._prefetch_batches(
            indices, transfer_batch, training=True, crop_seed=crop_seed, **options
        )

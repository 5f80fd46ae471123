"""Measures the training throughput, and estimates the duration of a run from it."""

import contextlib
import itertools
import math
import time
from collections.abc import Generator
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from hopejax.data import Dataset
from hopejax.ops.hardware import get_peak_memory_bytes
from hopejax.training.batch_norm import CALIBRATION_BATCH_COUNT
from hopejax.training.features import substitute_dummy_features
from hopejax.training.initialization import create_train_state
from hopejax.training.setup import TrainingSetup
from hopejax.training.train_step import TrainStep

_MIN_TIMED_CALLS = 3
_FORWARD_PASS_COST = 1 / 3  # relative to a train step


class Throughput(NamedTuple):
    """Holds the training speed. The field names are keys of metrics.jsonl.

    Attributes:
        images_per_second: Training images per second over all devices.
        input_wait_share: Fraction of the time in which the devices waited for a batch.
    """

    images_per_second: float
    input_wait_share: float


class StepTimer:
    """Measures the throughput of a train step, excluding its compilation time.

    Args:
        train_step: The step to time. The timer starts immediately.
        images_per_second: The throughput to report until the first images are added.

    Attributes:
        throughput: The result of the last `update_throughput` call that had images to count.
    """

    def __init__(self, train_step: TrainStep, images_per_second: float = 0.0) -> None:
        self.throughput = Throughput(images_per_second, 0.0)
        self._train_step = train_step
        self.reset()

    @property
    def elapsed_seconds(self) -> float:
        """Returns the seconds since the last `reset`, minus compilation and `exclude_seconds`."""
        return self._read_clock() - self._start_time

    def reset(self) -> None:
        """Resets the elapsed time and the image count. `throughput` keeps its last value."""
        self._image_count = 0
        self._start_time = self._read_clock()
        self._initial_wait_seconds = self._train_step.loader.wait_seconds

    def add_images(self, image_count: int) -> None:
        """Adds `image_count` to the number of processed images, and updates `throughput`."""
        self._image_count += image_count
        self.update_throughput()

    def exclude_seconds(self, seconds: float) -> None:
        """Subtracts `seconds` from the elapsed time."""
        self._start_time += seconds

    def update_throughput(self) -> None:
        """Recomputes `throughput` from the elapsed time, if images were added since `reset`."""
        if self._image_count:
            seconds = self.elapsed_seconds
            wait_seconds = self._train_step.loader.wait_seconds - self._initial_wait_seconds
            self.throughput = Throughput(self._image_count / seconds, wait_seconds / seconds)

    def _read_clock(self) -> float:
        """Returns `time.perf_counter()` minus the train step's total compilation time."""
        return time.perf_counter() - self._train_step.compile_seconds


class StepBenchmark:
    """Times real train steps from a freshly initialized state, without saving anything.

    Args:
        setup: The model, optimizer, data and device mesh.

    Attributes:
        train_step: The step that is timed.
    """

    def __init__(self, setup: TrainingSetup) -> None:
        self.train_step = TrainStep(substitute_dummy_features(setup))
        self._setup = setup
        self._state = self.train_step.shard_state(create_train_state(setup))
        self._chunks = self._iterate_chunks()

    def measure_throughput(
        self, min_seconds: float, min_calls: int = _MIN_TIMED_CALLS
    ) -> Throughput:
        """Runs the compiled train step repeatedly, and returns the measured throughput.

        Args:
            min_seconds: Minimum duration of the measurement.
            min_calls: Minimum number of calls of the compiled train step.
        """
        timer = StepTimer(self.train_step)
        pending_call = None
        for call_count, (images, labels) in enumerate(self._chunks, 1):
            self._state, loss = self.train_step.run_steps(self._state, images, labels)
            timer.add_images(labels.size)
            # As in the training loop, one call stays in flight and all hosts stop together.
            is_time_up = not min_seconds
            if pending_call is not None:
                _, flags = jax.block_until_ready(pending_call)
                is_time_up = is_time_up or bool(np.asarray(flags)[0])
            flags = self._setup.mesh.reduce_any_async(timer.elapsed_seconds >= min_seconds)
            pending_call = (loss, flags)
            if call_count >= min_calls and is_time_up:
                break
        jax.block_until_ready(pending_call)
        timer.update_throughput()
        return timer.throughput

    def get_peak_bytes(self) -> int:
        """Returns the peak memory in bytes of one GPU, or the process's peak RSS on a CPU."""
        devices = self._setup.mesh.devices
        local_devices = [
            device for device in devices if device.process_index == jax.process_index()
        ]
        return get_peak_memory_bytes(local_devices[0], self.train_step.scratch_bytes)

    def close(self) -> None:
        """Stops the loader's prefetch thread and worker processes."""
        self._chunks.close()

    def _iterate_chunks(self) -> Generator[tuple[jax.Array, jax.Array], None, None]:
        for epoch in itertools.count(1):
            first_step = (epoch - 1) * self._setup.steps_per_epoch
            yield from self.train_step.loader.iterate_epoch(epoch, first_step)


@contextlib.contextmanager
def create_warm_benchmark(setup: TrainingSetup) -> Generator[StepBenchmark, None, None]:
    """Yields a `StepBenchmark` of `setup` after one warm-up call, and closes it on exit."""
    with contextlib.closing(StepBenchmark(setup)) as benchmark:
        benchmark.measure_throughput(0, min_calls=1)
        yield benchmark


def estimate_run_seconds(
    config: ConfigDict, dataset: Dataset, images_per_second: float, epochs: int
) -> float:
    """Estimates the duration of a training run, including its evaluations.

    Args:
        config: The run's config.
        dataset: The run's dataset.
        images_per_second: The training throughput.
        epochs: Number of epochs to train.

    Returns:
        The duration in seconds, without compilation and checkpointing.
    """
    images_per_epoch = config.labelled_images or len(dataset.train)
    images_per_epoch -= images_per_epoch % config.batch_size
    calibration_images = CALIBRATION_BATCH_COUNT * config.batch_size // config.accumulation
    images_per_evaluation = len(dataset.test) + min(images_per_epoch, calibration_images)
    evaluated_images = math.ceil(epochs / config.eval_every) * images_per_evaluation
    return (epochs * images_per_epoch + _FORWARD_PASS_COST * evaluated_images) / images_per_second

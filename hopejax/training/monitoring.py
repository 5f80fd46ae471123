"""Records the loss and the dynamics of the constrained kernels at regular step intervals."""

import itertools
import math
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hopejax.core import dynamics
from hopejax.models.kernels import get_kernel_names
from hopejax.runs.metric_writers import MetricWriter, NoopMetricWriter
from hopejax.training.optimizer import get_penalty_kwargs
from hopejax.training.schedules import MAX_STEPS
from hopejax.training.setup import TrainingSetup
from hopejax.training.throughput import StepTimer
from hopejax.transforms import PenaltySpec

# Limits for the automatic interval, which config.dynamics_every=-1 selects.
_MAX_TIME_FRACTION = 0.005
_MAX_RECORDS = 1000


def _round_up_interval(min_interval: float) -> int:
    """Rounds the step count `min_interval` up to the next of 10, 20, 50, 100, 200, 500, ..."""
    min_interval = min(min_interval, MAX_STEPS)
    intervals = (digit * 10**power for power in itertools.count(1) for digit in (1, 2, 5))
    return next(interval for interval in intervals if interval >= min_interval)


class KernelSnapshot(NamedTuple):
    """Holds copies of the monitored kernels, made before a train step donates their buffers.

    Attributes:
        step: Number of steps that were completed when the copies were made.
        kernels: The copies, by tree path.
    """

    step: int
    kernels: dict[str, jax.Array]


class DynamicsMonitor:
    """Records the loss and kernel statistics every `config.dynamics_every` steps.

    The methods are collective operations: all hosts must call them in the same order.

    Args:
        setup: The config, the constrained kernels and the device mesh.
    """

    def __init__(self, setup: TrainingSetup) -> None:
        self._setup = setup
        self._kernel_names = get_kernel_names(setup.kernels)
        self._min_interval = setup.config.epochs * setup.steps_per_epoch / _MAX_RECORDS
        self._interval = setup.config.dynamics_every
        if self._interval < 0:
            self._interval = _round_up_interval(self._min_interval)
        self._is_first_record = True
        self._copy_fn = setup.mesh.jit(lambda kernels: jax.tree.map(jnp.copy, kernels))
        self._dynamics_fn = setup.mesh.jit(self._compute_dynamics)

    def snapshot_kernels(self, step: int, step_count: int, params: Any) -> KernelSnapshot | None:
        """Copies the monitored kernels if statistics must be recorded within `step_count` steps.

        Args:
            step: Number of completed steps.
            step_count: Number of steps that the next call of the compiled train step runs.
            params: The network's current parameters.

        Returns:
            The snapshot, or None if no record is due in `[step, step + step_count)`.
        """
        if not self._interval or -step % self._interval >= step_count:
            return None
        return KernelSnapshot(step, self._copy_fn(self._setup.get_monitored_kernels(params)))

    def record_dynamics(
        self,
        snapshot: KernelSnapshot,
        loss: jax.Array,
        gradients: Any,
        timer: StepTimer,
        writer: MetricWriter | NoopMetricWriter,
    ) -> dict[str, Any]:
        """Writes a step's record to dynamics.jsonl, and updates the recording interval.

        Args:
            snapshot: The kernels from before the step.
            loss: The step's loss.
            gradients: Its gradients for those kernels.
            timer: The epoch's timer. The time of the first record is excluded from it, because it
                includes compilation.
            writer: Receives the record.

        Returns:
            The record.
        """
        jax.block_until_ready((loss, gradients))
        timer.update_throughput()
        start_time = time.perf_counter()
        record = self.compute_record(snapshot, gradients)
        if math.isfinite(loss):
            record["loss"] = float(loss)
        writer.write_dynamics(record)
        seconds = time.perf_counter() - start_time
        if self._is_first_record:
            self._is_first_record = False
            timer.exclude_seconds(seconds)
        else:
            steps_per_second = timer.throughput.images_per_second / self._setup.config.batch_size
            self.update_interval(cost_in_steps=seconds * steps_per_second)
        return record

    def compute_record(self, snapshot: KernelSnapshot, gradients: Any) -> dict[str, Any]:
        """Computes the dynamics.jsonl record of the kernels in `snapshot` and their `gradients`."""
        if not snapshot.kernels:
            return {"step": snapshot.step}
        by_path = self._dynamics_fn(snapshot.kernels, gradients, np.int32(snapshot.step))
        by_path = jax.device_get(by_path)
        by_name = {name: by_path[path] for path, name in self._kernel_names.items()}
        return dynamics.create_dynamics_record(snapshot.step, by_name)

    def update_interval(self, cost_in_steps: float) -> None:
        """Updates the recording interval if it is automatic (`config.dynamics_every` is -1).

        The interval limits recording to `_MAX_TIME_FRACTION` of the training time, and the run to
        `_MAX_RECORDS` records.

        Args:
            cost_in_steps: Time to compute and write one record, in units of one train step.
        """
        if self._setup.config.dynamics_every < 0:
            min_interval = np.float32(max(self._min_interval, cost_in_steps / _MAX_TIME_FRACTION))
            self._interval = _round_up_interval(float(self._setup.mesh.broadcast(min_interval)))

    def _compute_dynamics(
        self, kernels: Any, gradients: Any, step: jax.Array
    ) -> dict[str, jax.Array]:
        setup = self._setup
        paths = list(setup.kernels)
        penalty_spec = PenaltySpec(
            **get_penalty_kwargs(setup.config, setup.steps_per_epoch, setup.adapter, setup.kernels)
        )
        betas = penalty_spec.get_betas(paths, step)
        penalties = penalty_spec.get_penalties(paths)
        return {
            path: dynamics.compute_dynamics(
                kernels[path], gradients[path], betas[path], penalty=penalties[path], axes=axes
            )
            for path, axes in setup.kernels.items()
        }

"""Estimation of how long trials take on this machine."""

import statistics
from collections.abc import Callable, Iterable

from hopejax.config.fields import ConfigValues, FieldRole, get_fields_with_role, has_features
from hopejax.data import Dataset
from hopejax.sweeps.grid import SweepConfig, get_effective_settings
from hopejax.sweeps.results import TrialResult
from hopejax.sweeps.worker_pool import WorkerPool
from hopejax.training.distributed import DeviceMesh
from hopejax.training.features import estimate_extraction_seconds
from hopejax.training.setup import TrainingSetup
from hopejax.training.throughput import create_warm_benchmark, estimate_run_seconds


def measure_throughput(setup: TrainingSetup) -> float:
    """Benchmarks the compiled train step of `setup`, and returns its images per second."""
    with create_warm_benchmark(setup) as benchmark:
        return benchmark.measure_throughput(0).images_per_second


def _get_throughput_key(settings: ConfigValues) -> tuple:
    """Returns the values of the fields of `settings` that affect the throughput."""
    fields = get_effective_settings(settings)
    return tuple(fields.get(name) for name in get_fields_with_role(FieldRole.SPEED))


class DurationEstimator:
    """Estimates trial durations from stored throughputs, or by a benchmark if none is stored.

    Args:
        results: Results of finished trials. Only those from the hardware of `pool` are used.
        pool: The workers that will train the trials.
    """

    def __init__(self, results: Iterable[TrialResult], pool: WorkerPool) -> None:
        self._pool = pool
        self._throughputs: dict[tuple, list[float]] = {}
        self._extraction_seconds: dict[tuple, float] = {}
        hardware = pool.hardware
        for result in results:
            if result.hardware == hardware and result.images_per_second:
                throughputs = self._throughputs.setdefault(_get_throughput_key(result.config), [])
                throughputs.append(result.images_per_second)

    def estimate_trial_seconds(
        self,
        sweep_config: SweepConfig,
        dataset: Dataset,
        create_setup_fn: Callable[[SweepConfig, DeviceMesh], TrainingSetup],
        epoch_count: int,
    ) -> float:
        """Estimates the remaining wall-clock duration of a trial, in seconds.

        Args:
            sweep_config: Config of the trial.
            dataset: Its dataset.
            create_setup_fn: Creates its setup on a mesh. It is called only for a measurement.
            epoch_count: Number of epochs that remain to be trained.
        """
        config = sweep_config.build_config()
        mesh = self._pool.meshes[0]

        throughput_key = _get_throughput_key(sweep_config.settings)
        if throughput_key not in self._throughputs:
            throughput = measure_throughput(create_setup_fn(sweep_config, mesh))
            # This assumes that sharing a device does not increase its total throughput.
            self._throughputs[throughput_key] = [throughput / max(1, self._pool.trials_per_device)]
        throughput = statistics.median(self._throughputs[throughput_key])
        seconds = estimate_run_seconds(config, dataset, throughput, epoch_count)

        if has_features(config):
            extraction_key = (throughput_key, config.labelled_images)
            if extraction_key not in self._extraction_seconds:
                setup = create_setup_fn(sweep_config, mesh)
                self._extraction_seconds[extraction_key] = estimate_extraction_seconds(setup)
            seconds += self._extraction_seconds[extraction_key]
        return seconds

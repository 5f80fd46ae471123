"""Coordination of a sweep: finding, validating, timing and training its pending trials."""

import functools
import heapq
import itertools
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from hopejax.config.fields import list_custom_parts
from hopejax.errors import HopejaxError
from hopejax.models.custom import create_custom_adapter
from hopejax.models.fingerprint import ModelFingerprint
from hopejax.runs.metrics import get_last_epoch
from hopejax.runs.part_fingerprint import PartFingerprints
from hopejax.runs.restore import compute_run_digest
from hopejax.support.disk import expand_local_path
from hopejax.sweeps.consistency import (
    InputFingerprints,
    get_input_fingerprints,
    validate_consistent_inputs,
)
from hopejax.sweeps.grid import SweepConfig, Trial, get_data_key
from hopejax.sweeps.results import ResultStore, TrialResult
from hopejax.sweeps.timing import DurationEstimator
from hopejax.sweeps.trainer import TrialTrainer
from hopejax.sweeps.worker_pool import WorkerPool
from hopejax.training.distributed import DeviceMesh


def _has_local_inputs(sweep_config: SweepConfig) -> bool:
    """Returns whether the dataset or any custom code of `sweep_config` exists on this host."""
    fields = sweep_config.local_fields
    code = [fields[name] for name in ("network", *list_custom_parts(fields))]
    if not all(isinstance(reference, str) for reference in code):
        return True
    paths = [fields["dataset"], *(reference.rpartition(":")[0] for reference in code)]
    return any(path and expand_local_path(path).exists() for path in paths)


class SweepRunner:
    """Trains the trials of a sweep that have no result yet.

    In multi-host training, all hosts must create it and call its methods in the same order.

    Args:
        trials: The trials that are assigned to this machine.
        store: Source of the existing results, and destination of the new ones.
        workdir: Parent directory of the trials' run directories.
        trials_per_device: Number of concurrent trials per device. 0 runs one trial at a time on
            all devices, and None selects a value from the trial sizes and the available memory.

    Attributes:
        pending_trials: The elements of `trials` without a result.
        pool: The workers that train them.
    """

    def __init__(
        self,
        trials: Sequence[Trial],
        store: ResultStore,
        workdir: Path,
        trials_per_device: int | None = None,
    ) -> None:
        self._trials = trials
        self._store = store
        self._trainer = TrialTrainer(workdir)
        self._model_fingerprints: dict[tuple, ModelFingerprint | None] = {}

        is_pending = np.array([store.get_result(trial) is None for trial in trials])
        data_fingerprints = self._find_data_fingerprints()
        if jax.distributed.is_initialized():  # The other hosts may not have the result files.
            mesh = DeviceMesh()
            if not mesh.is_equal_across_hosts([trial.name for trial in trials]):
                raise HopejaxError(
                    f"All hosts must have the same trials, but the {len(trials)} trials of host "
                    f"{jax.process_index()} differ from another host's. Start every host with the "
                    "same --table, --config, --grid and --seeds."
                )
            is_pending = mesh.broadcast(is_pending)
            data_fingerprints = mesh.broadcast_strings(data_fingerprints)

        self.pending_trials = list(itertools.compress(trials, is_pending))
        self.pool = WorkerPool(self.pending_trials, trials_per_device)
        self._trainer.hardware = self.pool.hardware
        self._trainer.data_fingerprints = {
            get_data_key(trial.sweep_config.settings): fingerprint
            for trial, fingerprint in zip(trials, data_fingerprints, strict=True)
        }

    def validate_inputs(self, results: Sequence[TrialResult]) -> None:
        """Checks the current datasets, initial weights and custom code against those of `results`.

        The inputs of a finished trial are checked only if their paths still exist, in case a
        different input now has the same name.

        Raises:
            HopejaxError: If the name of one of these inputs has two different fingerprints.
        """
        local_trials = [trial for trial in self._trials if _has_local_inputs(trial.sweep_config)]
        # The keys are ids because a `SweepConfig` is not hashable.
        current_fingerprints: dict[int, tuple[str, ModelFingerprint | None]] = {}
        part_fingerprints: dict[int, PartFingerprints] = {}
        for sweep_config, _ in self.pending_trials + local_trials:
            if id(sweep_config) not in current_fingerprints:
                dataset = self._trainer.open_dataset(sweep_config)
                model_fingerprint = self._compute_model_fingerprint(sweep_config)
                current_fingerprints[id(sweep_config)] = dataset.fingerprint, model_fingerprint
                part_fingerprints[id(sweep_config)] = self._compute_part_fingerprints(sweep_config)

        compute_weights_digest = functools.cache(compute_run_digest)
        trial_inputs = [get_input_fingerprints(result) for result in results]
        for trial in self._trials:
            sweep_config = trial.sweep_config
            if id(sweep_config) in current_fingerprints:
                data_fingerprint, model_fingerprint = current_fingerprints[id(sweep_config)]
            else:
                result = self._store.get_result(trial)
                data_fingerprint = result.data_fingerprint if result else ""
                model_fingerprint = None
            inputs = InputFingerprints(
                settings=sweep_config.settings,
                data_fingerprint=data_fingerprint,
                weights_digest=compute_weights_digest(sweep_config.local_fields["init_from"]),
                model_fingerprint=model_fingerprint,
                part_fingerprints=part_fingerprints.get(id(sweep_config), {}),
            )
            trial_inputs.append(inputs)
        validate_consistent_inputs(trial_inputs)

    def estimate_remaining_seconds(self) -> float:
        """Returns the estimated wall-clock seconds to train the pending trials."""
        # A measurement is a collective operation, so no host may skip one for a stored throughput.
        results = [] if jax.distributed.is_initialized() else self._store.by_name.values()
        estimator = DurationEstimator(results, self.pool)
        finish_times = [0.0] * len(self.pool.meshes)  # A min-heap with one entry per worker.
        for trial in self.pending_trials:
            sweep_config = trial.sweep_config
            history = self._trainer.find_run_directory(trial).read_history()
            seconds = estimator.estimate_trial_seconds(
                sweep_config,
                dataset=self._trainer.open_dataset(sweep_config),
                create_setup_fn=self._trainer.create_setup,
                epoch_count=sweep_config.settings["epochs"] - get_last_epoch(history),
            )
            heapq.heapreplace(finish_times, finish_times[0] + seconds)
        return max(finish_times)

    def train_pending_trials(self) -> None:
        """Trains the pending trials, and writes each result file when its trial ends."""
        if self.pending_trials and jax.process_index() == 0:
            self._store.directory.mkdir(parents=True, exist_ok=True)
        self.pool.train_trials(
            self.pending_trials, self._trainer.train_trial, self._store.add_result
        )

    def _find_data_fingerprints(self) -> list[str]:
        """Returns the stored dataset fingerprint for each trial, or "" if none is stored.

        The fingerprints are read from the result files and run directories of earlier trials.
        """
        fingerprints = {
            get_data_key(result.config): result.data_fingerprint
            for result in self._store.by_name.values()
        }
        # This sweep's trials take precedence over other results in the same directory.
        for trial in self._trials:
            data_key = get_data_key(trial.sweep_config.settings)
            result = self._store.get_result(trial)
            if result:
                fingerprints[data_key] = result.data_fingerprint
                continue
            run_directory = self._trainer.find_run_directory(trial)
            if run_directory.checkpoints.all_steps():
                fingerprints[data_key] = run_directory.read_metadata().data_fingerprint
        data_keys = [get_data_key(trial.sweep_config.settings) for trial in self._trials]
        return [fingerprints.get(data_key, "") for data_key in data_keys]

    def _compute_part_fingerprints(self, sweep_config: SweepConfig) -> PartFingerprints:
        """Validates the custom parts of `sweep_config`, and returns their fingerprints."""
        if not list_custom_parts(sweep_config.settings):
            return {}
        # The parts do not depend on the mesh, and every batch size is valid on one device.
        setup = self._trainer.create_setup(sweep_config, DeviceMesh(jax.local_devices()[:1]))
        return setup.custom_parts.compute_fingerprints()

    def _compute_model_fingerprint(self, sweep_config: SweepConfig) -> ModelFingerprint | None:
        """Returns the fingerprint of the custom network of `sweep_config`, or None without one."""
        network_factory = self._trainer.load_network(sweep_config)
        if network_factory is None:
            return None
        key = sweep_config.local_fields["network"], get_data_key(sweep_config.settings)
        if key not in self._model_fingerprints:
            dataset = self._trainer.open_dataset(sweep_config)
            class_count = len(dataset.class_names)
            adapter = create_custom_adapter(network_factory, class_count, dataset.image_shape)
            self._model_fingerprints[key] = adapter.signature
        return self._model_fingerprints[key]

"""Training of a single trial."""

import contextlib
import functools
import gc
import logging
import statistics
import threading
from pathlib import Path
from typing import Any

from hopejax.config import validate_config
from hopejax.config.fields import (
    FieldRole,
    get_fields_with_role,
    is_builtin_network,
    list_custom_parts,
)
from hopejax.data import Dataset
from hopejax.errors import HopejaxError
from hopejax.factory import load_part, open_configured_dataset, override_parts, resolve_parts
from hopejax.models.custom import NetworkFactory, load_network_factory
from hopejax.runs.directory import RunDirectory
from hopejax.runs.part_fingerprint import serialize_part_fingerprints
from hopejax.sweeps.grid import SweepConfig, Trial, get_data_key
from hopejax.sweeps.results import TrialResult
from hopejax.training.distributed import DeviceMesh
from hopejax.training.setup import TrainingSetup, create_training_setup
from hopejax.training.stopping import DivergenceError, StopSignal
from hopejax.training.trainer import run_training

_DATASET_CACHE_SIZE = 2  # Table 4 uses two datasets.
_DATASET_FIELDS = (*get_fields_with_role(FieldRole.DATA), "data_dir", "workers")

logger = logging.getLogger("hopejax")


def _open_dataset(run_fingerprint: str, **fields: Any) -> Dataset:
    return open_configured_dataset(validate_config(fields), run_fingerprint=run_fingerprint)


class TrialTrainer:
    """Trains trials in subdirectories of `workdir`, and caches their datasets and custom code.

    Pickling drops the caches, so each worker process loads the datasets and files again.

    Attributes:
        data_fingerprints: The dataset fingerprint of earlier trials, for each `get_data_key`.
            Later trials use the same train/test split.
        hardware: Description of the hardware to store in each result.
    """

    def __init__(self, workdir: Path) -> None:
        self.data_fingerprints: dict[tuple, str] = {}
        self.hardware = ""
        self._workdir = workdir
        self._open_cached_dataset = functools.lru_cache(_DATASET_CACHE_SIZE)(_open_dataset)
        self._dataset_lock = threading.Lock()
        # A Python file is loaded once, so that editing it during the sweep has no effect.
        self._load_cached_network = functools.cache(load_network_factory)
        self._load_cached_part = functools.cache(load_part)

    def __reduce__(self) -> tuple:
        state = {"data_fingerprints": self.data_fingerprints, "hardware": self.hardware}
        return TrialTrainer, (self._workdir,), state

    def train_trial(
        self, trial: Trial, mesh: DeviceMesh, stop_signal: StopSignal
    ) -> TrialResult | None:
        """Trains `trial` on `mesh` until it finishes or diverges, resuming from any checkpoint.

        Returns:
            The trial's result on host 0, and None on the other hosts.

        Raises:
            Interrupted: If `stop_signal` is set. A checkpoint is saved first.
        """
        sweep_config = trial.sweep_config
        config, parts = resolve_parts(sweep_config.build_config(trial.seed), self._load_cached_part)
        config = override_parts(config, **parts)
        workdir = self.find_run_directory(trial).path
        dataset = self.open_dataset(sweep_config)
        network_factory = self.load_network(sweep_config)
        setup = create_training_setup(config, dataset, network_factory, mesh, workdir)
        try:
            history = run_training(setup, workdir, stop_signal)
        except DivergenceError:
            logger.warning("Trial %s is recorded as diverged. The sweep continues.", trial.name)
            history = []
        gc.collect()  # Frees the trial's copy of the dataset on the devices.
        if not mesh.is_leader:
            return None
        return self._build_result(trial, setup, history[-1] if history else None)

    def create_setup(self, sweep_config: SweepConfig, mesh: DeviceMesh) -> TrainingSetup:
        """Returns the setup of `sweep_config` on `mesh`, without reading any run directory."""
        config, parts = resolve_parts(sweep_config.build_config(), self._load_cached_part)
        dataset = self.open_dataset(sweep_config)
        network_factory = self.load_network(sweep_config)
        return TrainingSetup.create(config, dataset, mesh, network_factory, parts=parts)

    def find_run_directory(self, trial: Trial) -> RunDirectory:
        """Returns the existing run directory of `trial`, or `workdir/trial.name` if it has none."""
        default_path = self._workdir / trial.name
        if default_path.exists():
            return RunDirectory(default_path)
        return RunDirectory(self._paths_by_trial_name.get(trial.name, default_path))

    def load_network(self, sweep_config: SweepConfig) -> NetworkFactory | None:
        """Returns the custom network of `sweep_config`, or None for a built-in network."""
        if is_builtin_network(sweep_config.settings):
            return None
        return self._load_cached_network(sweep_config.local_fields["network"])

    def open_dataset(self, sweep_config: SweepConfig) -> Dataset:
        """Returns the dataset of `sweep_config`, with the same split as in earlier trials."""
        fields = sweep_config.settings | sweep_config.local_fields
        dataset_fields = {name: fields[name] for name in _DATASET_FIELDS}
        fingerprint = self.data_fingerprints.get(get_data_key(sweep_config.settings), "")
        with self._dataset_lock:
            return self._open_cached_dataset(fingerprint, **dataset_fields)

    @functools.cached_property
    def _paths_by_trial_name(self) -> dict[str, Path]:
        """The paths of the existing run directories, keyed by trial name.

        Each name is recomputed from the stored config, because earlier hopejax versions hashed
        different config fields into the directory name.
        """
        paths = {}
        for path in sorted(self._workdir.glob("*-*-seed*/")):
            with contextlib.suppress(HopejaxError):
                config = RunDirectory(path).read_metadata().config
                if list_custom_parts(config):  # The config does not store their names.
                    continue
                paths[Trial(SweepConfig.from_config(config), config.seed).name] = path
        return paths

    def _build_result(
        self, trial: Trial, setup: TrainingSetup, final_metrics: dict[str, float] | None
    ) -> TrialResult:
        run_directory = self.find_run_directory(trial)
        metadata = run_directory.read_metadata()
        throughputs = [record["images_per_second"] for record in run_directory.read_history()]
        model_fingerprint = setup.adapter.signature
        return TrialResult(
            config=trial.sweep_config.settings,
            seed=trial.seed,
            diverged=final_metrics is None,
            last_epoch=final_metrics,
            images_per_second=statistics.median(throughputs) if throughputs else None,
            hardware=self.hardware,
            dtype=setup.adapter.precision,
            train_images=len(setup.dataset.train),
            test_images=len(setup.dataset.test),
            data_fingerprint=setup.dataset.fingerprint,
            versions=metadata.versions,
            start_weights=metadata.start_weights,
            signature=model_fingerprint._asdict() if model_fingerprint else None,
            custom_parts=serialize_part_fingerprints(metadata.custom_parts),
        )

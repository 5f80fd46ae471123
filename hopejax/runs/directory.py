"""Reading, writing and locking of a run directory."""

import contextlib
import json
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from hopejax.core.masks import flatten_with_paths
from hopejax.data import Dataset
from hopejax.errors import HopejaxError
from hopejax.runs import legacy
from hopejax.runs.checkpoints import Checkpoint, CheckpointManager
from hopejax.runs.jsonl_logs import DynamicsLog, iterate_lines
from hopejax.runs.metadata import (
    FORMAT_VERSION,
    ImageKeys,
    RunMetadata,
    WarmStartInfo,
    deserialize_image_keys,
    deserialize_metadata,
    make_paths_absolute,
    serialize_image_keys,
    serialize_metadata,
)
from hopejax.runs.paths import (
    CHECKPOINT_DIRECTORY,
    DYNAMICS_FILE,
    IMAGE_KEYS_FILE,
    LOCK_FILE,
    METADATA_FILE,
    METRICS_FILE,
    RESERVED_NAMES,
    is_run_directory,
)
from hopejax.runs.resume import inherit_warm_start_info, validate_resume
from hopejax.runs.train_state import InferenceState
from hopejax.support.disk import expand_local_path, write_atomically
from hopejax.support.locks import acquire_file_lock
from hopejax.support.sampling import sample_evenly


class RunDirectory:
    """Reads, writes and locks the run directory at `path`, which need not exist yet.

    Attributes:
        path: The resolved path of the directory.
        checkpoints: The run's checkpoints.
        metrics_file: Path of metrics.jsonl.
        dynamics: Reader and writer of dynamics.jsonl, the log of kernel statistics.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = expand_local_path(path).resolve()
        self.checkpoints = CheckpointManager(self.path / CHECKPOINT_DIRECTORY)
        self.metrics_file = self.path / METRICS_FILE
        self.dynamics = DynamicsLog(self.path / DYNAMICS_FILE)
        self._metadata_file = self.path / METADATA_FILE
        self._image_keys_file = self.path / IMAGE_KEYS_FILE
        self._lock_lost = threading.Event()

    def read_metadata(self) -> RunMetadata:
        """Reads config.json, and upgrades its contents to the current format.

        Raises:
            HopejaxError: If the file is missing, is invalid, or has a newer format.
        """
        if not self._metadata_file.exists():
            raise HopejaxError(
                f"{self.path} is not a hopejax run directory: {self._describe_missing_metadata()}."
            )
        try:
            document = json.loads(self._metadata_file.read_bytes())
            if document["format_version"] > FORMAT_VERSION:
                raise HopejaxError(
                    f"{self._metadata_file} is from a newer hopejax: format_version must be <= "
                    f"{FORMAT_VERSION}, got {document['format_version']}. Upgrade hopejax."
                )
            return deserialize_metadata(legacy.upgrade_metadata(document))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise HopejaxError(
                f"{self.path} is not a hopejax run directory: cannot parse {METADATA_FILE} "
                f"({type(error).__name__}: {error})."
            ) from error

    def read_image_keys(self) -> ImageKeys | None:
        """Reads the hashes of the run's training and test images from image_keys.npz.

        Returns:
            The hashes, or None if the file does not exist. Run formats 1 and 2 did not write it,
            and formats 3 to 7 omitted it for datasets that were too large to hash completely.

        Raises:
            HopejaxError: If the file is corrupt.
        """
        if not self._image_keys_file.exists():
            return None
        try:
            with self._image_keys_file.open("rb") as file, np.load(file) as arrays:
                return deserialize_image_keys(legacy.upgrade_key_arrays(arrays))
        except (ValueError, EOFError, KeyError, TypeError, zipfile.BadZipFile) as error:
            raise HopejaxError(
                f"{self._image_keys_file} is corrupt: expected a NumPy archive of image keys, but "
                f"loading it raised {type(error).__name__}. Delete it, and rerun the training "
                "command to regenerate it."
            ) from error

    def read_history(self, max_count: int | None = None) -> list[dict[str, Any]]:
        """Returns the records of metrics.jsonl, or an empty list if there is no such file.

        With `max_count`, it parses at most that many evenly spaced lines.

        Raises:
            HopejaxError: If a line is not a JSON object.
        """
        lines = sample_evenly(list(iterate_lines(self.metrics_file)), max_count)
        try:
            return [legacy.upgrade_metrics(json.loads(line)) for line in lines]
        except (ValueError, TypeError, AttributeError) as error:
            raise HopejaxError(
                f"{self.metrics_file} is corrupt: expected one JSON object per line ({error}). "
                "Rerun the training command to regenerate it."
            ) from error

    def has_metrics(self) -> bool:
        """Returns whether metrics.jsonl exists and has at least one record."""
        return any(iterate_lines(self.metrics_file))

    def list_nested_runs(self) -> list[Path]:
        """Returns the subdirectories that are run directories, such as those of a sweep."""
        return sorted(filter(is_run_directory, self.path.glob("*/")))

    def contains_run(self) -> bool:
        """Returns whether the directory contains a run with at least one checkpoint.

        The result is False for a run that failed before its first checkpoint, so such a run may be
        overwritten.

        Raises:
            HopejaxError: If the directory has a file named in `RESERVED_NAMES` but no valid
                config.json, or has metrics but no checkpoint.
        """
        return self._read_existing_metadata() is not None

    @contextlib.contextmanager
    def acquire_training_lock(
        self, metadata: RunMetadata, dataset: Dataset, start: WarmStartInfo
    ) -> Iterator[None]:
        """Locks the directory for a new or resumed run, and writes config.json and image_keys.npz.

        Args:
            metadata: The metadata of the run that is about to start or resume.
            dataset: The run's dataset.
            start: The metadata that the run inherits from `config.init_from`.

        Raises:
            HopejaxError: If the directory is locked, is not writable, or contains another run.
        """
        with self._acquire_lock():
            stored = self._read_existing_metadata()
            if stored:
                completed_epochs = self._count_completed_epochs(stored, len(dataset.train))
                validate_resume(stored, metadata, self.path, completed_epochs)
                self._write_metadata(inherit_warm_start_info(stored, make_paths_absolute(metadata)))
            else:
                self._write_metadata(make_paths_absolute(metadata))
                self._image_keys_file.unlink(missing_ok=True)
            self._update_image_keys(dataset, start)
            yield

    @contextlib.contextmanager
    def lock_empty_directory(self) -> Iterator[None]:
        """Holds the directory's lock in a `with` block, after checking that it contains no run.

        Call `write_converted_run` inside the block.

        Raises:
            HopejaxError: If the directory is locked, is not writable, or contains a run.
        """
        with self._acquire_lock():
            if self.contains_run():
                raise HopejaxError(
                    f"workdir {self.path} already contains a run. Pass a new or empty directory."
                )
            yield

    def validate_lock_held(self) -> None:
        """Raises `HopejaxError` if the directory's lock expired and another process acquired it."""
        if self._lock_lost.is_set():
            raise HopejaxError(
                f"The lock on workdir {self.path} expired while this process was unresponsive, and "
                "another process has taken over the lock. Wait for that process to finish, or "
                "pass a different workdir."
            )

    def write_converted_run(
        self, metadata: RunMetadata, keys: ImageKeys, predictor: InferenceState
    ) -> None:
        """Writes the run directory of a converted network. The caller must hold its lock.

        Args:
            metadata: The contents of config.json.
            keys: The image hashes to store in image_keys.npz.
            predictor: The weights to save as the checkpoint of step 0.
        """
        self.validate_lock_held()
        self._write_metadata(make_paths_absolute(metadata))
        self._write_image_keys(keys)
        arrays = flatten_with_paths(predictor) | {"step": np.zeros((), np.int32)}
        self.checkpoints.save(0, Checkpoint(arrays, history=[], confusions=[]))
        self.checkpoints.wait_until_finished()

    @contextlib.contextmanager
    def _acquire_lock(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                lock = acquire_file_lock(self.path / LOCK_FILE, wait=False)
                self._lock_lost = stack.enter_context(lock)
            except filelock.Timeout:
                raise HopejaxError(
                    f"Another process is training in workdir {self.path} and holds its lock. Stop "
                    "that process, or pass a different workdir."
                ) from None
            except OSError as error:
                raise HopejaxError(
                    f"Cannot write to workdir {self.path}: {error.strerror}."
                ) from error
            try:
                yield
            except OSError as error:
                raise HopejaxError(
                    f"The run in workdir {self.path} stopped after an I/O error: {error}"
                ) from error

    def _describe_missing_metadata(self) -> str:
        nested_runs = self.list_nested_runs()
        if nested_runs:
            return f"it contains run directories, such as {nested_runs[0]}"
        return f"it has no {METADATA_FILE}" if self.path.exists() else "it does not exist"

    def _read_existing_metadata(self) -> RunMetadata | None:
        """Reads the stored run's metadata, or returns None if the directory has no checkpoint."""
        if not any((self.path / name).exists() for name in RESERVED_NAMES):
            return None
        metadata = self.read_metadata()  # Raises if the files are another program's.
        if self.checkpoints.all_steps():
            return metadata
        if self.has_metrics():
            raise HopejaxError(
                f"workdir {self.path} contains a run's {METRICS_FILE}, but its checkpoints are "
                f"missing. Restore {CHECKPOINT_DIRECTORY}/, or pass a different workdir."
            )
        return None

    def _count_completed_epochs(self, metadata: RunMetadata, train_size: int) -> int:
        config = metadata.config
        steps_per_epoch = max(1, (config.labelled_images or train_size) // config.batch_size)
        # With `config.eval_every` > 1, there are fewer metrics records than epochs.
        checkpointed_epochs = self.checkpoints.all_steps()[-1] // steps_per_epoch
        return max(len(list(iterate_lines(self.metrics_file))), checkpointed_epochs)

    def _update_image_keys(self, dataset: Dataset, start: WarmStartInfo) -> None:
        """Writes the image hashes of `dataset` to image_keys.npz, if it is missing or outdated.

        The training hashes also include those of the outdated file or, if there is no such file,
        `start.trained_on`: the images that the initial weights were trained on.
        """
        stored_keys = self.read_image_keys()
        if legacy.needs_key_upgrade(stored_keys):
            inherited_keys = stored_keys.trained_on if stored_keys else start.trained_on
            keys = ImageKeys.create(dataset, inherited_keys)
            if keys:
                self._write_image_keys(keys)

    def _write_metadata(self, metadata: RunMetadata) -> None:
        write_atomically(self._metadata_file, serialize_metadata(metadata))

    def _write_image_keys(self, keys: ImageKeys) -> None:
        write_atomically(self._image_keys_file, serialize_image_keys(keys))

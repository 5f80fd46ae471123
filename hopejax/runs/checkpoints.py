"""Manages a run's checkpoints: asynchronous saves, checksum verification and retention."""

import json
import logging
import re
import shutil
import uuid
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hopejax.errors import HopejaxError
from hopejax.runs import legacy, orbax_files
from hopejax.runs.paths import CORRUPT_CHECKPOINT_PREFIX
from hopejax.support.disk import sync_path_to_disk

_KEEP_LATEST_COUNT = 2  # The second is the fallback if the latest is corrupt.
MAX_CHECKPOINTS_ON_DISK = _KEEP_LATEST_COUNT + 2  # plus the best, and the one being written
_INCOMPLETE_SUFFIX = ".orbax-checkpoint-tmp"
_UNVERIFIED_SUFFIX = ".unverified-tmp"

logger = logging.getLogger("hopejax")


class Checkpoint(NamedTuple):
    """Holds the contents of one checkpoint.

    Attributes:
        arrays: The train state by tree path, such as "params/model_1/kernel".
        history: The records of metrics.jsonl up to the checkpoint's step.
        confusions: The most frequent misclassifications in the last evaluation of `history`.
        images_per_second: Throughput of the current epoch. A resumed run reports it if that epoch
            has no steps left to time.
    """

    arrays: dict[str, np.ndarray]
    history: list[dict[str, Any]]
    confusions: list[list[int]]
    images_per_second: float = 0.0


def find_best_step(history: list[dict[str, Any]]) -> int | None:
    """Returns the step of the record in `history` with the lowest test error.

    A tie selects the earliest step. Returns None if no record has a finite test error.
    """
    records = [record for record in history if np.isfinite(record["test_error"])]
    if not records:
        return None
    return min(records, key=lambda record: (record["test_error"], record["step"]))["step"]


def get_array_bytes(array: np.ndarray) -> memoryview:
    """Returns a byte view of `array`. Unlike `memoryview(array)`, it supports bfloat16."""
    return np.ascontiguousarray(array).view(np.uint8).data


def _compute_checksum(checkpoint: Checkpoint) -> int:
    layout = {path: [array.dtype.name, array.shape] for path, array in checkpoint.arrays.items()}
    header = [layout, checkpoint.history, checkpoint.confusions, checkpoint.images_per_second]
    checksum = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    for path in sorted(checkpoint.arrays):
        checksum = zlib.crc32(get_array_bytes(checkpoint.arrays[path]), checksum)
    return checksum


def _summarize_error(error: BaseException) -> str:
    """Returns the message of `error` without TensorStore's file paths and source locations."""
    cause = str(error).partition(" [")[0].partition("\n")[0]
    return re.sub(r'( at local file|:)? "/[^"]*"', "", cause)[:400] or type(error).__name__


def _read_verified_checkpoint(directory: Path) -> Checkpoint:
    """Reads the checkpoint in `directory`, and raises `HopejaxError` if it is corrupt."""
    try:
        arrays, record = orbax_files.read_checkpoint(directory)
        checkpoint = Checkpoint(arrays, *(record[name] for name in Checkpoint._fields[1:]))
        checksum = _compute_checksum(checkpoint)
        if checksum != record["crc32"]:
            raise ValueError(f"expected CRC-32 checksum {record['crc32']}, got {checksum}")
    except MemoryError:  # This does not imply that the checkpoint is corrupt.
        raise
    except Exception as error:  # Orbax raises many types, including plain Exception.
        message = f"Checkpoint {directory} is corrupt: {_summarize_error(error)}"
        raise HopejaxError(message) from error
    return checkpoint


class CheckpointManager:
    """Manages a directory of checkpoints that are named by step and written by one process.

    A save runs in a background thread, which reads the checkpoint back before it deletes older
    ones. The two latest checkpoints and the one with the lowest test error are kept.

    Args:
        directory: The parent directory of the checkpoints. The first save creates it.

    Attributes:
        precision: The dtype of the activations, which each save records if it is set.
    """

    def __init__(self, directory: Path) -> None:
        self.precision: str | None = None
        self._directory = directory.resolve()
        self._executor = ThreadPoolExecutor(1, "hopejax-checkpoint")
        self._pending_save: Future[None] | None = None

    def all_steps(self) -> list[int]:
        """Returns the steps of the complete checkpoints in ascending order."""
        names = (path.name for path in self._directory.glob("*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def restore(self, step: int) -> Checkpoint:
        """Returns the checkpoint of `step`, and raises `HopejaxError` if it is corrupt."""
        checkpoint = _read_verified_checkpoint(self._directory / str(step))
        return checkpoint._replace(history=list(map(legacy.upgrade_metrics, checkpoint.history)))

    def read_precision(self, step: int) -> str | None:
        """Reads the activation dtype from the checkpoint of `step`, which must be valid.

        Returns None if the checkpoint does not record a dtype.
        """
        return orbax_files.read_record(self._directory / str(step)).get("precision")

    def restore_latest_checkpoint(self) -> tuple[int, Checkpoint] | None:
        """Restores the latest valid checkpoint, and logs a warning for each corrupt one skipped.

        Returns:
            The step and the checkpoint, or None if there are no checkpoints.

        Raises:
            HopejaxError: If all checkpoints are corrupt.
        """
        steps = self.all_steps()
        for step in reversed(steps):
            try:
                return step, self.restore(step)
            except HopejaxError as error:
                if step == steps[0]:
                    message = f"{error}. There is no earlier checkpoint to restore."
                    raise HopejaxError(message) from error
                logger.warning("%s. Falling back to the previous checkpoint.", error)
        return None

    def save(self, step: int, checkpoint: Checkpoint) -> None:
        """Waits for the previous save, and then saves `checkpoint` under `step` asynchronously.

        Nothing is saved if `step` already has a checkpoint. The arrays of `checkpoint` must be
        copies that no later training step overwrites.
        """
        self.wait_until_finished()
        if step not in self.all_steps():
            self._pending_save = self._executor.submit(self._write_checkpoint, step, checkpoint)

    def is_saving_in_progress(self) -> bool:
        """Returns whether a save is running, and raises the error of a save that has failed."""
        if self._pending_save and self._pending_save.done():
            self.wait_until_finished()
        return self._pending_save is not None

    def wait_until_finished(self) -> None:
        """Blocks until the current save has finished, and raises `HopejaxError` if it failed."""
        pending_save = self._pending_save
        self._pending_save = None
        error = pending_save.exception() if pending_save else None
        if error is None:
            return
        self.remove_incomplete_checkpoints()
        free_megabytes = shutil.disk_usage(self._directory.parent).free / 1e6
        raise HopejaxError(
            f"Could not save a checkpoint in {self._directory}: {_summarize_error(error)}. "
            f"Free disk space: {free_megabytes:,.0f} MB. Earlier checkpoints are intact."
        ) from error

    def remove_incomplete_checkpoints(self) -> None:
        """Deletes the temporary directories left by interrupted checkpoint saves and deletions."""
        for pattern in (f"*{_INCOMPLETE_SUFFIX}*", f"*{_UNVERIFIED_SUFFIX}"):
            for path in self._directory.glob(pattern):
                shutil.rmtree(path, ignore_errors=True)  # NFS cannot delete a file that is open.

    def quarantine_corrupt_checkpoints(self, latest_valid_step: int) -> None:
        """Moves all checkpoints after `latest_valid_step`, which are corrupt, to the run directory.

        Each is renamed to "damaged-checkpoint-STEP-SUFFIX" with a random suffix.
        """
        for step in self.all_steps():
            if step > latest_valid_step:
                name = f"{CORRUPT_CHECKPOINT_PREFIX}{step}-{uuid.uuid4().hex[:6]}"
                destination = self._directory.with_name(name)
                (self._directory / str(step)).rename(destination)
                logger.warning("Moved the corrupt checkpoint of step %d to %s.", step, destination)

    def _write_checkpoint(self, step: int, checkpoint: Checkpoint) -> None:
        self._directory.mkdir(exist_ok=True)
        record: dict[str, Any] = checkpoint._asdict() | {"crc32": _compute_checksum(checkpoint)}
        del record["arrays"]
        if self.precision:
            record["precision"] = self.precision
        temporary_directory = self._directory / f"{step}{_UNVERIFIED_SUFFIX}"
        orbax_files.write_checkpoint(temporary_directory, checkpoint.arrays, record)
        for path in (*temporary_directory.rglob("*"), temporary_directory):
            sync_path_to_disk(path)
        _read_verified_checkpoint(temporary_directory)
        temporary_directory.rename(self._directory / str(step))
        sync_path_to_disk(self._directory)
        sync_path_to_disk(self._directory.parent)
        self._remove_old_checkpoints(checkpoint.history)

    def _remove_old_checkpoints(self, history: list[dict[str, Any]]) -> None:
        steps = self.all_steps()
        latest_steps = steps[-_KEEP_LATEST_COUNT:]
        # The fallback checkpoint has a shorter history, whose best step may be another one.
        best_steps = [
            find_best_step([record for record in history if record["step"] <= step])
            for step in latest_steps
        ]
        for step in set(steps) - {*latest_steps, *best_steps}:
            # Renaming first means that a kill cannot leave a partial checkpoint under its step.
            path = self._directory / str(step)
            path.rename(path.with_name(f"{step}{_INCOMPLETE_SUFFIX}-old"))
        self.remove_incomplete_checkpoints()

"""Schedules a run's checkpoints, and converts between the train state and a `Checkpoint`."""

import logging
import math
import time
from typing import Any

import jax

from hopejax.core.masks import flatten_with_paths
from hopejax.runs.checkpoints import Checkpoint
from hopejax.runs.directory import RunDirectory
from hopejax.runs.error_analysis import ErrorAnalysis, write_error_analysis
from hopejax.runs.legacy import upgrade_checkpoint_arrays
from hopejax.runs.metrics import list_top_confusions
from hopejax.runs.restore import restore_pytree
from hopejax.runs.train_state import TrainState

_EPOCH_SAVE_INTERVAL_SECONDS = 10.0


logger = logging.getLogger("hopejax")


class Checkpointer:
    """Saves and restores the train state of a run, together with its metrics history.

    Only host 0 creates one. The other hosts use a `NoopCheckpointer`.

    Args:
        run_directory: The run directory, which the caller has locked for training.
        interval_seconds: Time between two checkpoints within an epoch.

    Attributes:
        history: The records of metrics.jsonl, which every checkpoint stores.
        restored_images_per_second: The throughput in the restored checkpoint, or 0.
    """

    def __init__(self, run_directory: RunDirectory, interval_seconds: float) -> None:
        self.history: list[dict[str, Any]] = []
        self.restored_images_per_second = 0.0
        self._run_directory = run_directory
        self._checkpoints = run_directory.checkpoints
        self._interval_seconds = interval_seconds
        self._last_save_time = time.monotonic()
        self._confusions: list[list[int]] = []
        self._unsaved_analysis: ErrorAnalysis | None = None
        self._lowest_error = math.inf
        self._is_last_epoch_best = False

    def restore(self, state_shapes: TrainState) -> TrainState | None:
        """Restores the train state and the metrics history from the latest valid checkpoint.

        Incomplete checkpoints are deleted. Corrupt checkpoints of later steps are moved out of the
        checkpoint directory.

        Args:
            state_shapes: The expected tree structure and array shapes.

        Returns:
            The train state as NumPy arrays, or None if the run has no checkpoint.

        Raises:
            HopejaxError: If all checkpoints are corrupt or the shapes do not match.
        """
        step, checkpoint = self._checkpoints.restore_latest_checkpoint() or (-1, None)
        state = None
        if checkpoint is not None:
            arrays = upgrade_checkpoint_arrays(checkpoint.arrays)
            state = restore_pytree(state_shapes, arrays, self._run_directory.path)
            self.history = checkpoint.history
            self.restored_images_per_second = checkpoint.images_per_second
            self._confusions = checkpoint.confusions
            self._lowest_error = min([math.inf, *(record["test_error"] for record in self.history)])
        self._checkpoints.remove_incomplete_checkpoints()
        self._checkpoints.quarantine_corrupt_checkpoints(latest_valid_step=step)
        return state

    def set_precision(self, precision: str, *, is_automatic: bool) -> None:
        """Records `precision` in all subsequent checkpoints.

        Args:
            precision: The dtype of the activations.
            is_automatic: Whether `config.dtype=auto` selected `precision`. If so, a warning is
                logged when the latest checkpoint has a different precision.
        """
        self._checkpoints.precision = precision
        steps = self._checkpoints.all_steps()
        if not steps or not is_automatic:
            return
        stored_precision = self._checkpoints.read_precision(steps[-1])
        if stored_precision != precision:
            logger.warning(
                "config.dtype=auto resolves to %s on these devices. "
                "The run's earlier steps used %s.",
                precision,
                stored_precision or "bfloat16 if they ran on a GPU, and float32 otherwise",
            )

    def add_evaluation(self, record: dict[str, Any], analysis: ErrorAnalysis) -> None:
        """Adds an epoch's evaluation to the data that subsequent checkpoints store.

        Args:
            record: The epoch's record of metrics.jsonl.
            analysis: The details of the evaluation, which the next `save` writes.
        """
        self.history.append(record)
        self._confusions = list_top_confusions(analysis.confusion_counts)
        self._unsaved_analysis = analysis
        self._is_last_epoch_best = record["test_error"] < self._lowest_error
        self._lowest_error = min(self._lowest_error, record["test_error"])

    def should_save(self) -> bool:
        """Returns whether a periodic checkpoint is due.

        It is due if `interval_seconds` have elapsed since the last save, and that save has ended.
        """
        return self._is_save_due(self._interval_seconds)

    def should_save_epoch(self) -> bool:
        """Returns whether to save a checkpoint for the epoch last passed to `add_evaluation`.

        The result is True if the epoch has the lowest test error so far, or if no save is in
        progress and 10 seconds (or `interval_seconds`, if less) have elapsed since the last one.
        The rate limit exists because an epoch on a GPU can be shorter than a save.
        """
        is_due = self._is_save_due(min(self._interval_seconds, _EPOCH_SAVE_INTERVAL_SECONDS))
        return is_due or self._is_last_epoch_best

    def save(self, step: int, state: TrainState, images_per_second: float) -> None:
        """Starts to save a checkpoint in the background, and writes the latest error analysis.

        Args:
            step: The step under which the checkpoint is stored.
            state: A copy of the train state that no later step overwrites.
            images_per_second: The throughput of the current epoch.
        """
        self._run_directory.validate_lock_held()
        # Checkpoints do not contain the dynamics records, so those must reach the disk first.
        self._run_directory.dynamics.sync_to_disk()
        arrays = flatten_with_paths(jax.device_get(state))
        checkpoint = Checkpoint(arrays, list(self.history), self._confusions, images_per_second)
        self._checkpoints.save(step, checkpoint)
        if self._unsaved_analysis is not None:
            write_error_analysis(self._run_directory.path, self._unsaved_analysis)
            self._unsaved_analysis = None
        self._last_save_time = time.monotonic()

    def wait_until_finished(self) -> None:
        """Blocks until the save in progress has finished, and raises its error if it failed."""
        self._checkpoints.wait_until_finished()

    def wait_for_first_checkpoint(self) -> None:
        """Blocks on the save in progress if the run has no checkpoint on disk yet."""
        if not self._checkpoints.all_steps():
            self.wait_until_finished()

    def _is_save_due(self, interval_seconds: float) -> bool:
        if self._checkpoints.is_saving_in_progress():
            return False
        return time.monotonic() - self._last_save_time >= interval_seconds


class NoopCheckpointer:
    """A no-op `Checkpointer` for hosts other than host 0, which is the only one to write files."""

    def __init__(self) -> None:
        self.history: list[dict[str, Any]] = []
        self.restored_images_per_second = 0.0

    def restore(self, state_shapes: TrainState) -> None:
        """Returns None, because only host 0 reads checkpoints and then broadcasts the state."""

    def set_precision(self, precision: str, *, is_automatic: bool) -> None:
        """Ignores `precision`, which host 0 records."""

    def add_evaluation(self, record: dict[str, Any], analysis: ErrorAnalysis) -> None:
        """Discards `record` and `analysis`, so that `history` stays empty."""

    def should_save(self) -> bool:
        """Returns False, because host 0 schedules the checkpoints."""
        return False

    def should_save_epoch(self) -> bool:
        """Returns False, because only host 0 decides whether to checkpoint after an epoch."""
        return False

    def save(self, step: int, state: TrainState, images_per_second: float) -> None:
        """Discards `state`, which host 0 saves."""

    def wait_until_finished(self) -> None:
        """Returns immediately, because no save is ever in progress."""

    def wait_for_first_checkpoint(self) -> None:
        """Returns immediately, because this host writes no checkpoint."""

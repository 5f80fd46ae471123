"""Writes a run's records to metrics.jsonl, dynamics.jsonl, TensorBoard and a callback."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from hopejax.runs.directory import RunDirectory
from hopejax.runs.jsonl_logs import MetricsLog

Callback = Callable[[dict[str, Any]], object]


class MetricWriter:
    """Writes a run's records to metrics.jsonl, dynamics.jsonl and TensorBoard.

    Only host 0 creates one. The other hosts use a `NoopMetricWriter`. `roll_back_logs` restores
    the logs of a checkpoint, so resuming after a crash neither loses nor duplicates a record.

    Args:
        run_directory: The run directory, which the caller has locked for training.
        callback: The function that `invoke_callback` calls, if any.
    """

    def __init__(self, run_directory: RunDirectory, callback: Callback | None = None) -> None:
        self._run_directory = run_directory
        self._callback = callback
        self._metrics_log = MetricsLog(run_directory.metrics_file)
        self._dynamics_log = run_directory.dynamics
        self._events_writer: Any = None

    def roll_back_logs(self, step: int, history: list[dict[str, Any]]) -> None:
        """Rolls metrics.jsonl, dynamics.jsonl and the TensorBoard events back to a checkpoint.

        Args:
            step: The checkpoint's step. Dynamics records from this step on are removed.
            history: The checkpoint's metrics records, which replace the contents of metrics.jsonl.
        """
        self._dynamics_log.truncate_records(step)
        self._run_directory.validate_lock_held()
        self._metrics_log.write_records(history)
        if history:
            self._rebuild_events()

    def write_metrics(self, record: dict[str, Any]) -> None:
        """Writes an epoch's `record` to metrics.jsonl and TensorBoard."""
        self._run_directory.validate_lock_held()
        self._metrics_log.append_record(record)
        self._append_event(record)

    def write_dynamics(self, record: dict[str, Any]) -> None:
        """Writes a step's `record` to dynamics.jsonl and TensorBoard."""
        self._run_directory.validate_lock_held()
        self._dynamics_log.append_record(record)
        self._append_event(record)

    def invoke_callback(self, record: dict[str, Any]) -> None:
        """Calls the callback, if there is one, with a copy of `record`."""
        if self._callback is not None:
            self._callback(dict(record))

    def close(self) -> None:
        """Closes the TensorBoard event file."""
        if self._events_writer is not None:
            # Every write is flushed, so only a write that already raised can fail here.
            with contextlib.suppress(OSError):
                self._events_writer.close()

    def _append_event(self, record: dict[str, Any]) -> None:
        if self._events_writer is None:
            self._rebuild_events()  # The JSONL logs already contain `record`.
        else:
            self._write_events([record])

    def _rebuild_events(self) -> None:
        """Replaces the TensorBoard event files by one with all records of the JSONL logs."""
        # Unlike SummaryWriter it has no thread, so a full disk raises here instead of hanging.
        from tensorboardX.event_file_writer import EventsWriter

        records = self._metrics_log.records + self._dynamics_log.read_records()
        events_directory = self._run_directory.path / "tensorboard"
        events_directory.mkdir(exist_ok=True)
        for path in events_directory.glob("events.out.tfevents.*"):
            path.unlink()
        self._events_writer = EventsWriter(str(events_directory / "events"))
        self._write_events(sorted(records, key=lambda record: record["step"]))

    def _write_events(self, records: list[dict[str, Any]]) -> None:
        from tensorboardX.proto.event_pb2 import Event

        for record in records:
            values = [{"tag": tag, "simple_value": value} for tag, value in record.items()]
            event = Event(wall_time=time.time(), step=record["step"], summary={"value": values})
            self._events_writer.write_event(event)
        self._events_writer.flush()


class NoopMetricWriter:
    """A no-op `MetricWriter` for hosts other than host 0, which is the only one to write files."""

    def roll_back_logs(self, step: int, history: list[dict[str, Any]]) -> None:
        """Does nothing, because host 0 rebuilds the logs."""

    def write_metrics(self, record: dict[str, Any]) -> None:
        """Discards the metrics `record`, which host 0 writes."""

    def write_dynamics(self, record: dict[str, Any]) -> None:
        """Discards the dynamics `record`, which host 0 writes."""

    def invoke_callback(self, record: dict[str, Any]) -> None:
        """Discards `record`, because only host 0 calls the callback."""

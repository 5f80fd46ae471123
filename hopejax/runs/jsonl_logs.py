"""Implements a run's two JSON Lines logs, metrics.jsonl and dynamics.jsonl."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hopejax.support.disk import append_bytes_atomically, sync_path_to_disk, write_atomically
from hopejax.support.sampling import sample_evenly

logger = logging.getLogger("hopejax")


def iterate_lines(path: Path) -> Iterator[bytes]:
    """Yields the lines of the file at `path` that are not blank. The file need not exist."""
    if path.exists():
        with path.open("rb") as file:
            yield from (line for line in file if not line.isspace())


def _encode_records(records: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def _parse_record(line: bytes) -> dict[str, Any] | None:
    """Parses `line` as a dynamics record: a JSON object of numbers with a "step" key.

    Returns None if `line` is not such a record.
    """
    try:
        record = json.loads(line)
    except ValueError:
        return None
    if not isinstance(record, dict) or "step" not in record:
        return None
    is_numeric = set(map(type, record.values())) <= {int, float}
    return record if is_numeric else None


class MetricsLog:
    """Writes metrics.jsonl, and rewrites it if another program deletes or edits it.

    Args:
        path: Path of the file.

    Attributes:
        records: All records that the file should contain.
    """

    def __init__(self, path: Path) -> None:
        self.records: list[dict[str, Any]] = []
        self._path = path
        self._expected_size = 0

    def write_records(self, records: list[dict[str, Any]]) -> None:
        """Replaces the file's contents by `records` atomically."""
        self.records = list(records)
        write_atomically(self._path, _encode_records(records))
        self._expected_size = self._path.stat().st_size

    def append_record(self, record: dict[str, Any]) -> None:
        """Appends `record` atomically, or rewrites the file if its size changed externally."""
        size = self._path.stat().st_size if self._path.exists() else 0
        if size and size == self._expected_size:
            self.records.append(record)
            append_bytes_atomically(self._path, _encode_records([record]))
            self._expected_size = self._path.stat().st_size
        else:
            self.write_records([*self.records, record])


class DynamicsLog:
    """Reads and writes dynamics.jsonl, the log of kernel statistics by training step.

    Unlike the metrics, these records are too large to store in every checkpoint. The file is
    therefore synced before each save, and truncated to the checkpoint's step when a run resumes.

    Args:
        path: Path of the file, which need not exist.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    def read_records(self, max_count: int | None = None) -> list[dict[str, Any]]:
        """Returns the valid records, and logs a warning if there are corrupt lines.

        With `max_count`, it parses at most that many evenly spaced lines.
        """
        lines = sample_evenly(list(iterate_lines(self._path)), max_count)
        records = [_parse_record(line) for line in lines]
        corrupt_count = records[:-1].count(None)  # The last line may still be incomplete.
        if corrupt_count:
            logger.warning("Skipping %d corrupt lines of %s.", corrupt_count, self._path)
        return [record for record in records if record is not None]

    def append_record(self, record: dict[str, Any]) -> None:
        """Appends `record` to the file, without calling `fsync`."""
        with self._path.open("ab") as file:
            file.write(_encode_records([record]))

    def sync_to_disk(self) -> None:
        """Blocks until all appended records are on the disk."""
        if self._path.exists():
            sync_path_to_disk(self._path)

    def truncate_records(self, step: int) -> None:
        """Removes the records whose step is >= `step`, because a resumed run writes them again."""
        records = [record for record in self.read_records() if record["step"] < step]
        if records:
            write_atomically(self._path, _encode_records(records))
        else:
            self._path.unlink(missing_ok=True)

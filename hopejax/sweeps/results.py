"""Result files: one small JSON file for each finished trial."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from hopejax.config.fields import ConfigValues
from hopejax.errors import HopejaxError
from hopejax.models.fingerprint import ModelFingerprint
from hopejax.runs.legacy import upgrade_metrics
from hopejax.runs.part_fingerprint import deserialize_part_fingerprints
from hopejax.support.disk import write_atomically
from hopejax.sweeps.grid import Trial, format_trial_name

FORMAT_VERSION = 6
DEFAULT_DIRECTORY_NAME = "results"  # Inside the sweep's workdir.


class TrialResult(NamedTuple):
    """The contents of a result file. The field names are the file's keys.

    Attributes:
        config: The `settings` of the trial's sweep config.
        seed: The trial's seed.
        diverged: Whether the loss or the weights became non-finite.
        last_epoch: The last record of metrics.jsonl, or None if the trial diverged.
        images_per_second: Median training throughput over the epochs, or None without any.
        hardware: Description of the devices that the trial used.
        dtype: The compute dtype, with "auto" resolved.
        train_images: Number of training images.
        test_images: Number of test images.
        data_fingerprint: Fingerprint of the dataset.
        versions: Versions of hopejax and of its libraries.
        start_weights: Digest of the weights in `config.init_from`, or "". Added in format 2.
        signature: The fields of a custom network's `ModelFingerprint`, or None. Added in format 3.
        custom_parts: The `PartFingerprint` fields of each custom part, or None. Added in format 5.
    """

    config: ConfigValues
    seed: int
    diverged: bool
    last_epoch: dict[str, float] | None
    images_per_second: float | None
    hardware: str
    dtype: str
    train_images: int
    test_images: int
    data_fingerprint: str
    versions: dict[str, str]
    start_weights: str = ""
    signature: dict[str, Any] | None = None
    custom_parts: dict[str, Any] | None = None


def get_values_by_seed(results: Iterable[TrialResult], metric: str) -> dict[int, float]:
    """Returns the last epoch's value of `metric` in those `results` that have one, by seed."""
    return {
        result.seed: result.last_epoch[metric]
        for result in results
        if result.last_epoch and metric in result.last_epoch
    }


def list_result_files(directory: Path) -> list[Path]:
    """Returns the sorted paths of the result files in `directory`, which need not exist."""
    return sorted(directory.glob("[!.]*-seed*.json"))


def _upgrade_result(stored: dict[str, Any]) -> TrialResult:
    """Converts `stored`, the JSON object of a result file of any format, to the current format."""
    fields = TrialResult._field_defaults | stored
    if fields["last_epoch"]:
        fields["last_epoch"] = upgrade_metrics(fields["last_epoch"])
    if fields["signature"]:  # Format 3 lacks the fields of `ModelFingerprint` that have defaults.
        fields["signature"] = ModelFingerprint(**fields["signature"])._asdict()
    # A corrupt fingerprint must fail here, where the error can name the file.
    deserialize_part_fingerprints(fields["custom_parts"])
    return TrialResult._make(fields[name] for name in TrialResult._fields)


def _read_result(path: Path) -> TrialResult:
    """Reads and validates the result file at `path`.

    Raises:
        HopejaxError: If the file has a newer format.
        AttributeError, KeyError, TypeError, ValueError: If the file is corrupt.
    """
    stored = json.loads(path.read_bytes())
    if stored["format_version"] > FORMAT_VERSION:
        raise HopejaxError(
            f"format_version in {path} must be at most {FORMAT_VERSION}, got "
            f"{stored['format_version']}. The file is from a newer hopejax. Upgrade hopejax."
        )
    result = _upgrade_result(stored)
    metrics = {"images_per_second": result.images_per_second or 0}
    if not result.diverged:
        for name in ("test_error", "test_top5_error"):
            metrics[name] = stored["last_epoch"][name]
    for name, value in metrics.items():
        if not math.isfinite(value):
            raise ValueError(f"{name} must be finite, got {value}")
    return result


class ResultStore:
    """Reads and writes the JSON result files of a sweep's finished trials.

    A result is identified by the config and seed in its file, not by the file name, so a renamed
    copy of a file is not counted twice.

    Attributes:
        directory: Directory of the result files. It must exist when `add_result` is called.
        by_name: The results, keyed by trial name.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.by_name: dict[str, TrialResult] = {}
        for path in list_result_files(directory):
            try:
                result = _read_result(path)
                self.by_name.setdefault(format_trial_name(result.config, result.seed), result)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise HopejaxError(
                    f"Cannot parse the result file {path}: {type(error).__name__}: {error}. "
                    "Restore the file, or delete it and rerun the sweep to regenerate it."
                ) from error

    def get_result(self, trial: Trial) -> TrialResult | None:
        """Returns the result of `trial`, or None if it has not finished."""
        return self.by_name.get(trial.name)

    def get_results(self, trials: Iterable[Trial]) -> list[TrialResult]:
        """Returns the results of those `trials` that have finished."""
        return [result for result in map(self.get_result, trials) if result is not None]

    def add_result(self, result: TrialResult) -> None:
        """Writes `result` to its file atomically, and adds it to `by_name`."""
        name = format_trial_name(result.config, result.seed)
        stored = {"format_version": FORMAT_VERSION, **result._asdict()}
        write_atomically(self.directory / f"{name}.json", json.dumps(stored, indent=1) + "\n")
        self.by_name[name] = result

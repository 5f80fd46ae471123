"""Groups the result files in a directory by config, and the configs by what they were scored on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hopejax.config.fields import ConfigValues
from hopejax.errors import HopejaxError
from hopejax.runs.config_names import get_config_sort_key
from hopejax.runs.metrics import get_eval_split_name
from hopejax.support.disk import expand_local_path
from hopejax.sweeps.consistency import get_input_fingerprints, validate_consistent_inputs
from hopejax.sweeps.grid import get_effective_settings
from hopejax.sweeps.results import (
    DEFAULT_DIRECTORY_NAME,
    ResultStore,
    TrialResult,
    get_values_by_seed,
    list_result_files,
)
from hopejax.sweeps.summary import ConfidenceInterval, compute_confidence_interval


class ConfigResults(NamedTuple):
    """Holds the finished trials of one sweep config.

    Attributes:
        settings: The config fields that affect the result.
        results: The result of each seed.
    """

    settings: ConfigValues
    results: list[TrialResult]

    @property
    def diverged_count(self) -> int:
        """The number of seeds that diverged."""
        return sum(result.diverged for result in self.results)

    def compute_interval(self, metric: str) -> ConfidenceInterval:
        """Computes the mean of the last epoch's `metric` over the seeds that did not diverge."""
        return compute_confidence_interval(list(get_values_by_seed(self.results, metric).values()))


class Experiment(NamedTuple):
    """Holds the configs that were evaluated on one split of one dataset.

    Attributes:
        dataset: Name of the dataset.
        split_name: "test" or "validation".
        configs: The configs, sorted by their fields.
    """

    dataset: str
    split_name: str
    configs: list[ConfigResults]


def find_result_directory(directory: str | Path) -> Path | None:
    """Returns `directory` or its subdirectory results/ if it has result files, and else None."""
    path = expand_local_path(directory).resolve()
    return next(filter(list_result_files, (path, path / DEFAULT_DIRECTORY_NAME)), None)


def load_experiments(directory: Path, filters: Mapping[str, Any]) -> list[Experiment]:
    """Loads the result files in `directory`.

    Args:
        directory: A directory with result files.
        filters: The value that each of these config fields must have. A field does not exclude the
            configs on which it has no effect, so `beta` keeps the LIN and baseline variants.

    Raises:
        HopejaxError: If a file is corrupt, no result matches `filters`, or the results used
            different inputs with the same name.
    """
    configs_by_prefix: dict[str, ConfigResults] = {}
    matched_fields: set[str] = set()
    for name, result in ResultStore(directory).by_name.items():
        settings = get_effective_settings(result.config)
        fields = settings | {"seed": result.seed}
        if all(fields.get(field, value) == value for field, value in filters.items()):
            matched_fields.update(fields)
            prefix = name.rpartition("-")[0]
            configs_by_prefix.setdefault(prefix, ConfigResults(settings, [])).results.append(result)
    if not matched_fields.issuperset(filters):
        raise HopejaxError(
            f"The filters must match at least one result file in {directory}, got {dict(filters)}."
        )
    configs = sorted(configs_by_prefix.values(), key=lambda c: get_config_sort_key(c.settings))
    validate_consistent_inputs(
        get_input_fingerprints(result) for config in configs for result in config.results
    )

    configs_by_split: dict[tuple[str, str], list[ConfigResults]] = {}
    for config in configs:
        key = (config.settings["dataset"], get_eval_split_name(config.settings))
        configs_by_split.setdefault(key, []).append(config)
    return [Experiment(*key, configs_by_split[key]) for key in sorted(configs_by_split)]

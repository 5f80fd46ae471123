"""Expansion of a grid into deduplicated sweep configs and trials."""

import hashlib
import itertools
import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from hopejax.config import parse_value, validate_config
from hopejax.config.fields import (
    CUSTOM_PART,
    PART_FIELDS,
    STORED_DEFAULTS,
    ConfigValues,
    FieldRole,
    get_active_fields,
    get_fields_with_role,
    is_builtin_network,
    list_custom_parts,
)
from hopejax.errors import HopejaxError
from hopejax.variants import is_hope

_MAX_CONFIG_COUNT = 1000
_MAX_SEED_COUNT = 1000
_LOCAL_FIELDS = get_fields_with_role(FieldRole.LOCAL)
# A result file stores only the last component of these paths.
_PATH_FIELDS = ("dataset", "network", "init_from", *PART_FIELDS)


def _compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def get_effective_settings(fields: Mapping[str, Any]) -> ConfigValues:
    """Returns the entries of `fields` that affect a training run's result, except for the seed.

    Missing fields, as in an older result file, get their legacy defaults.
    """
    active_fields = get_active_fields({**STORED_DEFAULTS, **fields})
    excluded = ("seed", *_LOCAL_FIELDS)
    return {name: active_fields[name] for name in sorted(active_fields) if name not in excluded}


def compute_settings_digest(settings: ConfigValues) -> str:
    """Computes a 12-digit hexadecimal hash of the fields of `settings` that affect a result.

    Fields with default values are omitted, so adding a config field changes no digest.
    """
    overrides = {
        name: value
        for name, value in get_effective_settings(settings).items()
        if value != STORED_DEFAULTS.get(name)
    }
    return _compute_digest(sorted(overrides.items()))


def get_data_key(settings: ConfigValues) -> tuple:
    """Returns the values of the fields of `settings` that determine the dataset."""
    fields = get_effective_settings(settings)
    return tuple(fields[name] for name in get_fields_with_role(FieldRole.DATA))


def format_trial_name(settings: ConfigValues, seed: int) -> str:
    """Returns the name "VARIANT-HASH-seedN" of the trial with `settings` and `seed`."""
    return f"{settings['variant']}-{compute_settings_digest(settings)}-seed{seed}"


@dataclass(frozen=True)
class SweepConfig:
    """One combination of config fields in a sweep, without a seed.

    Attributes:
        settings: The fields that affect the result, with machine-independent names for paths.
        local_fields: The full paths, the objects of custom parts, and the other fields that a
            result file does not store.
    """

    settings: ConfigValues
    local_fields: ConfigValues

    @classmethod
    def from_config(cls, config: ConfigDict) -> "SweepConfig":
        """Splits the validated `config` into machine-independent settings and local fields."""
        settings = get_effective_settings(config.to_dict())
        # Symlinks are not resolved: one with the same name on every machine must keep that name.
        settings["dataset"] = Path(os.path.abspath(config.dataset)).name  # noqa: PTH100
        settings["network"] = Path(config.network).name
        for name in list_custom_parts(config):
            part = config[name]
            settings[name] = Path(part).name if isinstance(part, str) else CUSTOM_PART
        if config.init_from:  # `SweepRunner` checks that the weights at this path do not change.
            source_path = Path(config.init_from)
            settings["init_from"] = f"{source_path.name}-{_compute_digest(str(source_path))}"
        # Without the constraint, `mask` still selects the kernels whose cosines are logged.
        local_names = (*_PATH_FIELDS, *_LOCAL_FIELDS, "mask")
        return cls(settings, {name: config[name] for name in local_names})

    def build_config(self, seed: int = 0) -> ConfigDict:
        """Returns the complete, validated training config for `seed`."""
        return validate_config({**self.settings, **self.local_fields, "seed": seed})


class Trial(NamedTuple):
    """One training run of a sweep, identified by a sweep config and a seed."""

    sweep_config: SweepConfig
    seed: int

    @property
    def name(self) -> str:
        """The name of the trial's run directory, and the stem of its result file."""
        return format_trial_name(self.sweep_config.settings, self.seed)


def parse_grid(grid_arguments: Sequence[str]) -> dict[str, list[Any]]:
    """Parses `grid_arguments` such as "beta=0.15,15" into a list of values for each field.

    Raises:
        HopejaxError: If an argument is malformed, repeats a field, or names a field that a grid
            cannot vary.
    """
    grid: dict[str, list[Any]] = {}
    for argument in grid_arguments:
        field, _, value_list = argument.partition("=")
        field = field.strip().removeprefix("config.")
        value_strings = [value.strip() for value in value_list.split(",")]
        if not all(value_strings):
            raise HopejaxError(
                f"--grid must be FIELD=VALUE,VALUE,... with no empty value, got {argument!r}."
            )
        if field == "seed":
            raise HopejaxError(
                f"--grid cannot vary seed, got {argument!r}. Pass --seeds=N to train every config "
                "with N seeds."
            )
        if field in _LOCAL_FIELDS:
            raise HopejaxError(
                f"--grid must name a field that affects the results, got {field}. Set it with "
                f"--config.{field}=VALUE. These fields cannot be varied: "
                f"{', '.join(sorted(_LOCAL_FIELDS))}."
            )
        if field in grid:
            raise HopejaxError(
                f"--grid must name each field once, got {field} twice. List all its values in one "
                "--grid."
            )
        grid[field] = [parse_value(field, value) for value in value_strings]
    return grid


def expand_grid(
    base_config: ConfigDict,
    table_overrides: Sequence[ConfigValues],
    grid: Mapping[str, list[Any]],
    fixed_overrides: ConfigValues,
) -> list[SweepConfig]:
    """Expands the Cartesian product of `table_overrides` and `grid` into distinct sweep configs.

    `fixed_overrides` and `grid` take precedence over `table_overrides`. Unless an override sets
    `variant`, a custom network with the HOPE constraint also gets an unconstrained "lin" config.

    Args:
        base_config: Config that the overrides apply to.
        table_overrides: Overrides for each entry of the paper's table, or `[{}]` without --table.
        grid: Values of each field that --grid varies.
        fixed_overrides: Values of the --config.FIELD flags.

    Raises:
        HopejaxError: If a field is in both `grid` and `fixed_overrides`, there are too many
            combinations, a config is invalid, or two different paths have the same last component.
    """
    conflicting_fields = sorted(grid.keys() & fixed_overrides.keys())
    if conflicting_fields:
        field = conflicting_fields[0]
        raise HopejaxError(
            f"{field} must be set by either --grid or --config.{field}, got both: {grid[field]} "
            f"and {fixed_overrides[field]!r}."
        )
    config_count = len(table_overrides) * math.prod(map(len, grid.values()))
    if config_count > _MAX_CONFIG_COUNT:
        raise HopejaxError(
            f"--grid must expand to at most {_MAX_CONFIG_COUNT:,} configs, got {config_count:,}."
        )

    configs_by_digest: dict[str, SweepConfig] = {}
    for entry_overrides, *grid_values in itertools.product(table_overrides, *grid.values()):
        grid_overrides = dict(zip(grid, grid_values, strict=True))
        overrides = {**entry_overrides, **grid_overrides, **fixed_overrides}
        config = validate_config({**base_config.to_dict(), **overrides})
        configs = [config]
        is_custom_hope = not is_builtin_network(config) and is_hope(config.variant)
        if is_custom_hope and "variant" not in overrides:
            configs.insert(0, validate_config({**config, "variant": "lin"}))
        for sweep_config in map(SweepConfig.from_config, configs):
            digest = compute_settings_digest(sweep_config.settings)
            first_config = configs_by_digest.setdefault(digest, sweep_config)
            _validate_equal_paths(first_config, sweep_config)
    return list(configs_by_digest.values())


def _validate_equal_paths(first: SweepConfig, second: SweepConfig) -> None:
    """Checks that `first` and `second`, whose settings are equal, refer to the same files."""
    for field in ("dataset", "network", *PART_FIELDS):
        first_path = first.local_fields[field]
        second_path = second.local_fields[field]
        if Path(str(first_path)) != Path(str(second_path)):
            raise HopejaxError(
                f"The paths of config.{field} must differ in their last component, which "
                f"identifies them in result files, got {first_path} and {second_path}. Rename one "
                "of the two paths."
            )


def create_seed_range(first_seed: int, seed_count: int) -> range:
    """Returns the range of `seed_count` consecutive seeds that starts at `first_seed`.

    Raises:
        HopejaxError: If `seed_count` is not in [1, `_MAX_SEED_COUNT`], or if the last seed is not a
            valid `config.seed`.
    """
    if not 1 <= seed_count <= _MAX_SEED_COUNT:
        raise HopejaxError(f"--seeds must be in [1, {_MAX_SEED_COUNT}], got {seed_count}.")
    validate_config({"seed": first_seed + seed_count - 1})
    return range(first_seed, first_seed + seed_count)


def select_machine_trials(
    sweep_configs: Sequence[SweepConfig], seeds: range, machine_count: int, machine_index: int
) -> list[Trial]:
    """Returns the shard of the trials that machine `machine_index` of `machine_count` trains.

    There is one trial for each of `sweep_configs` and each of `seeds`. The trials are ordered by
    seed and each shard is contiguous, so trials with the same seed mostly run on the same machine.
    """
    if not 0 <= machine_index < machine_count:
        raise HopejaxError(
            f"--machine-index must be in [0, {machine_count}) for --machines={machine_count}, "
            f"got {machine_index}."
        )
    trials = [Trial(sweep_config, seed) for seed in seeds for sweep_config in sweep_configs]
    return [
        trial
        for index, trial in enumerate(trials)
        if index * machine_count // len(trials) == machine_index
    ]

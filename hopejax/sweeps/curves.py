"""Arranges a sweep's configs into curves, along each of which only one field changes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hopejax.runs.config_names import format_fields, list_varied_fields
from hopejax.sweeps.experiments import ConfigResults

_MAX_CURVES = 10
# Configs that differ from a curve only in these fields are its controls.
_CONTROL_FIELDS = ("variant", "constraint")


class Curves(NamedTuple):
    """Holds the curves of one chart.

    Attributes:
        field: The config field on the x axis.
        configs_by_label: The configs of each curve, by ascending value of `field`. A control on
            which `field` has no effect, such as a LIN variant for `beta`, has a single config.
        note: The values that all curves share but other configs do not, and how many curves are
            omitted. It may be empty.
    """

    field: str
    configs_by_label: dict[str, list[ConfigResults]]
    note: str


def find_curves(configs: Sequence[ConfigResults], field: str) -> Curves | None:
    """Finds the sets of `configs` that differ only in `field`, and their controls.

    Of more than `_MAX_CURVES`, it keeps those with the lowest errors.

    Returns:
        The curves, or None if no two configs differ only in `field`.
    """
    varied_fields = list_varied_fields(config.settings for config in configs)
    other_fields = [name for name in varied_fields if name != field]
    curves = _group_configs(configs, other_fields)
    swept_keys = [key for key, members in curves.items() if len(members) > 1]
    keys = []
    for key in curves:
        shared_items = {item for item in key if item[0] not in _CONTROL_FIELDS}
        if any(shared_items <= swept_key for swept_key in swept_keys):
            keys.append(key)
    if not keys:
        return None

    notes = []
    if len(keys) > _MAX_CURVES:
        notes.append(f"The {_MAX_CURVES} of {len(keys)} curves with the lowest errors.")
        best_keys = sorted(keys, key=lambda key: min(map(get_rank, curves[key])))[:_MAX_CURVES]
        keys = [key for key in keys if key in best_keys]
    label_fields = list_varied_fields(map(dict, keys))
    shared_fields = [name for name in other_fields if name not in label_fields]
    shared_values = format_fields(dict(frozenset.union(*keys)), shared_fields)
    if shared_values:
        notes.append(f"With {shared_values}.")
    configs_by_label = {}
    for key in keys:
        label = format_fields(dict(key), [name for name in other_fields if name in label_fields])
        configs_by_label[label] = sorted(curves[key], key=lambda c: c.settings.get(field, 0))
    return Curves(field, configs_by_label, " ".join(notes))


def get_rank(config: ConfigResults) -> float:
    """Returns a sort key for `config`: its mean error, or infinity if all its seeds diverged."""
    mean_error = config.compute_interval("test_error").mean
    return math.inf if mean_error is None else mean_error


def _group_configs(
    configs: Sequence[ConfigResults], fields: Sequence[str]
) -> dict[frozenset, list[ConfigResults]]:
    """Groups `configs` by their (name, value) pairs of `fields`.

    A config that lacks some of a group's fields joins it too. For example, `beta_decay` has no
    effect at `beta=0`, so that config belongs to the curve of every `beta_decay`.
    """
    exact_groups: dict[frozenset, list[ConfigResults]] = {}
    for config in configs:
        key = frozenset((name, config.settings[name]) for name in fields if name in config.settings)
        exact_groups.setdefault(key, []).append(config)
    return {
        key: [config for other in exact_groups if other <= key for config in exact_groups[other]]
        for key in exact_groups
        if not any(key < other for other in exact_groups)
    }

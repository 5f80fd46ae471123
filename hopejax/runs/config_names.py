"""Names the configs of a comparison by the fields in which they differ, such as "beta=0.03".

Each config is a dict of its active fields. A field that only some configs have is therefore not a
difference in itself: another field, such as `variant`, already distinguishes them.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from hopejax.config.fields import ConfigValues


def list_varied_fields(configs: Iterable[ConfigValues]) -> list[str]:
    """Returns the fields that have more than one value in `configs`, with "variant" first."""
    values_by_field: dict[str, set] = {"variant": set()}
    for config in configs:
        for name, value in config.items():
            values_by_field.setdefault(name, set()).add(value)
    return [name for name, values in values_by_field.items() if len(values) > 1]


def format_fields(config: ConfigValues, fields: Iterable[str]) -> str:
    """Formats those of `fields` that `config` has, as in "hope_input, beta=0.03"."""
    entries = []
    for name in fields:
        if name in config:
            value = '""' if config[name] == "" else config[name]
            entries.append(value if name == "variant" else f"{name}={value}")
    return ", ".join(entries)


def format_config_names(configs: Sequence[ConfigValues]) -> list[str]:
    """Names each of `configs` by its values of the varied fields, or else by its variant."""
    varied_fields = list_varied_fields(configs) or ["variant"]
    return [format_fields(config, varied_fields) for config in configs]


def get_config_sort_key(config: ConfigValues) -> tuple[Any, ...]:
    """Returns a key that sorts `config` by its variant, and then by its other fields."""
    return config["variant"], sorted(config.items())

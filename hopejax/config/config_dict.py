"""Defines `TrainingConfig`, the `ConfigDict` subclass of a validated config."""

from typing import Any, override

from ml_collections import ConfigDict

from hopejax.config.fields import PART_FIELDS


class TrainingConfig(ConfigDict):
    """A `ConfigDict` whose `optimizer`, `loss_fn` and `augment_fn` take a string or an object."""

    @override
    def __setitem__(self, key: str, value: Any) -> None:
        if key in PART_FIELDS:
            with self.ignore_type():
                super().__setitem__(key, value)
        else:
            super().__setitem__(key, value)

"""Declares, loads and validates training configs."""

from hopejax.config.loading import list_builtin_configs, load_config
from hopejax.config.validation import parse_value, validate_config

__all__ = ["list_builtin_configs", "load_config", "parse_value", "validate_config"]

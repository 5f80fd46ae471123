"""Finds and executes config files."""

import runpy
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from hopejax.config.validation import format_suggestion, validate_config
from hopejax.errors import HopejaxError
from hopejax.support.disk import expand_local_path


def list_builtin_configs() -> dict[str, Path]:
    """Returns the path of each built-in config, by name.

    Examples:
        >>> list_builtin_configs()["cifar10_hope"].name
        'cifar10_hope.py'
    """
    package_directory = Path(__file__).parents[1]
    config_directory = package_directory / "configs"  # In a wheel.
    if not config_directory.is_dir():
        config_directory = package_directory.parent / "configs"  # In a checkout.
    return {path.stem: path for path in sorted(config_directory.glob("*.py"))}


def load_config(name: str | Path, **overrides: Any) -> ConfigDict:
    """Loads a config, applies overrides, and validates it.

    Args:
        name: Path of a Python file that defines `get_config()`, or the name of a built-in config
            such as "cifar10_hope". The file is executed.
        **overrides: Values that override the config's fields. See docs/configs.md.

    Returns:
        A locked `ConfigDict` with every field.

    Raises:
        HopejaxError: If the config does not exist or cannot be loaded, or if a field is unknown or
            invalid.

    Examples:
        >>> config = load_config("cifar10_hope", epochs=10)
        >>> config.variant, config.epochs
        ('single_hope_block', 10)
    """
    path = expand_local_path(name)
    if not path.is_file():
        builtin_paths = list_builtin_configs()
        if path.stem not in builtin_paths or path.parent not in (Path(), Path("configs")):
            raise HopejaxError(
                f"config must be an existing file or a built-in config's name, got {str(name)!r}."
                f"{format_suggestion(path.stem, builtin_paths)}"
            )
        path = builtin_paths[path.stem]
    try:
        config = {**runpy.run_path(str(path))["get_config"]()}
    except Exception as error:  # A config file can raise any exception.
        raise HopejaxError(
            f"{path} must define a function get_config() that returns a config, but loading it "
            f"raised {type(error).__name__}: {error}"
        ) from error
    return validate_config({**config, **overrides})

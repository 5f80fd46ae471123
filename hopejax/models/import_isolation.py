"""Isolates the modules that a network file imports from those that the process has loaded."""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

_HOPEJAX_DIRECTORY = Path(__file__).parents[1]
_STANDARD_LIBRARY_DIRECTORY = Path(inspect.__file__).parent
_PACKAGE_DIRECTORY_NAMES = {"site-packages", "dist-packages"}


def is_library_path(path: str | Path) -> bool:
    """Returns whether `path` belongs to Python, hopejax or an installed package."""
    path = Path(path)
    return (
        path.is_relative_to(_HOPEJAX_DIRECTORY)
        or path.is_relative_to(_STANDARD_LIBRARY_DIRECTORY)
        or not _PACKAGE_DIRECTORY_NAMES.isdisjoint(path.parts)
    )


@contextlib.contextmanager
def isolate_imports(directory: Path) -> Iterator[None]:
    """Imports the modules in `directory` from source within the context, bypassing `sys.modules`.

    As for a script, `directory` is first on `sys.path`. On exit, those modules are unloaded, as are
    modules from directories that the enclosed code added to `sys.path`.
    """
    hidden_modules = _unload_packages(
        name
        for name in _find_user_packages()
        if (directory / f"{name}.py").is_file() or (directory / name / "__init__.py").is_file()
    )
    previous_names = set(sys.modules)
    previous_path = list(sys.path)
    previous_bytecode_setting = sys.dont_write_bytecode
    sys.path.insert(0, str(directory))
    # Cached bytecode would hide an edit that keeps the file's size and its mtime in seconds.
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        added_entries = [entry for entry in sys.path if entry not in previous_path]
        roots = {directory.resolve(), *(Path(entry).resolve() for entry in added_entries)}
        _unload_packages(
            name
            for name, location in _find_user_packages().items()
            if name not in previous_names and location.parent.resolve() in roots
        )
        sys.modules.update(hidden_modules)
        sys.path[:] = previous_path
        sys.dont_write_bytecode = previous_bytecode_setting


def _find_user_packages() -> dict[str, Path]:
    """Maps each loaded top-level module that is user code to its file or directory.

    Modules of Python, hopejax and installed packages are excluded.
    """
    locations = {}
    for name, module in list(sys.modules.items()):
        if "." in name or name == "__main__":
            continue
        spec = getattr(module, "__spec__", None)
        if spec is None:
            continue
        candidates = list(spec.submodule_search_locations or [])
        if not candidates and spec.has_location:
            candidates = [spec.origin]
        if candidates and not is_library_path(candidates[0]):
            locations[name] = Path(candidates[0])
    return locations


def _unload_packages(package_names: Iterable[str]) -> dict[str, ModuleType]:
    """Removes `package_names` and their submodules from `sys.modules`.

    Returns:
        The removed modules, by name.
    """
    selected = set(package_names)
    names = [name for name in list(sys.modules) if name.partition(".")[0] in selected]
    return {name: sys.modules.pop(name) for name in names}

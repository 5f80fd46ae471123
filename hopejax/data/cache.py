"""Caches unpacked datasets and record indices on disk, so that later runs start faster."""

import contextlib
import hashlib
import logging
import os
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

Arrays = dict[str, np.ndarray]

_FORMAT_VERSION = 1

logger = logging.getLogger("hopejax")


def get_cache_directory() -> Path:
    """Returns hopejax's cache directory, which is in $XDG_CACHE_HOME or ~/.cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hopejax"


def get_cache_path(prefix: str, input_paths: Sequence[Path], suffix: str = ".npz") -> Path:
    """Returns the path of the cache entry that is derived from the files at `input_paths`.

    The file name is `prefix`, a hash of each input's path, size and modification time, and
    `suffix`.
    """
    stamps = [
        (path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in input_paths
    ]
    key = hashlib.sha256(ascii((_FORMAT_VERSION, stamps)).encode()).hexdigest()[:16]
    return get_cache_directory() / "data" / f"{prefix}-{key}{suffix}"


def load_or_build_arrays(
    prefix: str, input_paths: Sequence[Path], build_fn: Callable[[], Arrays]
) -> Arrays:
    """Loads arrays from the cache, or builds and caches them.

    Args:
        prefix: Prefix of the cache entry's file name.
        input_paths: Files that the arrays are derived from. A change to one invalidates the entry.
        build_fn: Function that computes the arrays on a cache miss.

    Returns:
        The arrays by name.
    """
    path = get_cache_path(prefix, input_paths)
    arrays = _read_cache_entry(path)
    if arrays is not None:
        return arrays
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # _write_cache_entry reports an unwritable cache.
            stack.enter_context(lock_cache_entry(path))
        arrays = _read_cache_entry(path)  # Another process may have built it in the meantime.
        if arrays is None:
            arrays = build_fn()
            _write_cache_entry(path, arrays)
        return arrays


def lock_cache_entry(path: Path) -> contextlib.AbstractContextManager:
    """Returns an exclusive interprocess lock on the cache file `path`, as a context manager."""
    # Slow to import, and not needed on a cache hit.
    from hopejax.support.locks import acquire_file_lock

    path.parent.mkdir(parents=True, exist_ok=True)
    return acquire_file_lock(Path(f"{path}.lock"), wait=True)


def _read_cache_entry(path: Path) -> Arrays | None:
    """Returns the arrays in the file at `path`, or None if it is missing or corrupt."""
    try:
        with path.open("rb") as file, np.load(file) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None


def _write_cache_entry(path: Path, arrays: Arrays) -> None:
    temporary_path = path.with_suffix(".partial")
    try:
        with temporary_path.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
        temporary_path.replace(path)
    except OSError as error:
        logger.warning(
            "Cannot write the cache file %s: %s. The next run will rebuild it.",
            path,
            error.strerror,
        )
        with contextlib.suppress(OSError):
            temporary_path.unlink()

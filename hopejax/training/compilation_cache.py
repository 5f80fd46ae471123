"""Management of JAX's persistent compilation cache, whose failures never stop a command."""

import contextlib
import logging
import os
import re
from pathlib import Path

import jax

from hopejax.data.cache import get_cache_directory

_MAX_CACHE_BYTES = 2 << 30
_READ_ERROR_PATTERN = re.compile(r"Error reading persistent compilation cache entry for '(\w+)'")

logger = logging.getLogger("hopejax")


def _get_compilation_cache_directory() -> Path:
    return get_cache_directory() / "compiled"


def enable_compilation_cache() -> None:
    """Enables a size-limited compilation cache, unless `jax_compilation_cache_dir` is set."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    directory = _get_compilation_cache_directory()
    # An unwritable directory is reported below, and another process may be evicting entries too.
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        _evict_entries(directory)
    if not os.access(directory, os.W_OK):
        logger.info(
            "The compilation cache is disabled because %s is not writable. Set XDG_CACHE_HOME to "
            "a writable directory.",
            directory,
        )
        return
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # XLA would store its autotuning results there too, and it aborts if a write fails.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def _evict_entries(directory: Path) -> None:
    """Deletes least recently used entries until `directory` fits in `_MAX_CACHE_BYTES`.

    This replaces JAX's built-in size limit, which requires a file lock and stops caching after a
    cache entry is truncated.
    """
    stats_by_path = {path: path.stat() for path in directory.glob("*-cache")}
    total_bytes = 0
    for path in sorted(stats_by_path, key=lambda path: -stats_by_path[path].st_atime):
        total_bytes += stats_by_path[path].st_size
        if total_bytes > _MAX_CACHE_BYTES:
            path.unlink()


def remove_corrupt_entries(warning: str) -> None:
    """Deletes the compilation cache entries that a JAX warning reports as unreadable.

    JAX never overwrites a corrupt entry. Its warning names only the compiled program, so all
    entries of that program are deleted.

    Args:
        warning: Message of a Python warning. Any message other than a cache read error is ignored.
    """
    match = _READ_ERROR_PATTERN.match(warning)
    if not match:
        return
    for path in _get_compilation_cache_directory().glob(f"{match[1]}-*"):
        with contextlib.suppress(OSError):
            path.unlink()

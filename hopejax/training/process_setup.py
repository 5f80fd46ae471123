"""Process-wide settings of the `hopejax` command and of a sweep's worker processes."""

import logging
import sys
import warnings
from typing import Any

import jax

from hopejax import ops
from hopejax.training import compilation_cache

logger = logging.getLogger("hopejax")


def configure_process(log_handler: logging.Handler, log_level: int = logging.INFO) -> None:
    """Configures the memory allocator, logging, warnings and the compilation cache.

    Call it once per process, before JAX's first computation. It changes global state, so only the
    command line entry point and sweep worker processes call it.

    Args:
        log_handler: Receives hopejax's log records and all Python warnings.
        log_level: Level of the "hopejax" logger.
    """
    ops.keep_freed_memory()
    logger.setLevel(log_level)
    logger.propagate = False
    logger.addHandler(log_handler)
    logger.addFilter(_should_log_record)
    warnings.showwarning = _log_warning
    _suppress_duplicate_save_errors()
    compilation_cache.enable_compilation_cache()


def _should_log_record(record: logging.LogRecord) -> bool:
    """Returns whether to emit `record`. Hosts other than host 0 emit only levels above INFO."""
    # `jax.process_index` initializes the backend, so it is evaluated last.
    is_single_host = not jax.distributed.is_initialized()
    return is_single_host or record.levelno > logging.INFO or jax.process_index() == 0


def _log_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    """Replaces `warnings.showwarning`: logs `message` as a single line.

    If `message` reports a corrupt compilation cache entry, that entry is deleted.
    """
    compilation_cache.remove_corrupt_entries(str(message))
    logger.warning("Warning: %s", " ".join(str(message).splitlines()))


def _suppress_duplicate_save_errors() -> None:
    """Installs filters that suppress Orbax's duplicate reports of a failed checkpoint save.

    Besides raising the error, Orbax logs it and triggers `sys.unraisablehook` once for each array
    that was not yet written.
    """

    def report_unraisable_error(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = report_unraisable_error
    duplicate_message = "_SignalingThread.run() raised an exception"
    logging.getLogger("absl").addFilter(lambda record: duplicate_message not in record.getMessage())

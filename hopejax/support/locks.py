"""Provides interprocess file locks that are released if their holder is killed."""

import contextlib
import errno
import logging
import threading
from collections.abc import Iterator
from pathlib import Path

import filelock

_FLOCK_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_LEASE_SECONDS = 60.0

logger = logging.getLogger("hopejax")


@contextlib.contextmanager
def acquire_file_lock(path: Path, *, wait: bool) -> Iterator[threading.Event]:
    """Holds an exclusive interprocess lock for the duration of a `with` block.

    On a file system without `flock`, such as some Lustre mounts, the lock is a lease that its
    holder renews periodically.

    Args:
        path: The lock file.
        wait: Whether to block until the lock is available.

    Yields:
        An event that is set if the lease expires and another process acquires it.

    Raises:
        filelock.Timeout: If `wait` is False and a running process holds the lock.
    """
    lock_lost = threading.Event()
    lock: filelock.BaseFileLock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(blocking=wait)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED_ERRNOS:
            raise
        lease_path = Path(f"{path}.lease")
        if lease_path.exists():
            logger.info(
                "Waiting about %d seconds to detect whether the lease %s has expired.",
                _LEASE_SECONDS,
                lease_path,
            )
        lock = filelock.SoftFileLease(
            lease_path, lease_duration=_LEASE_SECONDS, on_compromise=lambda _: lock_lost.set()
        )
        lock.acquire(timeout=-1 if wait else 1.25 * _LEASE_SECONDS)
    try:
        yield lock_lost
    finally:
        lock.release()

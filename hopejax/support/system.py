"""Queries the host's operating system and CPU count, and limits the threads of BLAS."""

import functools
import os
from contextlib import AbstractContextManager
from typing import Any

from hopejax.errors import HopejaxError

IS_POSIX = os.name == "posix"


def require_posix(feature: str) -> None:
    """Raises `HopejaxError` on Windows, naming the `feature` that is unavailable."""
    if not IS_POSIX:
        raise HopejaxError(
            f"{feature} requires Linux or macOS, got os.name={os.name!r}. On Windows, run hopejax "
            "in WSL 2. The penalties, optax transforms and layers also run natively on Windows."
        )


@functools.cache
def count_available_cores() -> int:
    """Returns the number of CPU cores that the affinity mask and the cgroup quota allow."""
    import loky  # Slow to import.

    return loky.cpu_count()


def limit_blas_threads() -> AbstractContextManager[Any]:
    """Returns a context in which NumPy's linear algebra uses one thread.

    OpenBLAS's threads spin-wait, which makes QR and eigh 30 times slower if a core is busy.
    """
    from threadpoolctl import threadpool_limits  # Keeps `import hopejax` fast.

    return threadpool_limits(1, user_api="blas")

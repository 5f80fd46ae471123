"""Tunes glibc's allocator to reuse a CPU step's scratch memory from one call to the next.

XLA allocates that memory for every call. By default glibc returns it to the operating system each
time, and the resulting page faults take a quarter of the step time.
"""

import ctypes
import mmap
import platform
import time
from typing import Any

import jax

from hopejax.ops.hardware import has_nvidia_gpu

# Options of `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8

_ALIGNMENT_OVERHEAD_BYTES = 96  # glibc adds this to a request for 64-byte aligned memory.
_MIN_MANAGED_BYTES = 32 << 20  # Below this, a few unused copies of the buffer are harmless.
_FREE_TIMEOUT_MS = 20

_libc: ctypes.CDLL | None = None  # Set by `keep_freed_memory`.


def keep_freed_memory() -> None:
    """Makes glibc retain freed memory instead of returning it, which speeds up CPU training.

    It limits `malloc` to one arena, and disables heap trimming and `mmap` allocations, for the
    lifetime of the process. The `hopejax` command calls it; the Python functions do not. It does
    nothing without glibc, or on a machine with an NVIDIA GPU.

    Call it before JAX's first computation, because a thread that already has an arena keeps it.

    Examples:
        >>> from hopejax import ops
        >>> ops.keep_freed_memory()  # doctest: +SKIP
    """
    global _libc
    if platform.libc_ver()[0] != "glibc" or has_nvidia_gpu():
        return
    libc = ctypes.CDLL(None)
    libc.malloc.argtypes = [ctypes.c_size_t]
    libc.malloc.restype = ctypes.c_void_p
    libc.free.argtypes = [ctypes.c_void_p]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_ARENA_MAX, 1)
    _libc = libc


class ScratchBufferManager:
    """Limits the heap growth that XLA's temporary buffer for a CPU training step causes.

    One allocation of the buffer stays resident in huge pages, and the others are released.

    glibc often cannot reuse the free chunk of an aligned allocation for the same request. It then
    grows the heap, and the retained chunks would add up to several times the buffer's size.

    Args:
        size: Size of the scratch buffer in bytes.

    Examples:
        >>> import numpy as np
        >>> from hopejax import ops
        >>> manager = ops.ScratchBufferManager(size=2**20)
        >>> manager.prepare_buffer(np.ones(3))  # Before each step, with the step's arguments.
    """

    def __init__(self, size: int) -> None:
        self._size = size + _ALIGNMENT_OVERHEAD_BYTES
        self._address = 0

    def prepare_buffer(self, arguments: Any) -> None:
        """Waits until the next step's `arguments` are ready, and trims the heap if necessary.

        The heap is trimmed if `malloc` would place the buffer far from its previous address. On an
        accelerator, this method does nothing.
        """
        if jax.default_backend() != "cpu":
            return
        jax.block_until_ready(arguments)  # Two steps must never hold their buffers at once.
        if _libc is None or self._size < _MIN_MANAGED_BYTES:
            return
        # XLA frees the previous step's buffer shortly after its results are ready.
        for _ in range(_FREE_TIMEOUT_MS):
            if abs(self._probe_address(_libc) - self._address) <= self._size / 8:
                return
            time.sleep(0.001)
        _libc.malloc_trim(0)
        self._address = self._probe_address(_libc)
        page_address = self._address - self._address % mmap.PAGESIZE
        _libc.madvise(page_address, self._size, mmap.MADV_HUGEPAGE)

    def release_buffer(self, results: Any) -> bool:
        """Waits for the last step's `results`, and returns all freed memory to the system.

        Otherwise the allocations between two steps would be resident in addition to the buffer.

        Returns:
            Whether the buffer is managed. If it is not, this method does nothing.
        """
        if _libc is None or self._size < _MIN_MANAGED_BYTES or jax.default_backend() != "cpu":
            return False
        jax.block_until_ready(results)
        time.sleep(_FREE_TIMEOUT_MS / 1000)  # XLA frees the buffer shortly afterwards.
        _libc.malloc_trim(0)
        self._address = 0
        return True

    def _probe_address(self, libc: ctypes.CDLL) -> int:
        """Returns the address at which `malloc` would allocate the buffer now."""
        address = libc.malloc(self._size) or 0
        libc.free(address)
        return address

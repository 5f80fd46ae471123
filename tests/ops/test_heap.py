import ctypes
import platform
from unittest import mock

import jax
import pytest

from hopejax import ops
from hopejax.ops import heap


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or jax.default_backend() != "cpu",
    reason="only a CPU's heap under glibc is managed",
)
@pytest.mark.parametrize(("size", "is_managed"), [(2**20, False), (2**26, True)])
def test_release_buffer_trims_the_heap_only_for_a_large_buffer(monkeypatch, size, is_managed):
    libc = mock.Mock(wraps=ctypes.CDLL(None))
    monkeypatch.setattr(heap, "_libc", libc)
    assert ops.ScratchBufferManager(size).release_buffer(()) is is_managed
    assert libc.malloc_trim.call_count == is_managed

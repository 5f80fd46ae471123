"""Shares objects and batch buffers between a process and its decoding workers."""

import functools
import itertools
import math
import mmap
import os
import pickle
import tempfile
import weakref
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from hopejax.support.system import require_posix

_MAX_REFERENCED_SLOTS = 8

_serial_numbers = itertools.count()


class SharedFile:
    """An in-memory file that is deleted when this object is garbage collected.

    Attributes:
        descriptor: The file descriptor in this process.
        path: The path by which other processes open the file.
    """

    def __init__(self) -> None:
        require_posix("Decoding images in worker processes")
        # /dev/shm has only 64 MB in a container, and a killed process would leak its files there.
        if hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("hopejax")
            self.path = f"/proc/{os.getpid()}/fd/{self.descriptor}"
        else:
            self.descriptor, self.path = tempfile.mkstemp(prefix="hopejax-")
            weakref.finalize(self, os.unlink, self.path)
        weakref.finalize(self, os.close, self.descriptor)


class ObjectHandle(NamedTuple):
    """A picklable reference to a `SharedObject`.

    Attributes:
        path: Path of the shared file.
        serial_number: A unique cache key, because the path of a closed file can be reused.
        offsets: Byte offsets that delimit the pickle and each of its out-of-band buffers.
    """

    path: str
    serial_number: int
    offsets: tuple[int, ...]


class SharedObject:
    """Pickles `value` to shared memory, where workers read its arrays without copying them.

    Attributes:
        handle: The reference to pass to `load_object`. It is valid while this object exists.
    """

    def __init__(self, value: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        pickled_value = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        self._file = SharedFile()
        with os.fdopen(self._file.descriptor, "wb", closefd=False) as file:
            offsets = [0, file.write(pickled_value)]
            for buffer in buffers:
                offsets.append(offsets[-1] + file.write(buffer.raw()))
        self.handle = ObjectHandle(self._file.path, next(_serial_numbers), tuple(offsets))


@functools.lru_cache(maxsize=4)
def load_object(handle: ObjectHandle) -> Any:
    """Returns the value that `handle` refers to. Its arrays are read-only memory maps."""
    with open(handle.path, "rb") as file:  # noqa: PTH123
        memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    segments = [memory[start:stop] for start, stop in itertools.pairwise(handle.offsets)]
    return pickle.loads(segments[0], buffers=segments[1:])


class BatchBuffers:
    """Manages a shared-memory file that is divided into slots of one batch each.

    Worker processes write images to a slot, and the main process reads them without copying.

    Args:
        batch_shape: Shape of the uint8 images in one slot.
        prefetch_count: Maximum number of slots that workers fill at the same time.

    Attributes:
        file: The shared file that contains all slots.
    """

    def __init__(self, batch_shape: tuple[int, ...], prefetch_count: int) -> None:
        self.file = SharedFile()
        self._batch_shape = batch_shape
        self._image_bytes = math.prod(batch_shape[1:])
        self._slot_bytes = math.prod(batch_shape)
        slot_count = prefetch_count + _MAX_REFERENCED_SLOTS
        os.ftruncate(self.file.descriptor, slot_count * self._slot_bytes)
        self._memory = mmap.mmap(self.file.descriptor, 0)
        # Slots are reused in LIFO order, so that the pages of most slots are never allocated.
        self._free_slots = list(range(slot_count))
        self._referenced_slots: set[int] = set()

    def acquire_slot(self) -> int:
        """Reserves a free slot and returns its index."""
        return self._free_slots.pop()

    def get_byte_offset(self, slot: int, position: int = 0) -> int:
        """Returns the byte offset in `self.file` of image number `position` in the slot `slot`."""
        return slot * self._slot_bytes + position * self._image_bytes

    def read_batch(self, slot: int) -> np.ndarray:
        """Returns the images in the slot with index `slot`.

        The slot is released when no array references its memory. If too many slots are still
        referenced, the result is a copy.
        """
        images = np.ndarray(self._batch_shape, np.uint8, self._memory, self.get_byte_offset(slot))
        # A consumer that retains its batches receives copies, so that slots remain available.
        should_copy = len(self._referenced_slots) >= _MAX_REFERENCED_SLOTS - 1
        self._referenced_slots.add(slot)
        weakref.finalize(images, self._release_slot, slot)
        return images.copy() if should_copy else images

    def _release_slot(self, slot: int) -> None:
        self._free_slots.append(slot)
        self._referenced_slots.discard(slot)

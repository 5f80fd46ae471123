"""Provides the data-parallel device mesh and the collective operations between its hosts."""

import logging
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hopejax import ops

logger = logging.getLogger("hopejax")


class DeviceMesh:
    """Represents a one-dimensional mesh of devices, over which batches are sharded.

    The broadcasts, reductions and comparisons are collective: all hosts must call them in the
    same order.

    Args:
        devices: The devices to use. By default, all devices of all hosts.

    Attributes:
        devices: The devices, sorted by host and ID.
        size: Number of devices.
        host_count: Number of hosts.
        is_leader: Whether this process is host 0, which writes all files.
        replicated_sharding: The sharding that stores a full copy on every device.
    """

    def __init__(self, devices: Sequence[Any] | None = None) -> None:
        self.devices = sorted(
            devices or jax.devices(), key=lambda device: (device.process_index, device.id)
        )
        self.size = len(self.devices)
        self.host_count = jax.process_count()
        self.is_leader = jax.process_index() == 0
        self._mesh = Mesh(np.array(self.devices), "batch")
        self.replicated_sharding = NamedSharding(self._mesh, PartitionSpec())
        self._max_fn = jax.jit(lambda flags: flags.max(0), out_shardings=self.replicated_sharding)

    def log_devices(self) -> None:
        """Logs the number of devices of each kind, and the number of hosts."""
        counts = Counter(device.device_kind for device in self.devices)
        description = ", ".join(f"{count} x {kind}" for kind, count in counts.items())
        if self.host_count > 1:
            description += f" on {self.host_count} hosts"
        logger.info("Devices: %s", description)

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        """Applies `jax.jit` to `function` with `options` and the platform's compiler options.

        The outputs are replicated unless `options` contains `out_shardings`.
        """
        options.setdefault("out_shardings", self.replicated_sharding)
        return jax.jit(function, compiler_options=ops.get_compiler_options(), **options)

    def get_batch_sharding(self, axis: int = 0) -> NamedSharding:
        """Returns the sharding that splits `axis` over all devices."""
        return NamedSharding(self._mesh, PartitionSpec(*[None] * axis, "batch"))

    def select_host_columns(self, indices: np.ndarray) -> np.ndarray:
        """Returns this host's shard of `indices` (steps, batch), split along the batch axis."""
        return np.split(indices, self.host_count, axis=1)[jax.process_index()]

    def shard(self, local_tree: Any, axis: int = 0) -> Any:
        """Concatenates the `local_tree` of all hosts into global arrays sharded along `axis`."""
        return jax.make_array_from_process_local_data(self.get_batch_sharding(axis), local_tree)

    def replicate(self, tree: Any) -> Any:
        """Copies the arrays of `tree`, which must be equal on all hosts, to every device."""
        return jax.make_array_from_process_local_data(self.replicated_sharding, tree)

    def broadcast(self, tree: Any) -> Any:
        """Broadcasts `tree` from host 0, and returns a bitwise identical copy on every host.

        All hosts must pass a `tree` with the same structure, shapes and dtypes.
        """
        if self.host_count == 1:
            return tree
        leaves, structure = jax.tree.flatten(jax.tree.map(np.asarray, tree))
        buffers = [leaf.reshape(-1).view(np.uint8) for leaf in leaves]
        buffers = multihost_utils.broadcast_one_to_all(buffers)
        received_leaves = [
            np.asarray(buffer, np.uint8).view(leaf.dtype).reshape(leaf.shape)
            for buffer, leaf in zip(buffers, leaves, strict=True)
        ]
        return jax.tree.unflatten(structure, received_leaves)

    def broadcast_strings(self, strings: Sequence[str]) -> list[str]:
        """Returns host 0's `strings`. All hosts must pass the same number of strings."""
        encoded = np.array([string.encode() for string in strings], np.bytes_)
        width = int(self.broadcast(np.int32(max(1, encoded.itemsize))))
        return [value.decode() for value in self.broadcast(encoded.astype(f"S{width}"))]

    def is_equal_across_hosts(self, value: Any) -> bool:
        """Returns whether `value` is equal on all hosts, by comparing checksums of its repr."""
        checksum = np.uint32(zlib.crc32(ascii(value).encode()))
        return not self.reduce_any(bool(self.broadcast(checksum) != checksum))

    def reduce_any(self, flag: bool) -> bool:
        """Returns whether `flag` is true on any host."""
        return bool(np.asarray(self.reduce_any_async(flag))[0])

    def reduce_any_async(self, *flags: bool) -> Any:
        """Starts a logical OR reduction of each of `flags` across all hosts, without blocking.

        Returns:
            An array or tuple with one entry per flag. Reading it blocks until the result is ready.
        """
        if self.host_count == 1:
            return flags
        local_flags = np.tile(np.array(flags, np.int32), (jax.local_device_count(), 1))
        return self._max_fn(self.shard(local_flags))

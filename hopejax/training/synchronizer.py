"""Keeps one computation in flight, and makes all hosts stop and save at the same step."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from hopejax.training.distributed import DeviceMesh
from hopejax.training.stopping import StopRequestedError, StopSignal, create_divergence_error


def validate_finite_loss(loss: jax.Array, step: int) -> None:
    """Blocks on `loss`, and raises a `DivergenceError` for `step` if it is NaN or infinite."""
    if not math.isfinite(loss):
        raise create_divergence_error("the training loss", step)


class _PendingCall(NamedTuple):
    """Holds a computation that has been dispatched but not yet awaited.

    Attributes:
        result: The computation's output.
        requests: The stop flag and the save flag at dispatch time, each ORed over all hosts.
        is_train_step: Whether `result` is a training loss.
    """

    result: Any
    requests: Any
    is_train_step: bool


class HostSynchronizer:
    """Blocks on asynchronous computations, and shares stop and save requests between hosts.

    Each call of `sync_hosts` starts a reduction of the hosts' stop and save flags, and acts on the
    reduction that the previous call started. All hosts must therefore call the methods in the same
    order.

    Args:
        mesh: The device mesh.
        stop_signal: This host's cancellation token.
        should_save_fn: Returns whether this host requests a checkpoint.
    """

    def __init__(
        self, mesh: DeviceMesh, stop_signal: StopSignal, should_save_fn: Callable[[], bool]
    ) -> None:
        self._mesh = mesh
        self._stop_signal = stop_signal
        self._should_save_fn = should_save_fn
        self._pending_call: _PendingCall | None = None

    def sync_hosts(self, result: Any, step: int | None = None) -> bool:
        """Blocks until the previous call's `result` is ready, and polls the stop and save flags.

        The current `result` is not awaited, so the devices stay busy.

        Args:
            result: Output of the computation that was just dispatched.
            step: Number of dispatched steps if `result` is a training loss, and otherwise None.

        Returns:
            Whether a checkpoint is due.

        Raises:
            DivergenceError: If `result` is a training loss and the previous one is not finite.
            StopRequestedError: If the stop signal of any host is set.
        """
        should_save = self._should_save_fn()
        requests = self._mesh.reduce_any_async(self._stop_signal.is_set(), should_save)
        previous_call = self._pending_call
        self._pending_call = _PendingCall(result, requests, is_train_step=step is not None)
        if previous_call is None:
            return False
        jax.block_until_ready((previous_call.result, previous_call.requests))
        if step is not None and previous_call.is_train_step:
            validate_finite_loss(previous_call.result, step)
        if self._mesh.host_count == 1:
            should_stop = self._stop_signal.is_set()
        else:  # The local flags are more recent, but may differ between the hosts.
            should_stop, should_save = np.asarray(previous_call.requests)
        if should_stop:
            raise StopRequestedError
        return bool(should_save)

    def clear_requests(self) -> None:
        """Discards the pending stop and save flags, so that one request cannot cause two saves."""
        if self._mesh.host_count > 1:
            self._pending_call = None

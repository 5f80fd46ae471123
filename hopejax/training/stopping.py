"""Defines the errors and the signal handling that end a training run early."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from hopejax.errors import HopejaxError


class Interrupted(HopejaxError):
    """Raised when SIGINT or SIGTERM stops a training run, after a checkpoint is saved.

    Args:
        step: Number of completed steps. It is 0 if the run stopped before it trained, and None if
            a sweep stopped between two runs.
        signal_number: The signal that was received.

    Attributes:
        exit_status: The shell's exit status for that signal, 128 + `signal_number`.

    Examples:
        >>> import signal
        >>> Interrupted(1000, signal.SIGTERM).exit_status
        143
    """

    def __init__(self, step: int | None, signal_number: int) -> None:
        positions = {None: "between runs", 0: "before training"}
        position = positions.get(step, f"at step {step} and saved a checkpoint")
        super().__init__(f"Stopped {position}. Rerun the same command to resume.")
        self.exit_status = 128 + signal_number
        self._init_args = (step, signal_number)

    def __reduce__(self) -> tuple:
        return Interrupted, self._init_args


class StopRequestedError(Exception):
    """Raised on all hosts after a stop request, so that they save a checkpoint and exit."""


class DivergenceError(HopejaxError):
    """Raised when the loss or the weights become NaN or infinite during training."""


def create_divergence_error(quantity: str, step: int) -> DivergenceError:
    """Creates a `DivergenceError` stating that `quantity` is NaN or infinite at `step`.

    `quantity` is the name to print, such as "the test loss" or the path of a parameter.
    """
    return DivergenceError(
        f"Training diverged: {quantity} must be finite, got NaN or infinity by step {step}. "
        "Earlier checkpoints are kept. Try a lower learning rate or config.beta, in a new "
        "workdir."
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether `error` is a `MemoryError` or XLA's RESOURCE_EXHAUSTED error."""
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


class StopSignal:
    """A cancellation token for a training run.

    When the token is set, the training loop saves a checkpoint and raises `Interrupted`.

    `handle_stop_signals` yields a token that SIGINT and SIGTERM set. Other code can create a token
    and call `set`, e.g. to forward a signal to a worker process or to stop sibling threads after
    an error. `run_training` polls `is_set` between steps. Threads can share a token, and it takes
    no lock, so signal handlers can use it too.

    Examples:
        >>> stop_signal = StopSignal()
        >>> stop_signal.is_set()
        False
        >>> stop_signal.set(signal.SIGINT)
        >>> stop_signal.is_set(), Interrupted(1000, stop_signal.signal_number).exit_status
        (True, 130)
    """

    def __init__(self) -> None:
        self._signal_numbers: list[int] = []

    @property
    def signal_number(self) -> int:
        """Returns the signal number of the first `set` call.

        It is SIGTERM if the token is not set, e.g. because another host received the signal.
        """
        return self._signal_numbers[0] if self._signal_numbers else signal.SIGTERM

    def set(self, signal_number: int = signal.SIGTERM) -> None:
        """Sets the token, and records `signal_number` as the cause of the stop request."""
        self._signal_numbers.append(signal_number)

    def is_set(self) -> bool:
        """Returns whether a stop was requested."""
        return bool(self._signal_numbers)


@contextlib.contextmanager
def handle_stop_signals() -> Iterator[StopSignal]:
    """Installs SIGINT and SIGTERM handlers for the duration of the context.

    A second SIGINT raises `KeyboardInterrupt` immediately. Only the main thread can install
    handlers, so in any other thread the token is yielded without them.

    Yields:
        The token that the handlers set.
    """
    stop_signal = StopSignal()
    has_received_sigint = False

    def handle_signal(signal_number: int, _frame: FrameType | None) -> None:
        nonlocal has_received_sigint
        if signal_number == signal.SIGINT:
            if has_received_sigint:
                raise KeyboardInterrupt
            has_received_sigint = True
        stop_signal.set(signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGTERM, signal.SIGINT) if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, handle_signal) for number in signal_numbers}
    try:
        yield stop_signal
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

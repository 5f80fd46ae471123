"""Timing and table output that the benchmarks share."""

import time
from collections.abc import Callable

import jax


def time_call(function: Callable[..., object], *arguments: object) -> float:
    """Returns the seconds until the result of `function(*arguments)` is ready."""
    start_time = time.perf_counter()
    jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start_time


def wait_for_idle_threads() -> None:
    """Sleeps while the previous implementation's thread pool still spin-waits."""
    time.sleep(0.05)


def print_row(*cells: object) -> None:
    """Prints `cells` as a row of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*cells: str) -> None:
    """Starts a Markdown table whose column titles are `cells`."""
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))

"""Selects evenly spaced items of a sequence."""

from collections.abc import Sequence


def sample_evenly[T](items: Sequence[T], max_count: int | None) -> list[T]:
    """Returns at most `max_count` >= 2 evenly spaced `items`, including the first and the last.

    If `max_count` is None, it returns all of them.
    """
    if max_count is None or len(items) <= max_count:
        return list(items)
    return [items[index * (len(items) - 1) // (max_count - 1)] for index in range(max_count)]

"""Indexes the records of a dataset's shards in parallel threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

# Indexing takes one small read per record, so it is bound by I/O latency on a cold or remote disk.
INDEX_THREAD_COUNT = 16


def index_shards[Shard, Index](
    index_fn: Callable[[Shard], Index],
    shards: Sequence[Shard],
    thread_count: int = INDEX_THREAD_COUNT,
) -> list[Index]:
    """Returns `index_fn(shard)` for each of `shards`, computed in `thread_count` threads.

    It shows a progress bar if that takes more than 2 seconds.
    """
    with ThreadPoolExecutor(thread_count) as pool:
        progress_bar = tqdm(
            pool.map(index_fn, shards),
            desc="Indexing",
            total=len(shards),
            unit="shard",
            delay=2,
            leave=False,
            disable=None,
        )
        return list(progress_bar)

"""Tests crash handling, memory use and the lifetime of the worker processes."""

import errno
import itertools
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
from loky.backend.synchronize import SemLock

from hopejax.data import StreamedSplit
from hopejax.data.decoding.preprocess import Preprocessor
from hopejax.data.loader import workers
from hopejax.errors import HopejaxError
from tests.helpers.datasets import create_class_files, write_files
from tests.helpers.paths import REPOSITORY_ROOT

pytestmark = pytest.mark.slow

INDICES = np.arange(100_000).reshape(-1, 20)


@dataclass
class IndexSource:
    """Fills each image with its index. A read can also create a marker file or send a signal."""

    marker_directory: Path | None = None
    signal_index: int | None = None
    signal_number: int = 0
    labels = None

    def __len__(self):
        return 100_000

    def read_record(self, index):
        if self.marker_directory:
            (self.marker_directory / str(index)).touch()
        if index == self.signal_index:
            os.kill(os.getpid(), self.signal_number)
        return np.full((4, 4, 3), index % 256, np.uint8), index

    def describe_record(self, index):
        return f"record {index}"


def read_batches(source, steps):
    return StreamedSplit(source, Preprocessor((4, 4, 3))).batches(INDICES[:steps], workers=2)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSEGV])
def test_decode_batches_worker_crash_raises_and_restarts_pool(signal_number):
    with pytest.raises(HopejaxError, match=r"worker process terminated.*record \d+"):
        list(read_batches(IndexSource(signal_index=205, signal_number=signal_number), 30))
    assert len(list(read_batches(IndexSource(), 30))) == 30


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_workers_termination_signal_is_ignored(signal_number):
    assert (
        len(list(read_batches(IndexSource(signal_index=45, signal_number=signal_number), 5))) == 5
    )


def test_decode_batches_prefetch_is_bounded_and_stops_on_close(tmp_path):
    batches = read_batches(IndexSource(tmp_path), 5000)
    next(batches)
    batches.close()
    assert 20 <= len(list(tmp_path.iterdir())) <= 6 * 20


def test_decode_batches_retained_view_is_not_overwritten():
    process = psutil.Process()
    list(read_batches(IndexSource(), 1))
    initial_descriptor_count = process.num_fds()
    batches = itertools.islice(read_batches(IndexSource(), 600), 0, None, 3)
    views = [batch.images[3, 0] for batch in batches]
    assert [view[0, 0] for view in views] == (INDICES[:600:3, 3] % 256).tolist()
    assert process.num_fds() <= initial_descriptor_count + 3


SCRIPT_HEADER = """
import multiprocessing, os, signal, sys, numpy as np, psutil
from hopejax.data import open_dataset
def print_labels():
    train = open_dataset(sys.argv[1], resize_size=40).train
    print(next(train.batches(np.array([[0, 4]]))).labels, flush=True)
"""


def run_script(tmp_path, script_body):
    (tmp_path / "script.py").write_text(SCRIPT_HEADER + script_body)
    command = [
        sys.executable,
        tmp_path / "script.py",
        write_files(tmp_path / "a", create_class_files()),
    ]
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
    # This returns only after all processes, including the workers, have closed the pipes.
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)


def test_workers_in_script_without_main_guard_exit_with_killed_parent(tmp_path):
    script_body = """
print_labels()
children = psutil.Process().children()
print(any("jaxlib" in mapping.path for child in children for mapping in child.memory_maps()))
sys.stdout.flush()
os.kill(os.getpid(), signal.SIGKILL)
"""
    assert run_script(tmp_path, script_body).stdout == "[0 1]\nFalse\n"


def test_workers_in_multiprocessing_child_allow_reading_and_exit(tmp_path):
    script_body = """
print_labels()
for daemon in (False, True):
    child = multiprocessing.get_context("fork").Process(target=print_labels, daemon=daemon)
    child.start()
    child.join()
"""
    assert run_script(tmp_path, script_body).stdout == "[0 1]\n" * 3


@pytest.mark.parametrize("free_semaphores", [0, 7], ids=["full", "nearly full"])
def test_workers_full_shm_gives_clear_error_and_recovers(monkeypatch, free_semaphores):
    workers.shut_down_workers()
    create_semaphore = SemLock.__init__
    counter = itertools.count()

    def create_limited_semaphore(*args, **kwargs):
        if next(counter) >= free_semaphores:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        create_semaphore(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(SemLock, "__init__", create_limited_semaphore)
        with pytest.raises(HopejaxError, match=r"/dev/shm.*No space left.*workers=0"):
            workers.get_parallel_map(2)
    assert list(workers.get_parallel_map(2)(abs, [-1, -2])) == [1, 2]

"""Tests locks on a file system without flock, such as some Lustre mounts."""

import errno
import fcntl
import re

import filelock
import numpy as np
import pytest

from hopejax.data import cache
from hopejax.errors import HopejaxError
from hopejax.runs.checkpointer import Checkpointer
from hopejax.runs.directory import RunDirectory
from hopejax.support import locks
from hopejax.training.distributed import DeviceMesh
from hopejax.training.setup import TrainingSetup
from tests.helpers.runs import create_tiny_config, create_tiny_dataset, lock_run_directory

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def unsupported_flock(request, monkeypatch):
    error_number = getattr(request, "param", errno.ENOSYS)

    def raise_unsupported_error(*_):
        raise OSError(error_number, "flock is not supported")

    monkeypatch.setattr(fcntl, "flock", raise_unsupported_error)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 1.5)


def write_stale_lease(path):
    lease = path.with_name(f"{path.name}.lease")
    with locks.acquire_file_lock(path, wait=False):
        marker = lease.read_text()
    remote_marker, count = re.subn(r"(?m)^host=.*", "host=another-node", marker)
    assert count == 1
    lease.write_text(remote_marker)


@pytest.mark.parametrize("unsupported_flock", [errno.ENOSYS, errno.ENOLCK], indirect=True)
def test_acquire_file_lock_held_lease_times_out(tmp_path):
    with locks.acquire_file_lock(tmp_path / "a", wait=False) as lock_lost:
        with pytest.raises(filelock.Timeout), locks.acquire_file_lock(tmp_path / "a", wait=False):
            pass
        assert not lock_lost.is_set()


def test_run_directory_lock_with_stale_lease_is_acquired(tmp_path):
    write_stale_lease(tmp_path / ".lock")
    with lock_run_directory(tmp_path, create_tiny_config()):
        assert (tmp_path / "config.json").exists()


def test_data_cache_with_stale_lease_builds_entry(tmp_path):
    path = cache.get_cache_path("test", [tmp_path])
    path.parent.mkdir(parents=True, exist_ok=True)
    write_stale_lease(path.with_name(f"{path.name}.lock"))
    assert cache.load_or_build_arrays("test", [tmp_path], lambda: {"a": np.ones(1)})["a"] == 1


def test_checkpoint_save_after_losing_lease_raises(tmp_path):
    run_directory = RunDirectory(tmp_path)
    setup = TrainingSetup.create(create_tiny_config(), create_tiny_dataset(), DeviceMesh())
    with run_directory.acquire_training_lock(setup.metadata, setup.dataset, setup.start):
        (tmp_path / ".lock.lease").unlink()
        assert run_directory._lock_lost.wait(60)
        with pytest.raises(HopejaxError, match="taken over"):
            Checkpointer(run_directory, 0).save(1, None, 0.0)

import math
from types import SimpleNamespace

import pytest

from hopejax.training.distributed import DeviceMesh
from hopejax.training.stopping import DivergenceError, StopRequestedError, StopSignal
from hopejax.training.synchronizer import HostSynchronizer


def create_two_host_mesh():
    """Returns a stub mesh whose other host never requests anything."""
    mesh = DeviceMesh()
    mesh.host_count = 2
    mesh.reduce_any_async = lambda *flags: flags
    return mesh


def test_sync_hosts_nan_loss_raises_one_call_later():
    synchronizer = HostSynchronizer(DeviceMesh(), StopSignal(), lambda: False)
    synchronizer.sync_hosts(math.nan, step=1)
    with pytest.raises(DivergenceError, match="by step 2"):
        synchronizer.sync_hosts(0.0, step=2)


@pytest.mark.parametrize(("create_mesh", "delay"), [(DeviceMesh, 0), (create_two_host_mesh, 1)])
def test_sync_hosts_stop_signal_raises_once_all_hosts_know_it(create_mesh, delay):
    stop_signal = StopSignal()
    synchronizer = HostSynchronizer(create_mesh(), stop_signal, lambda: False)
    synchronizer.sync_hosts(0.0)
    stop_signal.set()
    for _ in range(delay):
        synchronizer.sync_hosts(0.0)
    with pytest.raises(StopRequestedError):
        synchronizer.sync_hosts(0.0)


def test_clear_requests_on_two_hosts_prevents_duplicate_save():
    policy = SimpleNamespace(is_due=True)
    synchronizer = HostSynchronizer(create_two_host_mesh(), StopSignal(), lambda: policy.is_due)
    assert not synchronizer.sync_hosts(0.0)
    assert synchronizer.sync_hosts(0.0)
    policy.is_due = False
    synchronizer.clear_requests()
    assert not synchronizer.sync_hosts(0.0)

"""Multi-host initialization. No test opens a connection."""

from unittest import mock

import pytest

from hopejax.training.distributed import DeviceMesh
from tests.helpers.hosts import (
    SRUN_ENVIRONMENT,
    connect_hosts_in_environment,
    patch_distributed_initialize,
)


@pytest.fixture(autouse=True)
def initialize_mock(monkeypatch):
    return patch_distributed_initialize(monkeypatch)


@pytest.mark.parametrize("environment", [{}, {"SLURM_NTASKS": "4"}, {"SLURM_STEP_NUM_TASKS": "1"}])
def test_connect_hosts_single_task_does_not_initialize(initialize_mock, environment):
    connect_hosts_in_environment(environment)
    initialize_mock.assert_not_called()


def test_connect_hosts_loopback_flags_override_slurm_and_bind_to_loopback(initialize_mock):
    connect_hosts_in_environment(SRUN_ENVIRONMENT, "127.0.0.1:4000", 2, 1)
    assert initialize_mock.call_args.args == ("127.0.0.1:4000", 2, 1)
    assert initialize_mock.call_args.kwargs["cluster_detection_method"] == "deactivate"
    assert initialize_mock.call_args.kwargs["coordinator_bind_address"] == "127.0.0.1:4000"


def test_connect_hosts_several_tasks_runs_first_collective_immediately(monkeypatch):
    """A later first collective could time out while one host opens its dataset."""
    collective_mock = mock.Mock()
    monkeypatch.setattr(DeviceMesh, "is_equal_across_hosts", collective_mock)
    connect_hosts_in_environment(SRUN_ENVIRONMENT)
    collective_mock.assert_called_once()

"""Slurm's task counts and GPU assignment, as `connect_hosts` passes them to a mock of JAX."""

import os

import pytest

from hopejax.errors import HopejaxError
from hopejax.ops import hardware
from tests.helpers.hosts import (
    SRUN_ENVIRONMENT,
    connect_hosts_in_environment,
    patch_distributed_initialize,
)

SINGLE_TASK_NODE = {"SLURM_NODEID": "0", "SLURM_LOCALID": "0"}


@pytest.fixture(autouse=True)
def initialize_mock(monkeypatch):
    return patch_distributed_initialize(monkeypatch)


@pytest.mark.parametrize(
    ("has_terminal", "task_pid", "should_connect"),
    [(True, 1, False), (False, 1, True), (True, os.getpid(), True)],
    ids=["child of srun's shell", "nested srun", "srun --pty hopejax"],
)
def test_get_task_count_interactive_srun_counts_only_launched_tasks(
    initialize_mock, monkeypatch, has_terminal, task_pid, should_connect
):
    monkeypatch.setattr(os, "ctermid", lambda: os.devnull if has_terminal else "")
    pty_variables = {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(task_pid)}
    connect_hosts_in_environment(SRUN_ENVIRONMENT | pty_variables)
    assert initialize_mock.called == should_connect


@pytest.mark.parametrize(
    ("variables", "expected_ids"),
    [
        (SINGLE_TASK_NODE | {"CUDA_VISIBLE_DEVICES": "2,3,5"}, [0, 1, 2]),
        (SINGLE_TASK_NODE | {"ROCR_VISIBLE_DEVICES": "2,3"}, [0, 1]),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, [1]),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GPUS_ON_NODE": "4"}, [2, 3]),
        ({"SLURM_GPUS_ON_NODE": "4"}, [2, 3]),
        ({"ROCR_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_ON_NODE": "4"}, [0, 1]),
        ({}, None),
    ],
)
def test_get_local_device_ids_visible_gpus_are_partitioned_among_tasks(
    initialize_mock, monkeypatch, tmp_path, variables, expected_ids
):
    monkeypatch.setattr(hardware, "NVIDIA_DEVICE", tmp_path / "missing")
    connect_hosts_in_environment(SRUN_ENVIRONMENT | variables)
    assert initialize_mock.call_args.args == (None, None, None)
    assert initialize_mock.call_args.kwargs["cluster_detection_method"] == "slurm"
    assert initialize_mock.call_args.kwargs["local_device_ids"] == expected_ids


def test_get_local_device_ids_isolated_nvidia_gpus_raises(initialize_mock, monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "NVIDIA_DEVICE", tmp_path)
    environment = SRUN_ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_ON_NODE": "2"}
    with pytest.raises(HopejaxError, match="--gpu-bind=none"):
        connect_hosts_in_environment(environment)
    initialize_mock.assert_not_called()
    for exemption in (SINGLE_TASK_NODE, {"NCCL_P2P_DISABLE": "1"}):
        connect_hosts_in_environment(environment | exemption)
        assert initialize_mock.call_args.kwargs["local_device_ids"] == [0]

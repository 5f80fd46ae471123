"""A mock of multi-host initialization, which opens no connection."""

import os
from unittest import mock

import jax

from hopejax.training import hosts

# The second of two tasks on the last of four nodes. The first node has a single task.
SRUN_ENVIRONMENT = {
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_TASKS_PER_NODE": "1,2(x3)",
    "SLURM_NODEID": "3",
    "SLURM_LOCALID": "1",
}


def patch_distributed_initialize(monkeypatch):
    """Replaces `jax.distributed.initialize` with a mock, and clears any Slurm job's variables."""
    for name in list(os.environ):
        if "SLURM" in name or "VISIBLE_DEVICES" in name:
            monkeypatch.delenv(name)
    initialize_mock = mock.create_autospec(jax.distributed.initialize)
    monkeypatch.setattr(jax.distributed, "initialize", initialize_mock)
    return initialize_mock


def connect_hosts_in_environment(environment, *arguments):
    with mock.patch.dict(os.environ, environment):
        hosts.connect_hosts(*arguments)

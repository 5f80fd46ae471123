"""Queries this machine's devices, cores and memory."""

import contextlib
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from hopejax.support.system import count_available_cores

NVIDIA_DEVICE = Path("/dev/nvidiactl")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def has_nvidia_gpu() -> bool:
    """Returns whether this machine has an NVIDIA GPU, even one that JAX cannot use."""
    # Querying JAX would initialize its backend and start its threads.
    return NVIDIA_DEVICE.exists()


def describe_hardware(
    device: Any, devices_per_run: int, runs_per_device: int, concurrent_runs: int
) -> str:
    """Describes the hardware that one training run uses.

    Args:
        device: One of the run's JAX devices.
        devices_per_run: Number of accelerators of each run.
        runs_per_device: Number of runs that share each accelerator.
        concurrent_runs: Total number of concurrent runs, which share the cores of a CPU.

    Returns:
        A string such as "4 x NVIDIA H100", "1/3 x NVIDIA H100" or "2 cores of AMD EPYC".
    """
    if device.platform != "cpu":
        amount = f"1/{runs_per_device}" if runs_per_device > 1 else devices_per_run
        return f"{amount} x {device.device_kind}"
    fraction = f"1/{concurrent_runs} x " if concurrent_runs > 1 else ""
    num_cores = count_available_cores()
    unit = "cores" if num_cores > 1 else "core"
    return f"{fraction}{num_cores} {unit} of {_get_cpu_model_name()}"


def _get_cpu_model_name() -> str:
    cpu_info = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    match = re.search(r"model name\s*: (.+)", cpu_info)
    return match[1] if match else platform.machine()


def can_partition_cores() -> bool:
    """Returns whether the OS is Linux and JAX's only device is a CPU.

    Only then can the cores be divided among processes by CPU affinity.
    """
    is_single_cpu = jax.device_count() == 1 and jax.default_backend() == "cpu"
    return is_single_cpu and platform.system() == "Linux"


def partition_cores(num_processes: int) -> list[list[int]]:
    """Divides the available CPU cores among `num_processes` processes, round-robin.

    Returns:
        A list of core ids for each process. It is empty if `num_processes` is below 2, if the
        platform is not Linux, or if JAX's devices are not a single CPU.
    """
    if num_processes < 2 or not can_partition_cores():
        return []
    cores = sorted(os.sched_getaffinity(0))
    return [cores[index % len(cores) :: num_processes] for index in range(num_processes)]


def get_host_memory_bytes() -> int:
    """Returns the minimum of the physical memory and this process's cgroup limits, in bytes."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _list_memory_limit_files():
        with contextlib.suppress(OSError, ValueError):  # The file is absent, or contains "max".
            limits.append(int(path.read_text()))
    return min(limits)


def _list_memory_limit_files() -> Iterator[Path]:
    """Yields the memory limit file of this process's cgroup and of each ancestor cgroup.

    Slurm sets the limit on the job's cgroup, an ancestor of the task's. A container may mount its
    cgroup as the root.
    """
    lines = _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else []
    for line in lines:
        _, controllers, cgroup_path = line.split(":", 2)
        if not controllers:  # cgroup v2
            root = _CGROUP_ROOT
            file_name = "memory.max"
        elif "memory" in controllers.split(","):
            root = _CGROUP_ROOT / "memory"
            file_name = "memory.limit_in_bytes"
        else:
            continue
        cgroup = Path(cgroup_path.lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            yield root / directory / file_name


def get_peak_memory_bytes(device: Any, scratch_bytes: int) -> int:
    """Returns the peak memory use of training on `device`.

    Args:
        device: A JAX device that holds the training state.
        scratch_bytes: Size of XLA's temporary buffer for the compiled training step.

    Returns:
        For a GPU, the bytes in use plus `scratch_bytes`. For a CPU, the process's peak RSS.
    """
    memory_stats = device.memory_stats()
    if memory_stats:
        # The allocator's peak comes from autotuning, which allocates all available memory.
        return memory_stats["bytes_in_use"] + scratch_bytes
    import resource  # Unix only, and the layers import this module.

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit

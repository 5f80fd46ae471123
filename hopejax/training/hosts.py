"""Initialization of multi-host training, from command-line flags or from Slurm."""

import logging
from typing import Any

import jax

from hopejax import ops
from hopejax.errors import HopejaxError
from hopejax.ops.cuda import validate_gpu_setup
from hopejax.training import slurm
from hopejax.training.distributed import DeviceMesh

_HEARTBEAT_TIMEOUT_SECONDS = 60
_LOOPBACK_PREFIXES = ("127.", "localhost:", "[::1]")

logger = logging.getLogger("hopejax")


def connect_hosts(
    coordinator: str | None = None, host_count: int | None = None, host_index: int | None = None
) -> None:
    """Initializes `jax.distributed` from the arguments, or from Slurm's environment variables.

    It does nothing if all arguments are None and srun did not start several tasks. Its error
    messages name the command-line flags that correspond to the arguments.

    Args:
        coordinator: Value of --coordinator, the address of host 0 as "HOST:PORT".
        host_count: Value of --hosts, the number of hosts.
        host_index: Value of --host-index, the zero-based index of this host.

    Raises:
        HopejaxError: If an argument is invalid, if only some are given outside Slurm, or if a GPU
            is unusable.
    """
    is_slurm_step = slurm.get_task_count() != 1
    if coordinator is None and host_count is None and host_index is None and not is_slurm_step:
        return
    if coordinator is not None:
        _validate_coordinator(coordinator)

    options: dict[str, Any] = {}
    if coordinator is not None and host_count is not None and host_index is not None:
        if not 0 <= host_index < host_count:
            raise HopejaxError(
                f"--host-index must be in [0, {host_count}) for --hosts={host_count}, "
                f"got {host_index}."
            )
        detection_method = "deactivate"
    elif is_slurm_step:
        detection_method = "slurm"
        options["local_device_ids"] = slurm.get_local_device_ids()
    else:
        raise HopejaxError(
            "--coordinator, --hosts and --host-index must be given together, got "
            f"--coordinator={coordinator}, --hosts={host_count} and --host-index={host_index}."
        )
    if coordinator and coordinator.startswith(_LOOPBACK_PREFIXES):
        options["coordinator_bind_address"] = coordinator  # The default is every interface.

    # The preemption service would replace the SIGTERM handler.
    jax.config.update("jax_enable_preemption_service", False)
    logger.info("Connecting to the other hosts, with a timeout of 5 minutes.")
    jax.distributed.initialize(
        coordinator,
        host_count,
        host_index,
        cluster_detection_method=detection_method,
        heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
        **options,
    )
    if detection_method == "slurm" and slurm.get_node_task_count() == 1:
        for platform in ("cuda", "rocm"):  # If Slurm lists no GPUs, JAX selects only the first.
            jax.config.update(f"jax_{platform}_visible_devices", "all")
    validate_gpu_setup()  # The backend starts here, and would fail without naming the fix.
    if ops.get_platform_config().autotunes_kernels:
        # Autotuning of GPU kernels is sharded across hosts, so a host with a cache miss would
        # wait for a host with a cache hit.
        jax.config.update("jax_enable_compilation_cache", False)
    # The first collective opens the connections, with a timeout of only 30 seconds on a CPU. It
    # runs now, while the hosts are synchronized, instead of after each has opened the dataset.
    DeviceMesh().is_equal_across_hosts(None)


def _validate_coordinator(coordinator: str) -> None:
    hostname, _, port = coordinator.rpartition(":")
    if not (hostname and port.isdecimal() and 0 < int(port) < 2**16):
        raise HopejaxError(
            f"--coordinator must be HOST:PORT with PORT in [1, 65535], got {coordinator!r}."
        )

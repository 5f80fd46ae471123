"""The task counts and the GPU assignment in Slurm's environment variables."""

import os
import re

from hopejax.errors import HopejaxError
from hopejax.ops.hardware import has_nvidia_gpu


def get_task_count() -> int:
    """Returns the number of processes that srun started for this command, or 1 without srun."""
    if "SLURM_PTY_PORT" in os.environ and _is_child_of_interactive_shell():
        return 1  # Under `srun -n4 --pty bash`, only the first task receives the terminal's input.
    # sbatch sets SLURM_NTASKS even for a single process. Only srun sets the actual task count.
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))


def _is_child_of_interactive_shell() -> bool:
    # The tasks of a nested srun inherit the shell's variables, but not its controlling terminal.
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return os.environ.get("SLURM_TASK_PID") != str(os.getpid())


def get_node_task_count() -> int:
    """Returns the number of tasks that srun started on this node."""
    # The counts of all nodes are run-length encoded: "4(x2),3" means 4, 4 and 3.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    task_counts = []
    for task_count, node_count in groups:
        task_counts += [int(task_count)] * int(node_count or 1)
    return task_counts[int(os.environ["SLURM_NODEID"])]


def get_local_device_ids() -> list[int] | None:
    """Returns the indices of the visible GPUs that this Slurm task should use.

    Returns None if Slurm's environment variables list no GPU.

    Raises:
        HopejaxError: If the NVIDIA GPUs of the node's other tasks are not visible to this task.
    """
    visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    node_gpu_count = int(os.environ.get("SLURM_GPUS_ON_NODE", "0"))
    task_count = get_node_task_count()
    # With --gpu-bind=none, both variables for visible devices may be unset.
    visible_count = len(visible_ids.split(",")) if visible_ids else node_gpu_count
    if not visible_count:
        return None
    if task_count == 1:
        return list(range(visible_count))

    are_all_gpus_visible = visible_count >= max(task_count, node_gpu_count)
    if are_all_gpus_visible:
        gpus_per_task = visible_count // task_count
        first_id = int(os.environ["SLURM_LOCALID"]) * gpus_per_task
        return list(range(first_id, first_id + gpus_per_task))
    if has_nvidia_gpu() and os.environ.get("NCCL_P2P_DISABLE") != "1":
        raise HopejaxError(
            "NCCL requires all of a node's GPUs to be visible to every task, got "
            f"{visible_count} visible to each of {task_count} tasks. Pass --gpu-bind=none to "
            "srun, or run one task per node."
        )
    return list(range(visible_count))

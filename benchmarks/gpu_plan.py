"""Compiles one step of the trainer for H100s, and prints the work of each GPU.

    python benchmarks/gpu_plan.py imagenet_vgg16_hope --devices=8 --config.batch_size=256

It needs `pip install ".[cuda12]"`, but no GPU. The results are counts, not times.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

import jax
import numpy as np
from hlo_counts import list_launches
from jax.experimental import topologies
from ml_collections import ConfigDict

from hopejax import ops
from hopejax.commands import dispatch
from hopejax.config import load_config
from hopejax.data import ArraySplit, Dataset
from hopejax.errors import HopejaxError
from hopejax.factory import resolve_network
from hopejax.training.distributed import DeviceMesh
from hopejax.training.setup import TrainingSetup
from hopejax.training.train_step import TrainStep

H100 = """
platform_name: "CUDA"
runtime_version { major: 12 minor: 9 }
dnn_version_info { major: 9 minor: 22 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 85049802752  memory_bandwidth: 3352320000000
}
"""
NO_AUTOTUNING = {"xla_gpu_autotune_level": 0}  # Autotuning requires a GPU.
# Class count and training image count. The latter enters the program through the schedules.
DATASET_SIZES = {"imagenet2012": (1000, 1_281_167), "cifar100": (100, 50_000)}


def create_dummy_dataset(config: ConfigDict, classes: int | None) -> Dataset:
    default_classes, count = DATASET_SIZES.get(config.dataset, (10, 50_000))
    shape = (config.image_size, config.image_size, 3)
    split = ArraySplit(np.broadcast_to(np.uint8(0), (count, *shape)), np.zeros(count, np.int32))
    return Dataset(split, split, tuple(map(str, range(classes or default_classes))), shape, (), "")


def create_h100_devices(count: int) -> list[jax.Device]:
    """Returns `count` devices that programs can be compiled for, but cannot run on."""
    try:
        topology = topologies.get_topology_desc(
            "h100", "cuda", target_config=H100, topology=f"1x1x{count}"
        )
    except (RuntimeError, NotImplementedError) as error:
        raise HopejaxError('JAX has no CUDA plugin. Run pip install ".[cuda12]".') from error
    return topology.devices


def compile_train_step(
    config: ConfigDict, dataset: Dataset, devices: int, steps: int
) -> tuple[TrainStep, jax.stages.Compiled]:
    h100_devices = create_h100_devices(devices)
    with ops.use_target_platform("gpu"):
        config, network = resolve_network(config, None)
        train_step = TrainStep(
            TrainingSetup.create(config, dataset, DeviceMesh(h100_devices), network)
        )
        return train_step, train_step.lower(steps).compile(NO_AUTOTUNING)


def print_counts(program: str, top: int) -> None:
    launches = list_launches(program)
    kernels = [launch for launch in launches if not launch.is_collective]
    collective_bytes = [max(x.read_bytes, x.written_bytes) for x in launches if x.is_collective]
    counts = Counter(kernel.kind for kernel in kernels)
    traffic = Counter[str]()
    for kernel in kernels:
        traffic[kernel.kind] += kernel.read_bytes + kernel.written_bytes
    for kind, total in traffic.most_common(10):
        print(f"{counts[kind]:5} x {kind:36}{total / 1e9:7.2f} GB")
    for kernel in sorted(kernels, key=lambda x: -x.read_bytes - x.written_bytes)[:top]:
        print(
            f"{kernel.read_bytes / 1e6:7.0f} + {kernel.written_bytes / 1e6:5.0f} MB  "
            f"{kernel.origin}"
        )
    print(f"kernels:      {len(kernels)}")
    print(f"traffic:      {traffic.total() / 1e9:.2f} GB")
    print(f"collectives:  {len(collective_bytes)}, of {sum(collective_bytes) / 1e6:.0f} MB")


def print_memory(train_step: TrainStep, compiled: jax.stages.Compiled) -> None:
    memory = compiled.memory_analysis()
    print(
        f"memory:       {memory.argument_size_in_bytes / 1e9:.2f} GB of state and input, "
        f"{memory.temp_size_in_bytes / 1e9:.2f} GB of scratch"
    )
    print(f"checkpoint:   {train_step.checkpoint_bytes / 1e9:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("config", help="Config file, or name of a built-in config.")
    parser.add_argument("--devices", type=int, default=1, metavar="N")
    parser.add_argument("--steps", type=int, default=1, help="Steps per compiled call.")
    parser.add_argument(
        "--classes", type=int, help="Number of classes (default: the dataset's, or 10)."
    )
    parser.add_argument(
        "--hlo", type=Path, metavar="FILE", help="Output file for the compiled HLO."
    )
    parser.add_argument(
        "--top", type=int, default=0, metavar="N", help="List the N kernels with most traffic."
    )
    overrides, argv = dispatch.extract_config_overrides(sys.argv[1:])
    arguments = parser.parse_args(argv)
    if arguments.devices < 1:
        parser.error(f"--devices must be >= 1, got {arguments.devices}.")
    jax.config.update("jax_platforms", "cpu")
    config = load_config(arguments.config, **overrides)
    dataset = create_dummy_dataset(config, arguments.classes)
    train_step, compiled = compile_train_step(config, dataset, arguments.devices, arguments.steps)
    if arguments.hlo:
        arguments.hlo.write_text(compiled.as_text())
    print_counts(compiled.as_text(), arguments.top)
    print_memory(train_step, compiled)


if __name__ == "__main__":
    try:
        main()
    except HopejaxError as error:
        sys.exit(str(error))

"""Estimates the duration, memory and disk usage of a run from a few real steps."""

from pathlib import Path
from typing import NamedTuple

import jax
from ml_collections import ConfigDict

from hopejax.augment import Augmentation
from hopejax.data import Dataset
from hopejax.factory import override_parts
from hopejax.models.custom import NetworkFactory
from hopejax.ops.cuda import validate_gpu_setup
from hopejax.runs.checkpoints import MAX_CHECKPOINTS_ON_DISK
from hopejax.runs.paths import validate_output_path
from hopejax.support.system import require_posix
from hopejax.training.custom_parts.functions import LossFn
from hopejax.training.custom_parts.optimizer import Optimizer
from hopejax.training.features import estimate_extraction_seconds
from hopejax.training.setup import create_training_setup
from hopejax.training.throughput import create_warm_benchmark, estimate_run_seconds

_TIMED_SECONDS = 5.0


class ResourceEstimate(NamedTuple):
    """Holds the resource estimate that `dry_run` returns.

    Attributes:
        parameters: Number of trainable parameters.
        multiply_adds: Multiply-adds of one image's forward pass. None for a custom network.
        peak_bytes: Peak memory per GPU or, on a CPU, of the process.
        images_per_second: Training throughput over all devices.
        input_wait_share: Fraction of the time in which the devices waited for input.
        run_seconds: Estimated duration of the run, without compilation and checkpointing.
        checkpoint_bytes: Size of one checkpoint.
        disk_bytes: Maximum total size of the checkpoints on disk.
    """

    parameters: int
    multiply_adds: int | None
    peak_bytes: int
    images_per_second: float
    input_wait_share: float
    run_seconds: float
    checkpoint_bytes: int
    disk_bytes: int


def dry_run(
    config: ConfigDict,
    dataset: Dataset | None = None,
    *,
    network: NetworkFactory | str | None = None,
    optimizer: Optimizer | str | None = None,
    loss_fn: LossFn | str | None = None,
    augment_fn: Augmentation | str | None = None,
    trace_to: str | Path | None = None,
) -> ResourceEstimate:
    """Trains for a few seconds to estimate a run's duration, memory and disk usage.

    It creates no run directory.

    Args:
        config: A config from `hopejax.config.load_config` or `hopejax.recipes`.
        dataset: A dataset that overrides `config.dataset`.
        network: A custom network that overrides `config.network`, as in `train_and_evaluate`.
        optimizer: A custom optimizer, as in `train_and_evaluate`.
        loss_fn: A custom training loss, as in `train_and_evaluate`.
        augment_fn: A custom augmentation, as in `train_and_evaluate`.
        trace_to: Directory for a JAX profiler trace of extra train steps. None writes no trace.

    Returns:
        A `ResourceEstimate` tuple with the estimates.

    Raises:
        HopejaxError: If the config, dataset, network or a custom part is invalid.

    Examples:
        >>> from hopejax.config import load_config
        >>> config = load_config("mnist_baseline", dataset="fashion_mnist_subset", network="linear")
        >>> estimate = dry_run(config)
        >>> estimate.parameters, estimate.multiply_adds
        (7850, 7840)
    """
    require_posix("dry_run")
    if trace_to is not None:  # An invalid path should fail before the steps, not after them.
        trace_to = validate_output_path(trace_to)
    validate_gpu_setup()
    config = override_parts(config, optimizer=optimizer, loss_fn=loss_fn, augment_fn=augment_fn)
    setup = create_training_setup(config, dataset, network)
    if trace_to is not None:
        trace_to.mkdir(parents=True, exist_ok=True)
    with create_warm_benchmark(setup) as benchmark:
        # Drains the batches prefetched during compilation, which would hide a slow loader.
        benchmark.measure_throughput(_TIMED_SECONDS / 5, min_calls=1)
        throughput = benchmark.measure_throughput(_TIMED_SECONDS)
        peak_bytes = benchmark.get_peak_bytes()
        if trace_to is not None:
            with jax.profiler.trace(trace_to):
                benchmark.measure_throughput(0)
    train_step = benchmark.train_step
    training_seconds = estimate_run_seconds(
        setup.config, setup.dataset, throughput.images_per_second, setup.config.epochs
    )
    return ResourceEstimate(
        parameters=sum(array.size for array in jax.tree.leaves(train_step.shapes.params)),
        multiply_adds=setup.adapter.multiply_adds,
        peak_bytes=peak_bytes,
        images_per_second=throughput.images_per_second,
        input_wait_share=throughput.input_wait_share,
        run_seconds=training_seconds + estimate_extraction_seconds(setup),
        checkpoint_bytes=train_step.checkpoint_bytes,
        disk_bytes=MAX_CHECKPOINTS_ON_DISK * train_step.checkpoint_bytes,
    )

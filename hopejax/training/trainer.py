"""Implements the training loop."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from hopejax.augment import Augmentation
from hopejax.config.fields import is_builtin_network
from hopejax.data import Dataset
from hopejax.data.loader.workers import WorkerCrashedError
from hopejax.errors import HopejaxError
from hopejax.factory import override_parts
from hopejax.models.custom import NetworkFactory
from hopejax.ops.cuda import validate_gpu_setup
from hopejax.runs.checkpointer import Checkpointer, NoopCheckpointer
from hopejax.runs.directory import RunDirectory
from hopejax.runs.metric_writers import Callback, MetricWriter, NoopMetricWriter
from hopejax.runs.metrics import get_last_epoch
from hopejax.runs.paths import validate_output_path
from hopejax.runs.train_state import TrainState
from hopejax.training.custom_parts.functions import LossFn
from hopejax.training.custom_parts.optimizer import Optimizer
from hopejax.training.epoch_evaluation import EpochEvaluator
from hopejax.training.features import fit_classifier, fit_features, precompute_features
from hopejax.training.initialization import create_train_state, create_zero_state, get_state_shapes
from hopejax.training.monitoring import DynamicsMonitor
from hopejax.training.progress import ProgressReporter
from hopejax.training.setup import TrainingSetup, create_training_setup
from hopejax.training.stopping import (
    Interrupted,
    StopRequestedError,
    StopSignal,
    handle_stop_signals,
)
from hopejax.training.synchronizer import HostSynchronizer, validate_finite_loss
from hopejax.training.throughput import StepTimer
from hopejax.training.train_step import TrainStep

_AnyCheckpointer = Checkpointer | NoopCheckpointer
_AnyMetricWriter = MetricWriter | NoopMetricWriter

logger = logging.getLogger("hopejax")


def train_and_evaluate(
    config: ConfigDict,
    workdir: str | Path,
    dataset: Dataset | None = None,
    *,
    network: NetworkFactory | str | None = None,
    optimizer: Optimizer | str | None = None,
    loss_fn: LossFn | str | None = None,
    augment_fn: Augmentation | str | None = None,
    callback: Callback | None = None,
) -> list[dict[str, Any]]:
    """Trains a network on all devices, and evaluates it every `config.eval_every` epochs.

    Training resumes from the latest checkpoint in `workdir`, if there is one. Progress is logged
    to the "hopejax" logger at level INFO. In multi-host training, all hosts must call it.

    Args:
        config: A config from `hopejax.config.load_config` or `hopejax.recipes`.
        workdir: Run directory for the checkpoints and metrics. It is created if it does not exist.
        dataset: A dataset from `from_arrays` or `open_dataset`, which overrides `config.dataset`.
        network: A module's class or "FILE.py:NAME", which overrides `config.network`. It is
            constructed as `network(num_classes)` in Linen and `network(num_classes, rngs=rngs)` in
            NNX, and maps images to logits.
        optimizer: An optax transformation, or a function from the total number of steps to one. It
            replaces the config's optimizer, schedule and weight decay, inside HOPE's constraint.
        loss_fn: Maps logits (N, classes) and integer labels (N,) to the losses (N,) or their mean.
            It replaces the training loss. The "test_loss" remains the cross-entropy.
        augment_fn: Maps a PRNG key and normalized images (N, H, W, C) to images of the same shape.
            Like `optimizer` and `loss_fn`, it overrides its config field and can be "FILE.py:NAME".
        callback: Called on host 0 with each new record of metrics.jsonl and dynamics.jsonl. Every
            record has the key "step", and those of metrics.jsonl also have "epoch".

    Returns:
        The records of metrics.jsonl, one dict per evaluation, including those from before a
        resume. Hosts other than host 0 get an empty list.

    Raises:
        Interrupted: On SIGINT or SIGTERM, after a checkpoint is saved.
        HopejaxError: If the config, dataset, network or a custom part is invalid, if `workdir`
            contains another run or is not writable, or if training diverges.
        TypeError: If `callback` is not callable.

    Examples:
        >>> from hopejax.config import load_config
        >>> config = load_config("mnist_baseline", dataset="fashion_mnist_subset", network="linear")
        >>> config.epochs = 1
        >>> history = train_and_evaluate(config, "runs/linear")
        >>> history[-1]["epoch"], history[-1]["test_count"]
        (1, 1000)
    """
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be callable or None, got {callback!r}.")
    validate_output_path(workdir)  # Every host checks it, before the dataset is opened.
    validate_gpu_setup()
    config = override_parts(config, optimizer=optimizer, loss_fn=loss_fn, augment_fn=augment_fn)
    setup = create_training_setup(config, dataset, network, workdir=workdir)
    with handle_stop_signals() as stop_signal:
        history = run_training(setup, workdir, stop_signal, callback)
    if stop_signal.is_set():  # This run has finished, but the caller must not start another.
        raise Interrupted(setup.config.epochs * setup.steps_per_epoch, stop_signal.signal_number)
    return history


def run_training(
    setup: TrainingSetup,
    workdir: str | Path,
    stop_signal: StopSignal,
    callback: Callback | None = None,
) -> list[dict[str, Any]]:
    """Runs the training loop of `setup` up to `config.epochs`. All hosts must call it.

    Args:
        setup: The resolved config, dataset, model and optimizer.
        workdir: Run directory for the checkpoints and metrics.
        stop_signal: Cancellation token. The run stops when it is set on any host.
        callback: Called on host 0 with each new record, as in `train_and_evaluate`.

    Returns:
        The records of metrics.jsonl on host 0, and an empty list on the other hosts.

    Raises:
        Interrupted: If `stop_signal` stops the run, after a checkpoint is saved.
        DivergenceError: If the loss or a weight becomes NaN or infinite.
    """
    if not setup.mesh.is_equal_across_hosts(setup.adapter.precision):
        raise HopejaxError(
            "config.dtype=auto must resolve to the same dtype on all hosts, got "
            f"{setup.adapter.precision} on this host and a different dtype on another. Set "
            "config.dtype to float32 or bfloat16."
        )
    with _open_run_directory(setup, workdir, callback) as (checkpointer, writer):
        _run_training_loop(setup, checkpointer, writer, stop_signal)
    return checkpointer.history


def _run_training_loop(
    setup: TrainingSetup,
    checkpointer: _AnyCheckpointer,
    writer: _AnyMetricWriter,
    stop_signal: StopSignal,
) -> None:
    """Restores the latest checkpoint, if any, and trains and evaluates the remaining epochs.

    Args:
        setup: The resolved config, dataset, model and optimizer.
        checkpointer: Restores and saves the train state.
        writer: Receives the metrics and dynamics records.
        stop_signal: Cancellation token. The loop stops when it is set on any host.
    """
    config = setup.config
    mesh = setup.mesh
    shapes = get_state_shapes(setup)
    state, completed_epochs = _restore_or_create_state(setup, shapes, checkpointer, writer)
    if completed_epochs >= config.epochs:
        logger.info("This run has already finished its %d epochs.", completed_epochs)
        return
    setup = precompute_features(setup, state.predictor, stop_signal)

    step = int(state.step)  # A copy on the host, because reading `state.step` would block.
    if config.freeze_backbone and step == 0:
        state = fit_classifier(setup, state)
    train_step = TrainStep(setup, shapes)
    state = train_step.shard_state(state)
    evaluator = EpochEvaluator(setup, train_step.batch_norm_calibrator)
    monitor = DynamicsMonitor(setup)
    synchronizer = HostSynchronizer(mesh, stop_signal, checkpointer.should_save)
    timer = StepTimer(train_step, checkpointer.restored_images_per_second)

    def save_checkpoint() -> None:
        checkpointer.wait_until_finished()  # Waiting first keeps only one copy of the state alive.
        synchronizer.clear_requests()
        # An epoch's last step is reserved for the checkpoint that includes its evaluation.
        is_step_reserved = step == (completed_epochs + 1) * setup.steps_per_epoch
        checkpoint_step = step - 1 if is_step_reserved else step
        images_per_second = timer.throughput.images_per_second
        has_large_scratch = train_step.release_scratch_memory(state)
        checkpointer.save(checkpoint_step, train_step.gather_state(state), images_per_second)
        if has_large_scratch:  # The next step would otherwise add its buffer to the state's copy.
            checkpointer.wait_until_finished()

    def invoke_callback(record: dict[str, Any]) -> None:
        try:
            writer.invoke_callback(record)
        except Exception:
            if mesh.host_count == 1:  # Saving is collective, and other hosts do not see this error.
                save_checkpoint()
            raise

    with contextlib.closing(ProgressReporter(setup, step)) as progress:
        for epoch in range(completed_epochs + 1, config.epochs + 1):
            progress.start_epoch(epoch)
            timer.reset()
            chunks = train_step.loader.iterate_epoch(epoch, step)
            try:
                for images, labels in chunks:
                    snapshot = monitor.snapshot_kernels(step, len(images), state.params)
                    state, loss = train_step.run_steps(state, images, labels)
                    step += len(images)
                    timer.add_images(labels.size)
                    if snapshot is not None:
                        record = monitor.record_dynamics(
                            snapshot, loss, state.gradients, timer, writer
                        )
                        invoke_callback(record)
                    is_save_due = synchronizer.sync_hosts(loss, step)
                    if is_save_due:
                        save_checkpoint()
                        progress.log_step(step, loss, timer.throughput)
                    progress.add_steps(len(images))
                validate_finite_loss(state.epoch_loss_sum, step)
                timer.update_throughput()

                evaluation = None
                if evaluator.should_evaluate(epoch):
                    progress.start_evaluation()
                    train_step.release_scratch_memory(state)
                    state, evaluation = evaluator.evaluate_epoch(
                        state, epoch, timer.throughput, wait_fn=synchronizer.sync_hosts
                    )
            except StopRequestedError:
                save_checkpoint()
                raise Interrupted(step, stop_signal.signal_number) from None
            except WorkerCrashedError:
                if mesh.host_count == 1:
                    save_checkpoint()
                raise
            finally:
                chunks.close()

            state = state._replace(
                epoch_loss_sum=mesh.replicate(np.zeros((), np.float32)),
                epoch_error_count=mesh.replicate(np.zeros((), np.int32)),
            )
            completed_epochs = epoch
            if evaluation is not None:
                checkpointer.add_evaluation(evaluation.record, evaluation.analysis)
                if mesh.reduce_any(epoch == config.epochs or checkpointer.should_save_epoch()):
                    save_checkpoint()
                # Metrics without a checkpoint must imply that the checkpoints were deleted.
                checkpointer.wait_for_first_checkpoint()
                writer.write_metrics(evaluation.record)
                progress.log_epoch(evaluation.record, timer.throughput)
                invoke_callback(evaluation.record)


@contextlib.contextmanager
def _open_run_directory(
    setup: TrainingSetup, workdir: str | Path, callback: Callback | None
) -> Iterator[tuple[_AnyCheckpointer, _AnyMetricWriter]]:
    """Locks the run directory on host 0, and yields its checkpointer and metric writer.

    The other hosts get a `NoopCheckpointer` and a `NoopMetricWriter`.

    Args:
        setup: The run's setup, whose metadata is validated against the directory and stored.
        workdir: Path of the run directory.
        callback: Called by the writer with each new record, or None.
    """
    if not setup.mesh.is_leader:
        yield NoopCheckpointer(), NoopMetricWriter()
        return
    run_directory = RunDirectory(workdir)
    with (
        run_directory.acquire_training_lock(setup.metadata, setup.dataset, setup.start),
        contextlib.closing(MetricWriter(run_directory, callback)) as writer,
    ):
        checkpointer = Checkpointer(run_directory, setup.config.checkpoint_seconds)
        try:
            yield checkpointer, writer
        finally:
            checkpointer.wait_until_finished()


def _restore_or_create_state(
    setup: TrainingSetup,
    shapes: TrainState,
    checkpointer: _AnyCheckpointer,
    writer: _AnyMetricWriter,
) -> tuple[TrainState, int]:
    """Restores or initializes the train state on host 0, and broadcasts it to all hosts.

    Args:
        setup: The resolved config, dataset, model and optimizer.
        shapes: The expected tree structure and array shapes of the state.
        checkpointer: Restores the latest checkpoint, if there is one.
        writer: The metric writer, whose logs are rolled back to the restored step.

    Returns:
        The state as NumPy arrays, and the number of completed epochs.
    """
    config = setup.config
    state = checkpointer.restore(shapes)
    writer.roll_back_logs(0 if state is None else int(state.step), checkpointer.history)
    if not setup.mesh.is_leader:
        state = create_zero_state(shapes)
    elif state is None:
        state = create_train_state(setup)
        if not config.init_from:
            state = fit_features(setup, state)
    last_evaluated_epoch = np.int32(get_last_epoch(checkpointer.history))
    state, last_evaluated_epoch = setup.mesh.broadcast((state, last_evaluated_epoch))
    # An epoch whose last step is complete may still lack its evaluation.
    completed_epochs = max(
        int(last_evaluated_epoch), (int(state.step) - 1) // setup.steps_per_epoch
    )
    if completed_epochs < config.epochs:
        is_automatic = is_builtin_network(config) and config.dtype == "auto"
        checkpointer.set_precision(setup.adapter.precision, is_automatic=is_automatic)
    return state, completed_epochs

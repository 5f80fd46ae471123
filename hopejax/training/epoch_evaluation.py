"""Computes the record of metrics.jsonl and the error analysis at the end of an epoch."""

import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from hopejax.core.diagnostics import orthogonality_report
from hopejax.data.image_keys import UNREADABLE
from hopejax.factory import get_worker_count
from hopejax.models.kernels import get_kernel_names, get_selection_kwargs
from hopejax.models.traced_costs import count_network_multiply_adds
from hopejax.runs.error_analysis import ErrorAnalysis
from hopejax.runs.metrics import COSINE_PREFIX, MAX_COSINE_PREFIX
from hopejax.runs.train_state import TrainState
from hopejax.training.batch_norm import BatchNormCalibrator
from hopejax.training.evaluation import Evaluator, Mistakes
from hopejax.training.schedules import create_beta_schedule, create_learning_rate_schedule
from hopejax.training.setup import TrainingSetup
from hopejax.training.signal_meter import SignalMeter, flatten_signal_stats
from hopejax.training.stopping import create_divergence_error
from hopejax.training.throughput import Throughput

logger = logging.getLogger("hopejax")


class EpochEvaluation(NamedTuple):
    """Holds the result of evaluating an epoch.

    Attributes:
        record: The epoch's record for metrics.jsonl.
        analysis: The confusion matrix and the most confident mistakes, for the report.
    """

    record: dict[str, Any]
    analysis: ErrorAnalysis


class EpochEvaluator:
    """Computes the metrics of an epoch: test error, test loss and filter orthogonality.

    Args:
        setup: The model, data, config and device mesh.
        calibrator: Recomputes batch norm's statistics before each evaluation.
    """

    def __init__(self, setup: TrainingSetup, calibrator: BatchNormCalibrator) -> None:
        self._setup = setup
        self._calibrator = calibrator
        self._kernel_names = get_kernel_names(setup.kernels)
        self._evaluator = Evaluator(
            setup.adapter, setup.test, setup.mesh, setup.config, get_worker_count(setup.config)
        )
        self._signal_meter = SignalMeter(setup.adapter, setup.kernels, setup.mesh.jit)
        self._multiply_adds = count_network_multiply_adds(setup.adapter) or 0
        self._diagnostics_fn = jax.jit(self._compute_schedules_and_cosines)

    def should_evaluate(self, epoch: int) -> bool:
        """Returns whether `epoch` is the last one or a multiple of `config.eval_every`."""
        config = self._setup.config
        return epoch % config.eval_every == 0 or epoch == config.epochs

    def evaluate_epoch(
        self, state: TrainState, epoch: int, throughput: Throughput, wait_fn: Callable[[Any], Any]
    ) -> tuple[TrainState, EpochEvaluation]:
        """Recomputes the batch norm statistics of `state`, and evaluates it on the test split.

        This is a collective operation: all hosts must call it.

        Args:
            state: The train state after the epoch's last step. Its buffers are not donated.
            epoch: The epoch, counted from 1.
            throughput: The epoch's training throughput, for the record.
            wait_fn: Called with each batch's result, to limit the number of batches in flight.

        Returns:
            `state` with the calibrated statistics, and the evaluation.

        Raises:
            DivergenceError: If the test loss is NaN or infinite.
        """
        steps_per_epoch = self._setup.steps_per_epoch
        step = epoch * steps_per_epoch
        state = self._calibrator.calibrate_state(state, epoch, wait_fn)
        test_metrics = self._evaluator(state.predictor, wait_fn)._asdict()
        confusion_counts = test_metrics.pop("confusion_counts")
        mistakes = test_metrics.pop("mistakes")
        if not math.isfinite(test_metrics["test_loss"]):
            raise create_divergence_error("the test loss", step)
        record = {
            "epoch": epoch,
            "step": step,
            "train_loss": float(state.epoch_loss_sum) / steps_per_epoch,
            **test_metrics,
            **throughput._asdict(),
            **self._measure_diagnostics(state),
        }
        error_count = int(state.epoch_error_count)
        if error_count >= 0:
            image_count = steps_per_epoch * self._setup.config.batch_size
            record["train_error"] = 100 * error_count / image_count
        if self._should_measure_signal_stats(epoch):
            record |= self._measure_signal_stats(state)
        analysis = self._create_error_analysis(step, confusion_counts, mistakes)
        return state, EpochEvaluation(record, analysis)

    def _create_error_analysis(
        self, step: int, confusion_counts: np.ndarray, mistakes: Mistakes
    ) -> ErrorAnalysis:
        """Returns the analysis of the evaluation at `step`, which identifies its `mistakes`."""
        dataset = self._setup.dataset
        indices = mistakes.indices
        if len(self._setup.test) < len(dataset.test):  # Cached features omit unreadable images.
            indices = np.flatnonzero(dataset.test.keys != UNREADABLE)[indices]
        keys = dataset.test.keys
        return ErrorAnalysis(
            step=step,
            multiply_adds=self._multiply_adds,
            confusion_counts=confusion_counts,
            mistake_classes=mistakes.classes,
            mistake_confidences=mistakes.confidences,
            mistake_locations=np.array([dataset.describe_test_image(i) for i in indices], str),
            mistake_keys=None if keys is None else keys[indices],
        )

    def _compute_schedules_and_cosines(
        self, params: Any, step: jax.Array, optimizer_state: Any
    ) -> tuple[dict[str, Any], list[Any]]:
        """Computes the current hyperparameter values and the cosine similarities of filters.

        Args:
            params: The network's parameters.
            step: Number of completed steps.
            optimizer_state: The optimizer's state, which may hold a custom learning rate.

        Returns:
            A dict with the "learning_rate" and the penalty coefficient "beta" of the last completed
            step, and for each constrained kernel the mean and maximum absolute cosine similarity
            between its filters.
        """
        setup = self._setup
        report = {}
        if self._kernel_names:
            report = orthogonality_report(params, **get_selection_kwargs(setup.kernels))
        schedules = {"beta": create_beta_schedule(setup.config, setup.steps_per_epoch)(step - 1)}
        learning_rate: Any
        if setup.custom_parts.optimizer:
            learning_rate = setup.custom_parts.optimizer.get_learning_rate(optimizer_state)
        else:
            learning_rate_fn = create_learning_rate_schedule(setup.config, setup.steps_per_epoch)
            learning_rate = learning_rate_fn(step - 1)
        if learning_rate is not None:
            schedules["learning_rate"] = learning_rate
        cosines = [
            (report[path].mean_cosine, report[path].max_cosine) for path in self._kernel_names
        ]
        return schedules, cosines

    def _measure_diagnostics(self, state: TrainState) -> dict[str, float]:
        diagnostics = self._diagnostics_fn(state.predictor.params, state.step, state.optimizer)
        metrics, cosines = jax.tree.map(float, diagnostics)
        for name, (mean, maximum) in zip(self._kernel_names.values(), cosines, strict=True):
            metrics[COSINE_PREFIX + name] = mean
            metrics[MAX_COSINE_PREFIX + name] = maximum
        return metrics

    def _should_measure_signal_stats(self, epoch: int) -> bool:
        """Returns whether to compute the kernels' `SignalStats` after the evaluation of `epoch`.

        The result is True for every epoch if `config.dynamics_every` is positive, and for the last
        epoch only if it is -1. It is False if that field is 0 or if no kernel is constrained.
        """
        config = self._setup.config
        if not self._setup.kernels or not config.dynamics_every:
            return False
        return config.dynamics_every > 0 or epoch == config.epochs

    def _measure_signal_stats(self, state: TrainState) -> dict[str, float]:
        try:
            return flatten_signal_stats(self._signal_meter(state.predictor, self._setup.test))
        except Exception as error:  # Some networks cannot be probed, which must not end their run.
            logger.warning("Cannot compute the signal statistics of the kernels: %r", error)
            return {}

"""Reports the progress of a training run, in a progress bar and in log lines."""

import logging
import math
import threading
import time
from typing import Any

import jax
from tqdm import tqdm

from hopejax.runs.metrics import get_eval_split_name, should_report_top5
from hopejax.training.setup import TrainingSetup
from hopejax.training.throughput import Throughput

logger = logging.getLogger("hopejax")


class ProgressReporter:
    """Reports training progress in log lines and in a progress bar.

    The bar is shown only by the main thread of host 0, and only if stderr is a terminal.

    Args:
        setup: The config, dataset and device mesh.
        initial_step: Number of steps that were completed before the run resumed, or 0.
    """

    def __init__(self, setup: TrainingSetup, initial_step: int) -> None:
        if initial_step:
            logger.info("Resuming from step %d.", initial_step)
        self._setup = setup
        self._total_steps = setup.config.epochs * setup.steps_per_epoch
        self._evaluation_start_time = 0.0
        is_main_thread = threading.current_thread() is threading.main_thread()
        self._bar = tqdm(
            total=self._total_steps,
            initial=initial_step,
            unit="step",
            dynamic_ncols=True,
            leave=False,
            disable=None if setup.mesh.is_leader and is_main_thread else True,  # None: if no TTY
        )

    def start_epoch(self, epoch: int) -> None:
        """Sets the progress bar's label to "epoch N/TOTAL", where N is `epoch`."""
        self._bar.set_description(f"epoch {epoch}/{self._setup.config.epochs}")

    def add_steps(self, step_count: int) -> None:
        """Advances the progress bar by `step_count` steps."""
        self._bar.update(step_count)

    def log_step(self, step: int, loss: jax.Array, throughput: Throughput) -> None:
        """Logs `step`, `loss` and `throughput` if the progress bar is disabled.

        This reports progress within an epoch when stderr is redirected to a file.
        """
        if self._bar.disable:
            status = self._format_status(step, throughput)
            logger.info(
                "step %d/%d  train loss %.4f  %s", step, self._total_steps, float(loss), status
            )

    def start_evaluation(self) -> None:
        """Records the start time of an evaluation, whose duration `log_epoch` uses for the ETA."""
        self._evaluation_start_time = time.perf_counter()

    def log_epoch(self, record: dict[str, Any], throughput: Throughput) -> None:
        """Logs the loss and error rates in the metrics `record`, the `throughput` and the ETA."""
        config = self._setup.config
        evaluation_seconds = time.perf_counter() - self._evaluation_start_time
        remaining_evaluations = math.ceil((config.epochs - record["epoch"]) / config.eval_every)
        errors = f"{get_eval_split_name(config)} error {record['test_error']:.2f}%"
        if should_report_top5(self._setup.dataset.class_names):
            errors += f"  top-5 error {record['test_top5_error']:.2f}%"
        logger.info(
            "epoch %d/%d  train loss %.4f  %s  %s",
            record["epoch"],
            config.epochs,
            record["train_loss"],
            errors,
            self._format_status(
                record["step"], throughput, evaluation_seconds * remaining_evaluations
            ),
        )

    def close(self) -> None:
        """Removes the progress bar."""
        self._bar.close()

    def _format_status(self, step: int, throughput: Throughput, extra_seconds: float = 0) -> str:
        """Formats the throughput, the input wait fraction and the ETA for a log line.

        Args:
            step: Number of completed steps.
            throughput: The measured training throughput.
            extra_seconds: Estimated duration of the remaining evaluations, added to the ETA.
        """
        speed = throughput.images_per_second
        remaining_images = (self._total_steps - step) * self._setup.config.batch_size
        training_seconds = remaining_images / speed if speed else 0
        decimals = 0 if speed >= 100 else 1
        return (
            f"{speed:.{decimals}f} images/s  {throughput.input_wait_share:.0%} waiting for input  "
            f"ETA {tqdm.format_interval(training_seconds + extra_seconds)}"
        )

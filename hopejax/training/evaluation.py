"""Computes the error rates, the loss and the confusion matrix over a whole split."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from hopejax import ops
from hopejax.data import Batch, Split
from hopejax.errors import HopejaxError
from hopejax.models.adapter import ModelAdapter
from hopejax.runs.train_state import InferenceState
from hopejax.training.distributed import DeviceMesh
from hopejax.training.input_pipeline import PrefetchLoader, create_padded_indices

_MAX_MISTAKES = 12


class Mistakes(NamedTuple):
    """Holds the most confident misclassifications of an evaluation, by descending confidence.

    Attributes:
        indices: Indices (M,) of the images in the split.
        classes: Their true and predicted classes (M, 2).
        confidences: The softmax probabilities (M,) of the predicted classes.
    """

    indices: np.ndarray
    classes: np.ndarray
    confidences: np.ndarray


class EvalMetrics(NamedTuple):
    """Holds the metrics of one evaluation.

    Attributes:
        test_error: Top-1 error in percent.
        test_top5_error: Top-5 error in percent.
        test_loss: Mean cross-entropy.
        test_count: Number of evaluated images, which excludes unreadable ones.
        confusion_counts: The nonzero entries of the confusion matrix, as rows of (true class,
            predicted class, count) by descending count.
        mistakes: The most confident misclassifications.
    """

    test_error: float
    test_top5_error: float
    test_loss: float
    test_count: int
    confusion_counts: np.ndarray
    mistakes: Mistakes


def _evaluate_batch(
    adapter: ModelAdapter, predictor: InferenceState, batch: Batch
) -> tuple[Any, ...]:
    """Computes the per-image predictions and losses of one batch.

    Args:
        adapter: Adapter of the network to run.
        predictor: The network's weights and input normalization.
        batch: The images, their labels and their validity mask.

    Returns:
        Six arrays with one entry per image: the validity mask, the label, the predicted class, its
        probability, the label's rank among the logits (1 is the highest), and the cross-entropy.
    """
    logits = predictor.compute_logits(adapter, jnp.asarray(batch.images))
    label_logits = jnp.take_along_axis(logits, batch.labels[:, None], axis=1)
    # Ties are common in bfloat16, and go to the lower class index as in argmax. NaN ranks last.
    is_after_label = jnp.arange(logits.shape[1]) > batch.labels[:, None]
    is_below_label = jnp.where(is_after_label, logits <= label_logits, logits < label_logits)
    ranks = (~is_below_label).sum(1)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
    confidences = jax.nn.softmax(logits).max(1)
    return batch.valid, batch.labels, logits.argmax(1), confidences, ranks, losses


class Evaluator:
    """Evaluates a network on every image of a split.

    Args:
        adapter: The network.
        split: The images and labels to evaluate on.
        mesh: The devices to shard each batch over.
        config: The run's config, whose microbatch size is the minimum batch size.
        worker_count: Number of processes that decode images, or None for the default.
    """

    def __init__(
        self,
        adapter: ModelAdapter,
        split: Split,
        mesh: DeviceMesh,
        config: ConfigDict,
        worker_count: int | None = None,
    ) -> None:
        pixels_per_image = math.prod(adapter.image_shape[:2])
        saturating_size = ops.get_platform_config().min_eval_pixels_per_call // pixels_per_image
        microbatch_size = config.batch_size // config.accumulation
        batch_size = max(microbatch_size, min(saturating_size, len(split)))
        batch_size += -batch_size % mesh.size
        self._loader = PrefetchLoader(split, mesh, worker_count)
        self._indices = create_padded_indices(len(split), batch_size)
        self._evaluate_fn = mesh.jit(functools.partial(_evaluate_batch, adapter))

    def __call__(
        self, predictor: InferenceState, wait_fn: Callable[[Any], Any] = jax.block_until_ready
    ) -> EvalMetrics:
        """Evaluates `predictor` on the split. All hosts must call it.

        Args:
            predictor: The weights, on the devices.
            wait_fn: Called with each batch's result, to limit the number of batches in flight.

        Returns:
            The metrics over all readable images.

        Raises:
            HopejaxError: If the split has no readable image.
        """
        results = []
        batches = self._loader.iterate_batches(self._indices, training=False)
        with contextlib.closing(batches):
            for batch in batches:
                results.append(self._evaluate_fn(predictor, batch))
                wait_fn(results[-1])
        is_valid, *columns = map(np.concatenate, zip(*jax.device_get(results), strict=True))
        labels, predictions, confidences, ranks, losses = (column[is_valid] for column in columns)
        if not len(labels):
            raise HopejaxError(
                "The evaluation split must contain at least 1 readable image, got 0 of "
                f"{(self._indices >= 0).sum()}."
            )
        pair_counts = Counter(zip(labels.tolist(), predictions.tolist(), strict=True))
        # The loss breaks ties, because many confidences round to 1.
        order = np.lexsort((-losses, -confidences))
        selected = order[(labels != predictions)[order]][:_MAX_MISTAKES]
        return EvalMetrics(
            test_error=100 * int((ranks > 1).sum()) / len(labels),
            test_top5_error=100 * int((ranks > 5).sum()) / len(labels),
            test_loss=float(losses.mean(dtype=np.float64)),
            test_count=len(labels),
            confusion_counts=np.array(
                [[*pair, count] for pair, count in pair_counts.most_common()]
            ),
            mistakes=Mistakes(
                indices=np.flatnonzero(is_valid)[selected],
                classes=np.column_stack([labels[selected], predictions[selected]]),
                confidences=confidences[selected],
            ),
        )

"""Loading of a run's network and weights as a function from pixels to logits."""

import functools
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from ml_collections import ConfigDict

from hopejax import ops
from hopejax.config.fields import is_builtin_network
from hopejax.core.masks import flatten_with_paths
from hopejax.core.signal_statistics import SignalStats
from hopejax.data import ArraySplit, read_image
from hopejax.errors import HopejaxError
from hopejax.factory import create_model_adapter, get_preprocessing_options, resolve_network
from hopejax.inference.sources import resolve_model_path
from hopejax.models.adapter import ModelAdapter
from hopejax.models.custom import NetworkFactory
from hopejax.models.fingerprint import upgrade_fingerprint
from hopejax.runs.exports import Export, open_run_or_export
from hopejax.runs.metrics import get_last_epoch
from hopejax.runs.restore import (
    RestoredRun,
    get_logged_kernels,
    get_projections,
    restore_pytree,
    restore_weights,
)
from hopejax.runs.train_state import InferenceState, split_variables
from hopejax.training.signal_meter import SignalMeter

# The class names of a converted backbone, whose classifier is a placeholder of zeros.
NO_CLASSIFIER = ("(no classifier)",)

logger = logging.getLogger("hopejax")


class TrainedModel:
    """A trained network with its weights and input normalization, as `load_model` returns it.

    A built-in network predicts in float32, regardless of the dtype that it was trained in.

    Args:
        restored_run: The metadata, weights and checkpoint that were read from `workdir`.
        workdir: Path of the run directory or the export.
        network: The run's custom network, or None for a built-in one.

    Attributes:
        config: The run's config.
        class_names: Class names in the order of the logits.
        image_shape: (H, W, C) of the input.
        step: Number of training steps at the checkpoint.
        history: The records of metrics.jsonl up to the checkpoint. An export has at most one.
        confusions: [true label, predicted label, count] of the most frequent errors at the last
            evaluation.
        pretrained: Name, revision and license of the third-party checkpoint that the weights
            derive from, or None.
        predictor: The network's `params`, `batch_stats`, other `collections` and input
            `normalization`, as NumPy arrays.
        run_directory: The `RunDirectory` or `Export` that the model was loaded from.
        metadata: The run's `RunMetadata`.
        data_fingerprint: A hash that identifies the run's dataset.

    Examples:
        >>> model = load_model("runs/example")
        >>> pixels = model.read("clothes/Trouser/0.png")
        >>> model.class_names[model(pixels[None]).argmax()]
        'Trouser'
    """

    def __init__(
        self, restored_run: RestoredRun, workdir: str | Path, network: NetworkFactory | None = None
    ) -> None:
        metadata, predictor, checkpoint = restored_run
        self.metadata = metadata
        self.run_directory = open_run_or_export(workdir)
        self.config = metadata.config
        self.data_fingerprint = metadata.data_fingerprint
        self.class_names = metadata.class_names
        self.image_shape = metadata.image_shape
        self.pretrained = metadata.pretrained
        self.history = checkpoint.history
        self.confusions = checkpoint.confusions
        self.step = int(checkpoint.arrays["step"])

        float32_config = ConfigDict({**self.config, "dtype": "float32"})
        self.adapter = create_model_adapter(
            float32_config, len(self.class_names), self.image_shape, network
        )
        if network:
            # This validates the shapes, and restores the custom network's tree structure.
            template = predictor._replace(**split_variables(self.adapter.shapes))
            predictor = restore_pytree(
                template, flatten_with_paths(predictor), self.run_directory.path
            )
        self.predictor = predictor

    def __call__(self, pixels: ArrayLike) -> np.ndarray:
        """Computes the logits of any number of images, in batches.

        The first call with each batch size compiles the network.

        Args:
            pixels: uint8 images (N, H, W, C), where (H, W, C) is `image_shape`.

        Returns:
            A float32 NumPy array (N, classes).

        Raises:
            ValueError: If `pixels` has another dtype or shape.
            HopejaxError: If the model has no classifier.

        Examples:
            >>> model = load_model("runs/example")
            >>> model(np.zeros((4, *model.image_shape), np.uint8)).shape
            (4, 10)
        """
        pixels = self._validate_pixels(pixels)
        batch_size = self.choose_batch_size(len(pixels))
        logits = np.empty((len(pixels), len(self.class_names)), np.float32)
        for start in range(0, len(pixels), batch_size):
            batch = pixels[start : start + batch_size]
            padded_batch = np.pad(batch, [(0, batch_size - len(batch)), (0, 0), (0, 0), (0, 0)])
            padded_logits = np.asarray(self._logits_fn(padded_batch))
            logits[start : start + batch_size] = padded_logits[: len(batch)]
        return logits

    def apply(self, pixels: ArrayLike) -> jax.Array:
        """Computes the logits of one batch, as a pure function for `jax.jit` and `jax.grad`.

        Args:
            pixels: Images (N, H, W, C) of any numeric dtype, with values in [0, 255].

        Returns:
            A float32 JAX array (N, classes).

        Raises:
            HopejaxError: If the model has no classifier.

        Examples:
            >>> model = load_model("runs/example")
            >>> saliency_fn = jax.jit(jax.grad(lambda pixels: model.apply(pixels).max()))
            >>> saliency_fn(jnp.zeros((1, *model.image_shape))).shape
            (1, 28, 28, 1)
        """
        return self._compute_logits(self.predictor, jnp.asarray(pixels))

    def read(self, path: str | Path) -> np.ndarray:
        """Reads an image file, resized and cropped like the run's test images.

        Args:
            path: The image file.

        Returns:
            A uint8 array of shape `image_shape`.

        Raises:
            HopejaxError: If the file is unreadable, or the model does not have 1 or 3 channels.

        Examples:
            >>> model = load_model("runs/example")
            >>> model.read("clothes/Bag/0.png").shape
            (28, 28, 1)
        """
        if self.image_shape[2] not in (1, 3):
            raise HopejaxError(
                f"Reading {path} requires a model with 1 or 3 input channels, got "
                f"{self.image_shape[2]}."
            )
        return read_image(path, self.image_shape, **get_preprocessing_options(self.config))

    @functools.cached_property
    def network(self) -> Any:
        """Returns the Linen module, or an NNX module with the trained weights in evaluation mode.

        It takes normalized images. Modifying it does not affect this model's predictions.

        Examples:
            >>> type(load_model("runs/example").network).__name__
            'Network'
        """
        with jax.core.eval_context():  # The first access may be inside `jax.jit`.
            return self.adapter.create_eval_module(self.predictor.variables)

    def require_classifier(self) -> None:
        """Raises `HopejaxError` if the model was converted from a checkpoint with no classifier."""
        if self.class_names == NO_CLASSIFIER:
            raise HopejaxError(
                f"Computing logits requires a classifier, but {self.run_directory.path} was "
                "converted from a checkpoint without a classifier. Train one with hopejax "
                "finetune RUN DATASET."
            )

    @property
    def readable_names(self) -> tuple[str, ...]:
        """Returns the display names of the classes, in the order of `class_names`.

        They are the pretrained checkpoint's label descriptions, or words for ImageNet's WordNet
        ids. Other class names are unchanged.

        Examples:
            >>> load_model("runs/example").readable_names[:2]
            ('T-shirt/top', 'Trouser')
        """
        return self.metadata.readable_names

    def create_eval_adapter(self) -> ModelAdapter:
        """Creates a `ModelAdapter` that computes in the run's `config.dtype` instead of float32.

        The dtype "auto" is resolved for the current device. For a custom network, the existing
        adapter is returned.
        """
        if self.adapter.is_custom:
            return self.adapter
        return create_model_adapter(self.config, len(self.class_names), self.image_shape)

    def choose_batch_size(self, image_count: int) -> int:
        """Returns the batch size with the lowest estimated run time for `image_count` images.

        Only a few sizes are considered, because each requires a separate compilation.
        """
        max_pixels = ops.get_platform_config().prediction_batch_pixels
        max_images = int(np.clip(max_pixels // math.prod(self.image_shape[:2]), 4, 128))
        max_batch_size = 1 << (max_images.bit_length() - 1)  # Rounded down to a power of 2.
        increment = max(max_batch_size // 8, 4)
        candidates = sorted({1, 2, 4, *range(increment, max_batch_size + 1, increment)})
        # The fixed cost of a call, in images. It is mainly the time to read the weights.
        overhead = max_batch_size / 16
        return min(candidates, key=lambda size: math.ceil(image_count / size) * (size + overhead))

    @property
    def projections(self) -> dict[str, np.ndarray]:
        """Returns the constrained kernels (..., M) by name.

        They are those that `config.mask` selects if it is set, and otherwise the projections.

        Examples:
            >>> load_model("runs/example").projections["projection_1"].shape
            (784, 8)
        """
        return get_projections(self.metadata, self.predictor)

    @functools.cached_property
    def dynamics(self) -> list[dict[str, Any]]:
        """Returns the kernel statistics in dynamics.jsonl for the steps before the checkpoint.

        docs/dynamics.md lists their keys. The list is empty for an export.

        Examples:
            >>> record = load_model("runs/example").dynamics[0]
            >>> record["step"], "max_cosine/projection_1" in record
            (0, True)
        """
        if isinstance(self.run_directory, Export):
            return []
        records = self.run_directory.dynamics.read_records()
        return [record for record in records if record["step"] < self.step]

    def signal_stats(self, pixels: ArrayLike) -> dict[str, SignalStats]:
        """Runs the network on `pixels`, and computes `hopejax.signal_stats` for each projection.

        Args:
            pixels: uint8 images (N, H, W, C), where (H, W, C) is `image_shape`.

        Returns:
            The statistics by layer name, for at most 24 kernels. Stacked, grouped and dilated
            kernels are omitted.

        Raises:
            ValueError: If `pixels` is empty, or has another dtype or shape.

        Examples:
            >>> model = load_model("runs/example")
            >>> pixels = np.random.default_rng(0).integers(0, 256, (64, 28, 28, 1), np.uint8)
            >>> stats = model.signal_stats(pixels)["projection_1"]
            >>> stats.variance_kept <= stats.pca_variance_kept
            True
        """
        pixels = self._validate_pixels(pixels)
        if not len(pixels):
            raise ValueError(f"pixels must contain at least one image, got shape {pixels.shape}.")
        split = ArraySplit(pixels, np.zeros(len(pixels), np.int32))
        with ops.use_full_precision():
            return self._signal_meter(self._device_state, split)

    @functools.cached_property
    def _signal_meter(self) -> SignalMeter:
        return SignalMeter(self.adapter, get_logged_kernels(self.metadata, self.predictor))

    @functools.cached_property
    def _device_state(self) -> InferenceState:
        return jax.device_put(self.predictor)

    @functools.cached_property
    def _logits_fn(self) -> Callable[[np.ndarray], jax.Array]:
        return ops.jit_with_fixed_weights(self._compute_logits, self._device_state)

    def _compute_logits(self, state: InferenceState, pixels: jax.Array) -> jax.Array:
        self.require_classifier()
        with ops.use_full_precision():
            return state.compute_logits(self.adapter, pixels)

    def _validate_pixels(self, pixels: ArrayLike) -> np.ndarray:
        pixels = np.asarray(pixels)
        # Floats are rejected, because values in [0, 1] would silently give wrong logits.
        if pixels.dtype != np.uint8 or pixels.shape[1:] != self.image_shape:
            height, width, channels = self.image_shape
            raise ValueError(
                f"pixels must be a uint8 array of shape (N, {height}, {width}, {channels}), got "
                f"{pixels.dtype} of shape {pixels.shape}."
            )
        return pixels


def load_model(
    workdir: str | Path, *, best: bool = False, network: NetworkFactory | str | None = None
) -> TrainedModel:
    """Loads a trained model from a run or an export. It logs a warning if the run is unfinished.

    It executes no code other than `network`.

    Args:
        workdir: A run directory, a safetensors export, a directory from `hopejax export`, or the
            name "OWNER/NAME[@REVISION]" of such a directory on the Hugging Face Hub.
        best: Whether to load the checkpoint with the lowest test error instead of the latest.
        network: The custom network that was passed to `train_and_evaluate`, or "FILE.py:NAME".
            It must be None for a built-in network.

    Returns:
        A `TrainedModel`.

    Raises:
        HopejaxError: If `workdir` has no readable weights or cannot be downloaded, or if `network`
            is missing, unexpected, or different from the one that was trained.

    Examples:
        >>> model = load_model("runs/example")
        >>> model.image_shape, len(model.class_names)
        ((28, 28, 1), 10)
    """
    directory = open_run_or_export(resolve_model_path(workdir))
    metadata = directory.read_metadata()
    if network is not None and is_builtin_network(metadata.config):
        raise HopejaxError(
            f"network must be omitted for the run in {workdir}, which uses the built-in network "
            f"{metadata.config.network}, got {network!r}."
        )
    _, network = resolve_network(metadata.config, network)
    restored_run = RestoredRun(metadata, *restore_weights(directory, best=best))
    model = TrainedModel(restored_run, directory.path, network)
    if metadata.network.signature:
        fingerprint = upgrade_fingerprint(metadata.network.signature, metadata.versions)
        model.adapter.validate_predictions(fingerprint)
    elif network:
        logger.warning(
            "%s has no fingerprint of its network, so only the shapes of %s have been validated.",
            workdir,
            model.adapter.name,
        )
    is_final = best or metadata.conversion or isinstance(directory, Export)
    last_epoch = get_last_epoch(model.history)
    if not is_final and last_epoch < model.config.epochs:
        logger.warning(
            "This run has finished %d of its %d epochs. Using its weights at step %d.",
            last_epoch,
            model.config.epochs,
            model.step,
        )
    return model

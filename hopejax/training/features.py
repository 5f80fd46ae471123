"""Fits a run's unsupervised patch features, and precomputes those or a frozen backbone's."""

import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from hopejax import ops
from hopejax.config.fields import is_transformer
from hopejax.data import ArraySplit, Split
from hopejax.errors import HopejaxError
from hopejax.factory import create_feature_spec, get_worker_count
from hopejax.models.features import (
    COLLECTION,
    MODULE_NAME,
    PatchFeatures,
    get_projection_shape,
    pool_features,
)
from hopejax.models.frozen import FrozenBackboneAdapter
from hopejax.models.specs import PatchFeaturesSpec
from hopejax.runs.train_state import InferenceState, TrainState
from hopejax.training.class_weights import compute_class_weights
from hopejax.training.initialization import create_zero_state, get_state_shapes
from hopejax.training.input_pipeline import create_padded_indices
from hopejax.training.ridge import fit_ridge_classifier
from hopejax.training.setup import TrainingSetup
from hopejax.training.stopping import Interrupted, StopSignal
from hopejax.unsupervised.fitting import fit_patch_layer

_MAX_FIT_VALUES = 2**26  # pixel values in the images that the features are fitted to
_MAX_STATISTICS_IMAGES = 2048
_VARIANCE_FLOOR = 0.01  # Relative to the mean variance. It limits the scale of sparse features.
_MAX_CACHE_BYTES = 8 << 30
_PIXELS_PER_BATCH = 2**18

logger = logging.getLogger("hopejax")


class _FeatureExtractor(NamedTuple):
    """Holds the compiled function from a state and pixels to features (N, `num_features`)."""

    num_features: int
    extract_fn: Callable[[InferenceState, np.ndarray], jax.Array]


def fit_features(setup: TrainingSetup, state: TrainState) -> TrainState:
    """Fits the unsupervised patch feature extractor of `config.features` to the training images.

    Args:
        setup: The training setup.
        state: A newly initialized state.

    Returns:
        `state` with the fitted feature layer, or unchanged if the config has no features.

    Raises:
        HopejaxError: If the images have too few distinct patches to fit `config.components`.
    """
    config = setup.config
    spec = create_feature_spec(config)
    if spec is None:
        return state
    logger.info("Learning %d features (%s) without labels.", spec.components, config.features)
    split = setup.dataset.train
    image_shape = setup.dataset.image_shape
    max_images = max(1, _MAX_FIT_VALUES // math.prod(image_shape))
    indices = np.random.RandomState(config.seed).permutation(len(split))[:max_images]
    (batch,) = split.batches(indices[None], training=True, workers=get_worker_count(config))
    images = np.asarray(jax.jit(InferenceState.normalize)(state.predictor, batch.images))
    try:
        weights = fit_patch_layer(
            config.features,
            images,
            get_projection_shape(spec, image_shape[-1]),
            spec.components,
            config.active_features,
            config.seed,
        )
    except ValueError as error:
        raise HopejaxError(
            f"Cannot fit config.features={config.features} to the training images. {error}"
        ) from error

    features = np.asarray(jax.jit(pool_features)(images[:_MAX_STATISTICS_IMAGES], *weights))
    variance = features.var(0)
    variance_floor = _VARIANCE_FLOOR * variance.mean() or 1
    projection, kernel, bias = jax.device_get(weights)
    variables = {
        "projection": projection,
        "kernel": kernel,
        "bias": bias,
        "mean": features.mean(0),
        "scale": 1 / np.sqrt(variance + variance_floor),
    }
    return state._replace(collections={COLLECTION: {MODULE_NAME: variables}})


def precompute_features(
    setup: TrainingSetup, predictor: InferenceState, stop_signal: StopSignal
) -> TrainingSetup:
    """Precomputes the features of both splits, so that the train step need not extract them.

    Args:
        setup: The training setup.
        predictor: The state that holds the fitted feature layer or the frozen backbone.
        stop_signal: Polled after each batch. If it is set, the extraction is cancelled.

    Returns:
        `setup` with splits of features. It is unchanged if the features cannot be cached, or if
        the extraction was cancelled.

    Raises:
        Interrupted: If the extraction of a frozen backbone's features is cancelled.
    """
    extractor = _create_feature_extractor(setup)
    if extractor is None:
        return setup
    logger.info("Extracting %d features from each image.", extractor.num_features)
    predictor = jax.device_put(predictor)
    worker_count = get_worker_count(setup.config)

    def is_cancelled() -> bool:
        # Several hosts must compile the same step, so none may cancel independently.
        return setup.mesh.host_count == 1 and stop_signal.is_set()

    def extract_split_features(split: Split, training: bool) -> ArraySplit:
        features = np.empty((len(split), extractor.num_features), np.float32)
        labels = np.empty(len(split), np.int32)
        indices = create_padded_indices(len(split), _get_extraction_batch_size(setup))
        batches = split.batches(indices, training=training, workers=worker_count)
        end = 0
        with contextlib.closing(batches):
            for batch in tqdm(batches, total=len(indices), leave=False, disable=None):
                batch_features = np.asarray(extractor.extract_fn(predictor, batch.images))
                start = end
                end += int(batch.valid.sum())
                features[start:end] = batch_features[batch.valid]
                labels[start:end] = batch.labels[batch.valid]
                if is_cancelled():
                    break
        return ArraySplit(features[:end], labels[:end])

    train = extract_split_features(setup.train, training=True)
    test = extract_split_features(setup.test, training=False)
    if is_cancelled():
        if setup.config.freeze_backbone:  # Its step cannot run on images.
            raise Interrupted(0, stop_signal.signal_number)
        return setup
    return dataclasses.replace(setup, train=train, test=test)


def fit_classifier(setup: TrainingSetup, state: TrainState) -> TrainState:
    """Returns `state` with a classifier that is fitted to the features of a frozen backbone.

    `setup` must be a result of `precompute_features`.
    """
    train = setup.train
    assert isinstance(setup.adapter, FrozenBackboneAdapter) and isinstance(train, ArraySplit)
    class_names = setup.dataset.class_names
    class_weights = compute_class_weights(setup.config.class_weights, train, class_names)
    if class_weights is None:
        class_weights = np.ones(len(class_names))
    layer_params = fit_ridge_classifier(train.images, train.labels, class_weights)
    classifier = {setup.adapter.classifier_name: layer_params}
    averaged_params = state.averaged_params and state.averaged_params | classifier
    return state._replace(params=state.params | classifier, averaged_params=averaged_params)


def substitute_dummy_features(setup: TrainingSetup) -> TrainingSetup:
    """Returns `setup` with all-ones feature vectors as its training split, for benchmarking.

    `setup` is returned unchanged if `precompute_features` would not cache its features.
    """
    extractor = _create_feature_extractor(setup)
    if extractor is None:
        return setup
    features = np.ones((len(setup.train), extractor.num_features), np.float32)
    labels = np.zeros(len(features), np.int32)
    return dataclasses.replace(setup, train=ArraySplit(features, labels))


def estimate_extraction_seconds(setup: TrainingSetup) -> float:
    """Estimates the duration of `precompute_features` for `setup` by timing one batch.

    Returns 0 if the features of `setup` would not be precomputed.
    """
    extractor = _create_feature_extractor(setup)
    if extractor is None:
        return 0.0
    pixels = np.zeros((_get_extraction_batch_size(setup), *setup.dataset.image_shape), np.uint8)
    predictor = jax.device_put(create_zero_state(get_state_shapes(setup)).predictor)
    extractor.extract_fn(predictor, pixels).block_until_ready()  # compiles
    start_time = time.perf_counter()
    extractor.extract_fn(predictor, pixels).block_until_ready()
    seconds_per_image = (time.perf_counter() - start_time) / len(pixels)
    return seconds_per_image * (len(setup.train) + len(setup.test))


def _create_feature_extractor(setup: TrainingSetup) -> _FeatureExtractor | None:
    """Creates the extractor of the frozen backbone or the patch feature layer of `setup`.

    Returns None if the config has neither. For patch features, it also returns None if the config
    enables augmentation, or if the features of both splits would exceed `_MAX_CACHE_BYTES`.
    """
    adapter = setup.adapter
    if isinstance(adapter, FrozenBackboneAdapter):
        options = ops.get_compiler_options(large_products=is_transformer(setup.config))
        extract_fn = functools.partial(_extract_backbone_features, adapter)
        return _FeatureExtractor(
            adapter.num_features, jax.jit(extract_fn, compiler_options=options)
        )
    spec = create_feature_spec(setup.config)
    if spec is None or setup.config.augment or setup.custom_parts.augment_fn:
        return None
    cache_bytes = 4 * (len(setup.train) + len(setup.test)) * spec.num_features
    if cache_bytes > _MAX_CACHE_BYTES:
        return None
    return _FeatureExtractor(spec.num_features, functools.partial(_extract_features, spec))


def _extract_backbone_features(
    adapter: FrozenBackboneAdapter, predictor: InferenceState, pixels: jax.Array
) -> jax.Array:
    return adapter.compute_features(predictor.variables, predictor.normalize(pixels))


@functools.partial(jax.jit, static_argnums=0)
def _extract_features(spec: PatchFeaturesSpec, predictor: InferenceState, pixels: jax.Array) -> Any:
    variables = {COLLECTION: predictor.collections[COLLECTION][MODULE_NAME]}
    return PatchFeatures(spec).apply(variables, predictor.normalize(pixels))


def _get_extraction_batch_size(setup: TrainingSetup) -> int:
    pixels_per_image = math.prod(setup.dataset.image_shape[:2])
    return int(np.clip(_PIXELS_PER_BATCH // pixels_per_image, 1, len(setup.train)))

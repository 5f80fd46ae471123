"""Reads the images of a run's most confident mistakes from its dataset, for a report."""

import logging
from collections.abc import Iterator

import numpy as np
from PIL import Image

from hopejax.data import Dataset, Split, StreamedSplit
from hopejax.data.dataset import ARRAY_DATASET_NAME, iterate_successful_results
from hopejax.data.decoding.preprocess import Preprocessor
from hopejax.data.image_keys import read_all_keys
from hopejax.errors import HopejaxError
from hopejax.factory import get_preprocessing_options, get_worker_count
from hopejax.runs import legacy
from hopejax.runs.directory import RunDirectory
from hopejax.runs.error_analysis import ErrorAnalysis
from hopejax.runs.provenance import find_candidate_paths

_MAX_THUMBNAIL_SIZE = 112

logger = logging.getLogger("hopejax")


def read_mistake_images(
    directory: RunDirectory, analysis: ErrorAnalysis, dataset: Dataset | None
) -> dict[int, np.ndarray]:
    """Reads small copies of the misclassified images, which it finds by the hash of their pixels.

    Args:
        directory: The run directory.
        analysis: The run's error analysis.
        dataset: The run's dataset, or None to open the one that its config names.

    Returns:
        uint8 RGB images (H, W, 3) by the index of their mistake. An image that the dataset no
        longer contains is omitted, with a logged warning.

    Raises:
        HopejaxError: If `dataset` is None and the run's dataset cannot be opened.
    """
    if analysis.mistake_thumbnails is not None:
        return dict(enumerate(analysis.mistake_thumbnails))
    images: dict[int, np.ndarray] = {}
    if analysis.mistake_keys is None:
        return images
    for split in [dataset.test] if dataset else _iterate_run_splits(directory):
        for mistake_index, key in enumerate(analysis.mistake_keys):
            indices = np.flatnonzero(split.keys == key)
            if len(indices):
                (batch,) = split.batches(indices[None, :1], workers=0)
                images[mistake_index] = _create_thumbnail(batch.images[0])
        if len(images) == len(analysis.mistake_keys):
            return images
    logger.warning(
        "The dataset lacks %d of the misclassified images of %s, so the report omits them.",
        len(analysis.mistake_keys) - len(images),
        directory.path,
    )
    return images


def _iterate_run_splits(directory: RunDirectory) -> Iterator[Split]:
    """Yields the test images and then the training images of the dataset of a run's `directory`.

    They are preprocessed as in the run, which may have held its test images out of either.
    """
    metadata = directory.read_metadata()
    config = metadata.config
    if config.dataset == ARRAY_DATASET_NAME:
        raise HopejaxError(
            f"images must be the dataset of the run in {directory.path}, which was trained on "
            "in-memory arrays, got True. Call write_report(workdirs, output, images=dataset)."
        )
    data_dir = find_candidate_paths(config.data_dir, directory)[0]
    raw_datasets = iterate_successful_results(
        lambda name: legacy.locate_run_dataset(metadata, name, data_dir)[0],
        find_candidate_paths(config.dataset, directory),
    )
    preprocessor = Preprocessor(metadata.image_shape, **get_preprocessing_options(config))
    for raw_dataset in raw_datasets:
        for source in filter(None, (raw_dataset.test, raw_dataset.train)):
            records = read_all_keys(source, get_worker_count(config))
            yield StreamedSplit(source, preprocessor, records)


def _create_thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Converts uint8 `pixels` (H, W, C) to a small RGB image, which is gray unless C is 3."""
    if pixels.shape[2] != 3:
        pixels = pixels.mean(2).astype(np.uint8)
    image = Image.fromarray(pixels).convert("RGB")
    image.thumbnail((_MAX_THUMBNAIL_SIZE, _MAX_THUMBNAIL_SIZE))
    return np.asarray(image)

"""Loads and samples the unlabelled images that calibrate and evaluate a conversion."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hopejax.conversion.source_model import SourceModel
from hopejax.data import find_images, read_image
from hopejax.data.decoding.preprocess import Crop, Preprocessor, read_resized_image
from hopejax.data.image_keys import UNREADABLE, match_records, read_all_keys
from hopejax.data.sources import FileSource, PackedNames
from hopejax.errors import HopejaxError
from hopejax.factory import get_preprocessing_options
from hopejax.models.costs import Shape
from hopejax.support.system import count_available_cores
from hopejax.support.text import escape_control_characters

_MIN_IMAGES = 5
_MAX_IMAGES = 1000
_ZOOM_RANGE = (0.6, 1.4)  # Relative to the scale of a preprocessed test image.

logger = logging.getLogger("hopejax")


class CalibrationImages(NamedTuple):
    """Holds the calibration images and the held-out images of one conversion.

    Attributes:
        train: uint8 calibration images (H, W, C), resized like test images but not cropped.
        train_keys: uint64 hashes of the pixels of the `train` images.
        held_out: Images for measuring agreement with the source, preprocessed like test images.
    """

    train: Sequence[np.ndarray]
    train_keys: np.ndarray
    held_out: Sequence[np.ndarray] = ()

    def sample_crops(self, rng: np.random.Generator, count: int, shape: Shape) -> np.ndarray:
        """Samples `count` crops of `shape` from `train`, with random position, scale and flip.

        `rng` supplies the random values.
        """
        crops = []
        for index in rng.choice(len(self.train), count).tolist():
            image = self.train[index]
            zoom = np.exp(rng.uniform(*np.log(_ZOOM_RANGE)))
            x, y, flip_sample = rng.random(3)
            preprocess = Preprocessor(shape, round(min(image.shape[:2]) * zoom))
            crops.append(preprocess(image, Crop(x, y, bool(flip_sample < 0.5))))
        return np.stack(crops)


def sample_evenly_spaced_indices(length: int, max_count: int) -> np.ndarray:
    """Returns at most `max_count` evenly spaced indices in [0, `length`)."""
    return np.linspace(0, length, min(length, max_count), endpoint=False).astype(int)


def load_calibration_images(
    images: str | Path | Sequence[str | Path], source_model: SourceModel, holdout: float
) -> CalibrationImages:
    """Loads calibration images, skipping duplicates, unreadable files and the source's test images.

    Args:
        images: A directory or a sequence of files. At most 1,000 files are read.
        source_model: The network to convert, which determines the preprocessing.
        holdout: Fraction of the images to hold out.

    Returns:
        The calibration and held-out images. A hash of its pixels assigns each image to one set.

    Raises:
        HopejaxError: If fewer than 5 images remain.
    """
    files = find_images(images) if isinstance(images, str | Path) else images
    paths = [
        str(Path(files[index]).absolute())
        for index in sample_evenly_spaced_indices(len(files), _MAX_IMAGES)
    ]
    candidate_indices, keys = _select_candidates(paths, source_model.keys.tested_on)
    config = source_model.config
    height, width, channels = source_model.image_shape
    shorter_side = max(config.resize_size, height, width)

    def read_uncropped_image(index: int) -> np.ndarray | None:
        try:
            return read_resized_image(paths[index], shorter_side, channels, config.white_level)
        except HopejaxError as error:
            logger.warning("Skipping a calibration image: %s", escape_control_characters(error))
            return None

    def read_center_crop(index: int) -> np.ndarray:
        options = get_preprocessing_options(config)
        return read_image(paths[index], source_model.image_shape, **options)

    with ThreadPoolExecutor(count_available_cores()) as pool:
        results = zip(
            candidate_indices, pool.map(read_uncropped_image, candidate_indices), strict=True
        )
        images_by_index = {index: image for index, image in results if image is not None}
        image_count = len(images_by_index)
        if image_count < _MIN_IMAGES:
            raise HopejaxError(
                f"images must contain at least {_MIN_IMAGES} distinct readable images that are not "
                f"test images of the source model, got {image_count}. Pass about 100 images."
            )
        held_out_count = min(round(holdout * image_count), image_count - 1)
        held_out_indices, train_indices = np.split(list(images_by_index), [held_out_count])
        return CalibrationImages(
            train=[images_by_index[index] for index in train_indices],
            train_keys=keys[train_indices],
            held_out=list(pool.map(read_center_crop, held_out_indices)),
        )


def _select_candidates(paths: list[str], test_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Selects the distinct images among `paths` whose hashes are not in `test_keys`.

    Returns:
        The indices of the selected images, and the pixel hashes of all `paths`. The indices are
        sorted by hash, which is pseudorandom and independent of the file names. Unreadable files
        come last, so that the caller reports each of them.
    """
    source = FileSource(Path("/"), PackedNames.from_strings(paths), np.zeros(len(paths), np.int32))
    records = read_all_keys(source, workers=None)
    keys = records["content"]
    _, unique_indices = np.unique(keys, return_index=True)
    readable_indices = unique_indices[keys[unique_indices] != UNREADABLE]
    indices = np.append(readable_indices, np.flatnonzero(keys == UNREADABLE))
    is_test_image = match_records(records[indices], test_keys)
    if is_test_image.any():
        logger.info("Excluding %d test images of the source run.", is_test_image.sum())
    return indices[~is_test_image], keys

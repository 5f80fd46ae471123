"""Batched classification of image files."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hopejax.errors import HopejaxError
from hopejax.inference.model import TrainedModel
from hopejax.support.system import count_available_cores


class Prediction(NamedTuple):
    """The result of `predict_files` for one file.

    Attributes:
        file: Path of the image file.
        top: Probabilities by class name, in descending order. Empty if the file is unreadable.
        error: The error message if the file is unreadable, and None otherwise.
    """

    file: str
    top: dict[str, float]
    error: str | None


def predict_files(
    model: TrainedModel, files: Sequence[str | Path], top: int = 3
) -> Iterator[Prediction]:
    """Classifies image files lazily, decoding the next batch while the current one is computed.

    Args:
        model: A model from `load_model`.
        files: Paths of image files, such as those from `hopejax.data.find_images`.
        top: Maximum number of classes per prediction.

    Yields:
        A `Prediction` for each file, in order. An unreadable file sets its `error` field.

    Raises:
        TypeError: If `files` is a single path.
        HopejaxError: If `top` < 1, or the model has no classifier.

    Examples:
        >>> from hopejax.analysis import load_model
        >>> model = load_model("runs/example")
        >>> for prediction in predict_files(model, ["clothes/Trouser/0.png"], top=1):
        ...     print(prediction.file, list(prediction.top))
        clothes/Trouser/0.png ['Trouser']
    """
    if isinstance(files, str | Path):
        raise TypeError(
            f"files must be a sequence of paths, got the single path {str(files)!r}. "
            "hopejax.data.find_images lists the images in a directory."
        )
    if top < 1:
        raise HopejaxError(f"top must be >= 1, got {top}.")
    batch_size = model.choose_batch_size(len(files))
    thread_count = min(batch_size, count_available_cores())

    def read_chunk(start: int, stop: int) -> list[np.ndarray | str]:
        return [_try_read_image(model, file) for file in files[start:stop]]

    with ThreadPoolExecutor(thread_count) as pool:

        def prefetch_batch(start: int) -> Iterator[list[np.ndarray | str]]:
            bounds = start + batch_size * np.arange(thread_count + 1) // thread_count
            return pool.map(read_chunk, bounds[:-1], bounds[1:])

        pending_chunks = prefetch_batch(0)
        for start in range(0, len(files), batch_size):
            images = [image for chunk in pending_chunks for image in chunk]
            pending_chunks = prefetch_batch(start + batch_size)
            # The last batch is padded too, so that only one batch size is compiled.
            pixels = np.zeros((batch_size, *model.image_shape), np.uint8)
            for index, image in enumerate(images):
                if not isinstance(image, str):
                    pixels[index] = image
            batch_files = files[start : start + batch_size]
            for file, image, logits in zip(batch_files, images, model(pixels), strict=False):
                if isinstance(image, str):
                    yield Prediction(str(file), top={}, error=image)
                else:
                    probabilities = _compute_top_probabilities(logits, model.class_names, top)
                    yield Prediction(str(file), top=probabilities, error=None)


def _try_read_image(model: TrainedModel, file: str | Path) -> np.ndarray | str:
    """Reads the image `file` with the preprocessing of `model`.

    Returns:
        The pixels, or the error message as a string if the file is unreadable.
    """
    try:
        return model.read(file)
    except HopejaxError as error:
        return str(error)


def _compute_top_probabilities(
    logits: np.ndarray, class_names: Sequence[str], top: int
) -> dict[str, float]:
    """Computes the softmax of `logits`, and returns the `top` largest probabilities.

    The result is keyed by the entries of `class_names`, in descending order of probability.
    """
    exponentials = np.exp(logits.astype(np.float64) - logits.max())
    probabilities = exponentials / exponentials.sum()
    top_labels = np.argsort(-logits, kind="stable")[:top]
    return {class_names[label]: float(probabilities[label]) for label in top_labels}

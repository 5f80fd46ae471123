"""Defines splits, which read batches of images and labels by index."""

import contextlib
import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hopejax.data.decoding.images import is_blank
from hopejax.data.decoding.preprocess import Preprocessor
from hopejax.data.image_keys import read_keys
from hopejax.data.loader.decoder import Decoder, DecodeRequest, DecodeResult
from hopejax.data.loader.workers import ParallelDecoder, should_use_workers
from hopejax.data.sources import ArraySource, Source
from hopejax.errors import HopejaxError
from hopejax.support.text import escape_control_characters

_MAX_FAILURE_FRACTION = 0.05
# Extra failures allowed, so that a few corrupt files early in an epoch do not exceed the fraction.
_FAILURE_ALLOWANCE = 10

logger = logging.getLogger("hopejax")


class Batch(NamedTuple):
    """Holds one batch of images and labels from `Split.batches`.

    Attributes:
        images: uint8 pixels (B, H, W, C).
        labels: int32 class indices (B,).
        valid: Boolean mask (B,). It is False for padding and unreadable images, whose pixels and
            label are 0.

    Examples:
        >>> split = ArraySplit(np.ones((2, 8, 8, 3), np.uint8), np.array([3, 5], np.int32))
        >>> batch = next(split.batches(np.array([[1, -1]])))
        >>> batch.labels.tolist(), batch.valid.tolist()
        ([5, 0], [True, False])
    """

    images: np.ndarray
    labels: np.ndarray
    valid: np.ndarray


class Split(ABC):
    """A set of labelled images that is read in batches. `len(split)` is the number of images.

    Attributes:
        records: A structured array (N,) of `image_keys.RECORD_DTYPE`, with the hashes and the label
            of each image. It is never None for a split of an opened dataset.

    Examples:
        >>> from hopejax.data import open_dataset
        >>> split = open_dataset("fashion_mnist_subset", image_size=28).test
        >>> isinstance(split, Split), len(split), split.keys.shape
        (True, 1000, (1000,))
    """

    records: np.ndarray | None = None

    @property
    def keys(self) -> np.ndarray | None:
        """The uint64 (N,) content hashes, which are equal for images with equal pixels."""
        return None if self.records is None else self.records["content"]

    @property
    def known_labels(self) -> np.ndarray | None:
        """The int32 (N,) class indices, or None if they are only stored inside the records."""
        return None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batches(
        self,
        indices: np.ndarray,
        *,
        training: bool = False,
        crop_seed: tuple[int, ...] | None = None,
        min_crop_scale: float | None = None,
        workers: int | None = None,
    ) -> Generator[Batch, None, None]:
        """Reads the examples at `indices`, one batch per row.

        Args:
            indices: Integer array (steps, batch) of example indices. -1 is padding.
            training: Whether to replace an unreadable image with another, instead of marking it
                as invalid.
            crop_seed: Seed for a random crop and flip, which depend only on it and on the
                example's index. It applies to a dataset opened with `resize_size`. None takes
                the center crop.
            min_crop_scale: Makes the random crop a random resized crop, whose area is at least
                this fraction of the image's. None keeps the size of the center crop.
            workers: Number of decoding processes. None is one per core, and 0 decodes in the
                calling process.

        Yields:
            A `Batch` for each row of `indices`.

        Raises:
            HopejaxError: If too many images are unreadable, or `min_crop_scale` is not in (0, 1].
            IndexError: If an index is >= `len(self)`.

        Examples:
            >>> from hopejax.data import open_dataset
            >>> split = open_dataset("fashion_mnist_subset", image_size=28).test
            >>> for batch in split.batches(np.array([[0, 1], [2, -1]])):
            ...     print(batch.images.shape, batch.valid.tolist())
            (2, 28, 28, 1) [True, True]
            (2, 28, 28, 1) [True, False]
        """


@dataclass(frozen=True, eq=False)
class ArraySplit(Split):
    """A split whose images are in memory. `from_arrays` creates one from validated arrays.

    Attributes:
        images: uint8 pixels (N, H, W, C).
        labels: int32 class indices (N,).
        source_records: The hashes and labels of the images before resizing, or None to compute them
            from `images`.

    Examples:
        >>> len(ArraySplit(np.zeros((4, 8, 8, 3), np.uint8), np.zeros(4, np.int32)))
        4
    """

    images: np.ndarray
    labels: np.ndarray
    source_records: np.ndarray | None = None

    @functools.cached_property
    def records(self) -> np.ndarray:  # type: ignore[override]
        """The (N,) hashes and labels of the images before resizing, as `RECORD_DTYPE`."""
        return self.pixel_records if self.source_records is None else self.source_records

    @functools.cached_property
    def pixel_records(self) -> np.ndarray:
        """The (N,) hashes and labels of `images` after any resizing, as `RECORD_DTYPE`."""
        source = ArraySource(self.images, self.labels)
        if self.source_records is not None and _has_equal_keys(source, self.source_records):
            return self.source_records
        return read_keys(source, range(len(self)))

    @property
    def known_labels(self) -> np.ndarray:
        """The int32 (N,) class indices."""
        return self.labels

    def __len__(self) -> int:
        return len(self.labels)

    def batches(
        self,
        indices: np.ndarray,
        *,
        training: bool = False,
        crop_seed: tuple[int, ...] | None = None,
        min_crop_scale: float | None = None,
        workers: int | None = None,
    ) -> Generator[Batch, None, None]:
        """Yields a `Batch` with a copy of the examples at each row of `indices`.

        The other arguments are ignored, because the images are already decoded.
        """
        for batch_indices in indices:
            is_padding = batch_indices < 0
            images = self.images[batch_indices]
            labels = self.labels[batch_indices]
            images[is_padding] = 0
            labels[is_padding] = 0
            yield Batch(images, labels, ~is_padding)


def _has_equal_keys(source: ArraySource, records: np.ndarray) -> bool:
    """Returns whether the hashes in `records` match the pixels of the images in `source`.

    All images of a split are preprocessed identically, so only the first image with more than one
    color is compared. Resizing can leave the bytes of a single-color image unchanged.
    """
    for index, image in enumerate(source.images):
        if not is_blank(image):
            return bool(read_keys(source, [index])[0] == records[index])
    return False


class SplitSubset(Split):
    """A view of the images of `split` that the boolean `mask` selects."""

    def __init__(self, split: Split, mask: np.ndarray) -> None:
        self._split = split
        self._indices = np.flatnonzero(mask)
        self.records = None if split.records is None else split.records[mask]

    def __len__(self) -> int:
        return len(self._indices)

    @property
    def known_labels(self) -> np.ndarray | None:
        """The class indices of the selected images, or None if the parent split has none."""
        labels = self._split.known_labels
        return None if labels is None else labels[self._indices]

    def batches(self, indices: np.ndarray, **options: Any) -> Generator[Batch, None, None]:
        """Reads the examples at `indices` of the subset. See `Split.batches` for `options`."""
        parent_indices = np.where(indices < 0, -1, self._indices[indices])
        return self._split.batches(parent_indices, **options)


class StreamedSplit(Split):
    """A split that decodes its images on demand, and prefetches a few batches.

    Args:
        source: The stored records.
        preprocess: The transform that decodes, resizes and crops each image.
        records: The hashes and labels of the images in `source`, or None if they are unknown.

    Examples:
        >>> from hopejax.data import open_dataset
        >>> split = open_dataset("fashion_mnist_subset", image_size=24, resize_size=28).test
        >>> type(split).__name__, next(split.batches(np.array([[0, 1]]), workers=0)).images.shape
        ('StreamedSplit', (2, 24, 24, 1))
    """

    def __init__(
        self, source: Source, preprocess: Preprocessor, records: np.ndarray | None = None
    ) -> None:
        self._decoder = Decoder(source, preprocess)
        self.records = records
        self._error_by_index: dict[int, str] = {}

    @property
    def known_labels(self) -> np.ndarray | None:
        """The class indices, or None if they are only stored inside the records."""
        return self._decoder.source.labels

    def __len__(self) -> int:
        return len(self._decoder.source)

    def batches(
        self,
        indices: np.ndarray,
        *,
        training: bool = False,
        crop_seed: tuple[int, ...] | None = None,
        min_crop_scale: float | None = None,
        workers: int | None = None,
    ) -> Generator[Batch, None, None]:
        """Decodes the examples at `indices`, and yields one `Batch` per row.

        `Split.batches` describes the other arguments.
        """
        if not indices.size:
            return
        if indices.max() >= len(self):
            raise IndexError(
                f"indices must be less than the split's length {len(self)}, got {indices.max()}."
            )
        if min_crop_scale is not None and not 0 < min_crop_scale <= 1:
            raise HopejaxError(f"min_crop_scale must be in (0, 1], got {min_crop_scale}.")
        batch_size = indices.shape[1]
        requests = (
            DecodeRequest(row.tolist(), training, crop_seed, min_crop_scale) for row in indices
        )
        if should_use_workers(workers):
            decoded_batches = self._parallel_decoder.decode_batches(requests, batch_size, workers)
        else:
            decoded_batches = self._decode_batches_in_process(requests)

        example_count = 0
        failure_count = 0
        with contextlib.closing(decoded_batches):
            for batch_indices, (images, results) in zip(indices, decoded_batches, strict=True):
                example_count += batch_size
                for result in results:
                    failure_count += result.failure_count
                    self._log_new_errors(result.error_by_index)
                labels = np.array(
                    [label for result in results for label in result.labels], np.int32
                )
                valid = labels >= 0
                if (
                    failure_count > _FAILURE_ALLOWANCE + _MAX_FAILURE_FRACTION * example_count
                    or len(self._error_by_index) > len(self) / 2
                    or (training and not valid[batch_indices >= 0].all())
                ):
                    raise self._create_unreadable_error()
                images[~valid] = 0
                labels[~valid] = 0
                yield Batch(images, labels, valid)

    @functools.cached_property
    def _parallel_decoder(self) -> ParallelDecoder:
        return ParallelDecoder(self._decoder)

    def _decode_batches_in_process(
        self, requests: Iterable[DecodeRequest]
    ) -> Generator[tuple[np.ndarray, list[DecodeResult]], None, None]:
        for request in requests:
            images = np.empty((len(request.indices), *self._decoder.preprocess.shape), np.uint8)
            result = self._decoder(request, images.__setitem__)
            yield images, [result]

    def _log_new_errors(self, error_by_index: dict[int, str]) -> None:
        """Logs a warning for each record in `error_by_index` that has not failed before."""
        for index, message in error_by_index.items():
            if index not in self._error_by_index:
                self._error_by_index[index] = message
                logger.warning("Skipping %s", escape_control_characters(message))

    def _create_unreadable_error(self) -> HopejaxError:
        first_error = self._error_by_index[min(self._error_by_index)]
        return HopejaxError(
            f"Cannot read the split because too many images are unreadable: expected at most "
            f"{_MAX_FAILURE_FRACTION:.0%} of those read, got {len(self._error_by_index)} so far, "
            f"such as {first_error}"
        )

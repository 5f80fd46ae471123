"""Decodes and crops the images of a batch, replacing unreadable images during training."""

import hashlib
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hopejax.data.decoding.preprocess import CENTER_CROP, Crop, Preprocessor, format_error_reason
from hopejax.data.decoding.resized_crop import ResizedCrop
from hopejax.data.sources import Source

_MAX_FALLBACK_ATTEMPTS = 20


class DecodeRequest(NamedTuple):
    """Specifies the records to decode for a batch, or for a slice of one.

    Attributes:
        indices: Record indices. -1 is padding.
        training: Whether to replace an unreadable record with another, pseudorandomly chosen
            record.
        crop_seed: Seed of the random crops and flips. None selects the center crop.
        min_crop_scale: Minimum area fraction of a random resized crop. None keeps the size fixed.
    """

    indices: list[int]
    training: bool
    crop_seed: tuple[int, ...] | None
    min_crop_scale: float | None


class DecodeResult(NamedTuple):
    """Holds the labels and the errors from decoding a `DecodeRequest`.

    Attributes:
        labels: Class index for each requested index, or -1 if no image was written.
        failure_count: Number of requested records that were unreadable.
        error_by_index: Location and cause of each failure, including those of fallback records.
    """

    labels: list[int]
    failure_count: int
    error_by_index: dict[int, str]


@dataclass(frozen=True, eq=False)
class Decoder:
    """Reads records from `source` and applies `preprocess` to them."""

    source: Source
    preprocess: Preprocessor

    def __call__(
        self, request: DecodeRequest, write_fn: Callable[[int, np.ndarray], object]
    ) -> DecodeResult:
        """Decodes and preprocesses the records in `request`.

        Args:
            request: The record indices and the decoding options.
            write_fn: Callback that receives each image's position in `request.indices` and its
                pixels.

        Returns:
            The labels, and the errors of the unreadable records.
        """
        labels = [-1] * len(request.indices)
        error_by_index: dict[int, str] = {}
        for position, index in enumerate(request.indices):
            for candidate in self._generate_candidate_indices(index, request.training):
                try:
                    pixels, label = self._load_example(candidate, request)
                # Decoders raise nearly every type of error on corrupt files.
                except Exception as error:
                    location = self.source.describe_record(candidate)
                    error_by_index[candidate] = f"{location}: {format_error_reason(error)}"
                else:
                    labels[position] = label
                    write_fn(position, pixels)
                    break
        failure_count = sum(index in error_by_index for index in request.indices)
        return DecodeResult(labels, failure_count, error_by_index)

    def _generate_candidate_indices(self, index: int, training: bool) -> Iterator[int]:
        """Yields the record indices to try for `index`, or nothing if it is -1 (padding).

        The first is `index` itself. If `training` is true, deterministic pseudorandom fallback
        indices follow.
        """
        if index < 0:
            return
        yield index
        if training:
            for attempt in range(_MAX_FALLBACK_ATTEMPTS):
                yield int(_hash_key_to_uniform(-1, attempt, index)[0] * len(self.source))

    def _load_example(self, index: int, request: DecodeRequest) -> tuple[np.ndarray, int]:
        stored_image, label = self.source.read_record(index)
        return self.preprocess(stored_image, self._sample_crop(index, request)), label

    def _sample_crop(self, index: int, request: DecodeRequest) -> Crop | ResizedCrop:
        if request.crop_seed is None or not self.preprocess.resize_size:
            return CENTER_CROP
        x, y, flip_sample = _hash_key_to_uniform(*request.crop_seed, index)
        if request.min_crop_scale is None:
            return Crop(x, y, flip_sample < 0.5)
        return ResizedCrop(int(x * 2**32), request.min_crop_scale, flip_sample < 0.5)


def _hash_key_to_uniform(*key: int) -> list[float]:
    """Hashes `key` to three uniform samples in [0, 1), independently of the NumPy version."""
    message = str([int(component) for component in key]).encode()
    digest = hashlib.blake2b(message, digest_size=12).digest()
    return [word / 2**32 for word in struct.unpack("<3I", digest)]

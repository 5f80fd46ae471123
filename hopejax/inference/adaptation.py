"""Adapts a dataset to the channel count and the class indices of a trained model."""

import contextlib
import logging
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hopejax.data import Batch, Split
from hopejax.data.classes import find_class_indices
from hopejax.data.decoding.images import DecodedImage, convert_image_to_srgb
from hopejax.data.sources import format_examples
from hopejax.errors import HopejaxError

logger = logging.getLogger("hopejax")


@dataclass(frozen=True, eq=False)
class AdaptedSplit(Split):
    """A view of a split with converted channels and remapped labels.

    Attributes:
        split: The underlying split.
        num_channels: Channel count of the output images: 1 for grayscale, or 3 for RGB.
        label_map: The output label for each label of `split`, or None to keep the labels.
    """

    split: Split
    num_channels: int
    label_map: np.ndarray | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "records", self.split.records)

    @property
    def known_labels(self) -> np.ndarray | None:
        """The remapped labels, or None if they are unknown until the records are read."""
        labels = self.split.known_labels
        if labels is None or self.label_map is None:
            return labels
        return self.label_map[labels]

    def __len__(self) -> int:
        return len(self.split)

    def batches(self, indices: np.ndarray, **options: Any) -> Generator[Batch, None, None]:
        """Yields batches of the examples at `indices`, with converted channels and labels.

        `options` are passed to `Split.batches`.
        """
        with contextlib.closing(self.split.batches(indices, **options)) as batches:
            for images, labels, valid in batches:
                # The conversion is per pixel, so the batch can be concatenated into one image.
                stacked = DecodedImage(images.reshape(-1, *images.shape[2:]))
                pixels = convert_image_to_srgb(stacked, self.num_channels)
                if self.label_map is not None:
                    labels = np.where(valid, self.label_map[labels], 0)
                yield Batch(pixels.reshape(*images.shape[:3], self.num_channels), labels, valid)


def can_convert_channels(source_channels: int, target_channels: int) -> bool:
    """Returns whether images with `source_channels` can be converted to `target_channels`.

    That is the case only between grayscale (1 channel) and RGB (3 channels), in either direction.
    """
    return {source_channels, target_channels} == {1, 3}


def match_classes(names: Sequence[str], model_names: Sequence[str]) -> list[int]:
    """Returns the index of each of the class names `names` in `model_names`.

    Letter case and separators are ignored unless they distinguish two classes.

    Raises:
        HopejaxError: If a name has no match.
    """
    indices = find_class_indices(names, model_names).tolist()
    unknown_names = [name for name, index in zip(names, indices, strict=True) if index < 0]
    if unknown_names:
        raise HopejaxError(
            f"The model has no class {format_examples(unknown_names)}: the dataset's classes must "
            f"be among {format_examples(model_names)}. Use hopejax finetune to train it on other "
            "classes."
        )
    exact_names = set(model_names)
    inexact_names = [name for name in names if name not in exact_names]
    if inexact_names:
        logger.info(
            "Matched class names regardless of letter case and separators: %s.",
            format_examples(inexact_names),
        )
    return indices

"""Samples the box of a random resized crop, by the rule of torchvision's RandomResizedCrop."""

import math
import random
from typing import NamedTuple

_MAX_ASPECT_RATIO = 4 / 3
_MAX_ATTEMPTS = 10


class ResizedCrop(NamedTuple):
    """Specifies a crop of random area, aspect ratio and position, and whether it is flipped.

    Attributes:
        seed: Random seed of the box, which is sampled once the image's size is known.
        min_scale: Lower bound of the box's area, as a fraction of the image's.
        flip: Whether to flip the crop horizontally.
    """

    seed: int
    min_scale: float
    flip: bool = False

    def compute_min_image_side(self, crop_side: int) -> int:
        """Returns the image side at which all boxes are at least `crop_side` pixels on a side."""
        return math.ceil(crop_side / math.sqrt(self.min_scale / _MAX_ASPECT_RATIO))

    def sample_box(self, rows: int, columns: int) -> tuple[int, int, int, int]:
        """Returns the (top, left, height, width) of the box in an image of `rows` x `columns`.

        The area is uniform, and the aspect ratio is log-uniform in [3/4, 4/3]. If no attempt fits
        in the image, the result is the largest centered box with such a ratio.
        """
        # Python keeps the stream of random() in all versions, but not that of randrange().
        rng = random.Random(self.seed)
        for _ in range(_MAX_ATTEMPTS):
            area = rows * columns * rng.uniform(self.min_scale, 1)
            aspect_ratio = _MAX_ASPECT_RATIO ** rng.uniform(-1, 1)
            height = round(math.sqrt(area / aspect_ratio))
            width = round(math.sqrt(area * aspect_ratio))
            if 0 < height <= rows and 0 < width <= columns:
                top = int(rng.random() * (rows - height + 1))
                left = int(rng.random() * (columns - width + 1))
                return top, left, height, width
        height = min(rows, round(columns * _MAX_ASPECT_RATIO))
        width = min(columns, round(rows * _MAX_ASPECT_RATIO))
        return (rows - height) // 2, (columns - width) // 2, height, width

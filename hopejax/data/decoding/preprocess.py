"""Decodes, resizes, crops and flips a stored image to produce a network's input."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from hopejax.choices import CROP_MODES, INTERPOLATIONS
from hopejax.data.decoding.images import (
    MAX_PIXELS,
    DecodedImage,
    convert_image_to_srgb,
    decode_image,
)
from hopejax.data.decoding.resized_crop import ResizedCrop
from hopejax.data.sources import read_file
from hopejax.errors import HopejaxError


class Crop(NamedTuple):
    """Specifies the position of a crop, and whether it is flipped.

    Attributes:
        x: Horizontal position in [0, 1), from the left edge (0) to the right edge (1).
        y: Vertical position in [0, 1), from the top edge (0) to the bottom edge (1).
        flip: Whether to flip the crop horizontally.
    """

    x: float = 0.5
    y: float = 0.5
    flip: bool = False


CENTER_CROP = Crop()


@dataclass(frozen=True)
class Preprocessor:
    """Resizes an image and crops it to `shape`.

    Attributes:
        shape: (H, W, C) of the output.
        resize_size: Length of the shorter side before the crop. 0 selects the smallest size that
            contains a crop of `shape`.
        white_level: Value of white in images of more than 8 bits. 0 is the format's default.
        interpolation: One of `INTERPOLATIONS`. With a Pillow filter, the center crop is identical
            to that of torchvision's `Resize` and `CenterCrop`. "fast" approximates "bilinear".
        crop_mode: "center" keeps the aspect ratio. So does "center_floor", which rounds the crop's
            offset down as transformers does. "squash" resizes both sides to `resize_size`.
    """

    shape: tuple[int, int, int]
    resize_size: int = 0
    white_level: float = 0.0
    interpolation: str = "fast"
    crop_mode: str = "center"

    def __post_init__(self) -> None:
        if self.interpolation not in INTERPOLATIONS:
            raise HopejaxError(
                f"interpolation must be one of {', '.join(INTERPOLATIONS)}, got "
                f"{self.interpolation!r}."
            )
        if self.crop_mode not in CROP_MODES:
            raise HopejaxError(
                f"crop_mode must be one of {', '.join(CROP_MODES)}, got {self.crop_mode!r}."
            )
        if self.crop_mode != "center" and self.interpolation == "fast":
            supported = [name for name in INTERPOLATIONS if name != "fast"]
            raise HopejaxError(
                f"crop_mode={self.crop_mode!r} requires a Pillow interpolation "
                f"({', '.join(supported)}), got interpolation={self.interpolation!r}."
            )

    def __call__(
        self, stored_image: bytes | np.ndarray, crop: Crop | ResizedCrop = CENTER_CROP
    ) -> np.ndarray:
        """Decodes, resizes and crops an image.

        Args:
            stored_image: The contents of an image file, or uint8 (H, W, C) pixels.
            crop: The region to crop, and whether to flip it.

        Returns:
            A uint8 array of shape `self.shape`.
        """
        if isinstance(crop, ResizedCrop):
            return self._apply_resized_crop(stored_image, crop)
        # Random crops have no reference implementation to match, and limit training throughput.
        is_random_crop = crop != CENTER_CROP and self.crop_mode != "squash"
        if self.interpolation == "fast" or is_random_crop:
            return self._crop_then_resize_image(stored_image, crop)
        return self._resize_then_crop_image(stored_image, crop)

    def describe_steps(self) -> list[str]:
        """Returns instructions that reproduce the center crop exactly, one string per step.

        Exported models include them as documentation of their preprocessing.
        """
        height, width, channels = self.shape
        side = max(self.resize_size, height, width)
        decoding_step = (
            "Decode the file, apply its EXIF orientation, and composite it over white. It has h "
            "rows and w columns."
        )
        color_space = "8-bit sRGB, then to gray" if channels == 1 else "8-bit sRGB"
        color_step = f"Convert from any ICC profile to {color_space}."
        if self.interpolation == "fast":
            return [
                f"For a JPEG, first call Pillow's Image.draft(None, ({side}, {side})).",
                decoding_step,
                f"Let s = max({self.resize_size} / min(h, w), {height} / h, {width} / w). Crop "
                f"r = max(1, round({height} / s)) rows from row (h - r + 1) // 2, and "
                f"c = max(1, round({width} / s)) columns from column (w - c + 1) // 2.",
                f"Let k = r / {height}. If k > 2, divide k by 2 ** floor(log2(k)), and resize to "
                f"round({height} * k) rows and round({width} * k) columns with OpenCV's "
                "INTER_AREA.",
                "If k > 1, apply OpenCV's 3 x 3 GaussianBlur with BORDER_REPLICATE and sigma = "
                "(2 * log(2 * (1 - v) / v)) ** -0.5, where v = min(0.5, 0.6 * (k - 1)).",
                f"Resize to {height} rows and {width} columns with OpenCV's INTER_LINEAR.",
                color_step,
            ]
        size = f"r = {side} * h // min(h, w) rows and c = {side} * w // min(h, w) columns"
        if self.crop_mode == "squash":
            size = f"r = {side} rows and c = {side} columns"
        crop_step = (
            f"Crop {height} rows from row round((r - {height}) / 2), and {width} columns from "
            f"column round((c - {width}) / 2). Halves round to even."
        )
        if self.crop_mode == "center_floor":
            crop_step = (
                f"Crop {height} rows from row (r - {height}) // 2, and {width} columns from "
                f"column (c - {width}) // 2."
            )
        return [
            decoding_step,
            color_step,
            f"Resize to {size} with Pillow's {self.interpolation.upper()} filter.",
            crop_step,
        ]

    def _resize_then_crop_image(self, stored_image: bytes | np.ndarray, crop: Crop) -> np.ndarray:
        """Resizes `stored_image` with Pillow and then applies `crop`."""
        height, width, channels = self.shape
        decoded = self._decode_image(stored_image, min_side=MAX_PIXELS)  # Full resolution.
        pixels = convert_image_to_srgb(decoded, channels)
        side = max(self.resize_size, height, width)
        rows = columns = side
        if self.crop_mode != "squash":
            shorter_side = min(pixels.shape[:2])
            rows = side * pixels.shape[0] // shorter_side
            columns = side * pixels.shape[1] // shorter_side
        if rows * columns > MAX_PIXELS:
            raise ValueError(
                f"the resized image must have at most {MAX_PIXELS:,} pixels, got {columns} x {rows}"
            )
        image = Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
        image = image.resize((columns, rows), Image.Resampling[self.interpolation.upper()])
        round_fn = math.floor if self.crop_mode == "center_floor" else round
        top = round_fn(crop.y * (rows - height))
        left = round_fn(crop.x * (columns - width))
        pixels = np.atleast_3d(np.asarray(image.crop((left, top, left + width, top + height))))
        return pixels[:, ::-1] if crop.flip else pixels

    def _crop_then_resize_image(self, stored_image: bytes | np.ndarray, crop: Crop) -> np.ndarray:
        """Applies `crop` to `stored_image`, then resizes the result to `self.shape` with OpenCV."""
        height, width, channels = self.shape
        pixels, profile = self._decode_image(stored_image, max(self.resize_size, height, width))
        # Cropping first leaves fewer pixels to resize.
        rows, columns = pixels.shape[:2]
        scale = max(self.resize_size / min(rows, columns), height / rows, width / columns)
        crop_rows = max(1, round(height / scale))
        crop_columns = max(1, round(width / scale))
        top = int(crop.y * (rows - crop_rows + 1))
        left = int(crop.x * (columns - crop_columns + 1))
        pixels = pixels[top : top + crop_rows, left : left + crop_columns]
        if crop.flip or pixels.shape[:2] != (height, width):
            pixels = _resize_and_flip_image(pixels, height, width, crop.flip)
        return convert_image_to_srgb(DecodedImage(pixels, profile), channels)

    def _apply_resized_crop(
        self, stored_image: bytes | np.ndarray, crop: ResizedCrop
    ) -> np.ndarray:
        """Samples the box of `crop` in `stored_image`, and resizes it to `self.shape`."""
        height, width, channels = self.shape
        min_side = crop.compute_min_image_side(max(height, width))
        pixels, profile = self._decode_image(stored_image, min_side)
        top, left, crop_rows, crop_columns = crop.sample_box(*pixels.shape[:2])
        pixels = pixels[top : top + crop_rows, left : left + crop_columns]
        pixels = _resize_and_flip_image(pixels, height, width, crop.flip)
        return convert_image_to_srgb(DecodedImage(pixels, profile), channels)

    def _decode_image(self, stored_image: bytes | np.ndarray, min_side: int) -> DecodedImage:
        """Decodes `stored_image` if it is a file. A JPEG may be downscaled to `min_side`."""
        if isinstance(stored_image, bytes):
            return decode_image(stored_image, min_side, self.white_level)
        return DecodedImage(stored_image)


def _resize_and_flip_image(pixels: np.ndarray, height: int, width: int, flip: bool) -> np.ndarray:
    """Resizes `pixels` to `height` x `width`, and flips them horizontally if `flip` is true.

    The filter approximates Pillow's antialiased bilinear filter, and is three times as fast.
    """
    import cv2  # Slow to import, and not needed for datasets that are stored at the right size.

    downscale_factor = pixels.shape[0] / height
    if downscale_factor > 2:
        # Average blocks of pixels first, as the decoder already does for a large JPEG.
        downscale_factor /= 2 ** int(math.log2(downscale_factor))
        size = (round(width * downscale_factor), round(height * downscale_factor))
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    if downscale_factor > 1:
        # A three-tap blur before bilinear resizing. This variance best matches Pillow's wider
        # filter on natural images. OpenCV is fastest if the kernel is given as a Gaussian's sigma.
        variance = min(0.5, 0.6 * (downscale_factor - 1))
        sigma = (2 * math.log(2 * (1 - variance) / variance)) ** -0.5
        pixels = cv2.GaussianBlur(pixels, (3, 3), sigma, borderType=cv2.BORDER_REPLICATE)
    pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)
    return np.atleast_3d(cv2.flip(pixels, 1) if flip else pixels)


def read_image(
    path: str | Path,
    image_shape: tuple[int, int, int],
    resize_size: int = 0,
    white_level: float = 0.0,
    interpolation: str = "fast",
    crop_mode: str = "center",
) -> np.ndarray:
    """Reads an image file and preprocesses it as for evaluation.

    Args:
        path: The image file.
        image_shape: (H, W, C) of the result.
        resize_size: Length of the shorter side before the crop. 0 selects the smallest size that
            contains a crop of `image_shape`.
        white_level: Value of white in images of more than 8 bits. 0 is the format's default.
        interpolation: "fast", or a Pillow filter such as "bilinear" or "bicubic".
        crop_mode: "center" keeps the aspect ratio. So does "center_floor", which rounds the crop's
            offset down. "squash" resizes both sides to `resize_size`.

    Returns:
        A uint8 array of shape `image_shape`.

    Raises:
        HopejaxError: If the file cannot be read or decoded, or if `interpolation` or `crop_mode`
            is invalid.

    Examples:
        >>> from PIL import Image
        >>> Image.new("RGB", (640, 480), "red").save("red.png")
        >>> pixels = read_image("red.png", (224, 224, 3), 256, interpolation="bicubic")
        >>> pixels.shape, pixels[0, 0].tolist()
        ((224, 224, 3), [255, 0, 0])
    """
    preprocess = Preprocessor(image_shape, resize_size, white_level, interpolation, crop_mode)
    with _wrap_read_errors(path):
        return np.array(preprocess(read_file(path)))


def read_resized_image(
    path: str | Path, side: int, channels: int, white_level: float
) -> np.ndarray:
    """Reads an image file and resizes it, keeping its aspect ratio.

    Args:
        path: The image file.
        side: Length of the result's shorter side. The longer one is cropped to at most twice that.
        channels: 3 for sRGB, or 1 for grayscale.
        white_level: Value of white in images of more than 8 bits. 0 is the format's default.

    Returns:
        A uint8 array (H, W, channels).

    Raises:
        HopejaxError: If the file cannot be read or decoded.
    """
    with _wrap_read_errors(path):
        pixels, profile = decode_image(read_file(path), side, white_level)
        height, width, stored_channels = pixels.shape
        shorter_side = min(height, width)
        rows = min(round(height * side / shorter_side), 2 * side)
        columns = min(round(width * side / shorter_side), 2 * side)
        resized = Preprocessor((rows, columns, stored_channels))(pixels)
        return convert_image_to_srgb(DecodedImage(resized, profile), channels)


@contextlib.contextmanager
def _wrap_read_errors(path: str | Path) -> Iterator[None]:
    """Converts any exception in the `with` block to a `HopejaxError` that names `path`."""
    try:
        yield
    except Exception as error:  # Decoders raise nearly every type of error on corrupt files.
        raise HopejaxError(f"Cannot read {path}: {format_error_reason(error)}") from error


def format_error_reason(error: Exception) -> str:
    """Returns the message of `error`, without the errno and the path that an `OSError` adds."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__

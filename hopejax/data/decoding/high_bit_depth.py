"""Decodes images with more than 8 bits per sample, which Pillow does not convert correctly."""

from typing import Any

import numpy as np
from PIL import ExifTags, Image

# Values of TIFF tags.
_PHOTOMETRIC_WHITE_IS_ZERO = 0
_PHOTOMETRIC_BLACK_IS_ZERO = 1
_PHOTOMETRIC_RGB = 2
_PLANAR_CONFIGURATION_SEPARATE = 2
_SAMPLE_FORMAT_UNSIGNED = 1
_EXTRA_SAMPLE_PREMULTIPLIED_ALPHA = 1
_EXTRA_SAMPLE_ALPHA = 2

_PNG_BIT_DEPTH_OFFSET = 24
_MIN_LEVEL_COUNT = 63  # The number of 8-bit levels that 14-bit data in a 16-bit file spans.
_MAX_OVERSHOOT_FACTOR = 1.5  # Filtering can push floating-point samples outside their range.


def decode_high_bit_depth(data: bytes, image: Image.Image) -> np.ndarray | None:
    """Decodes an image at its stored bit depth, if Pillow's 8-bit modes cannot represent it.

    Args:
        data: Contents of the file.
        image: The same file, opened by Pillow but not yet loaded.

    Returns:
        Grayscale, RGB or RGBA samples (H, W, C), not rescaled, or None if Pillow decodes the
        image correctly. The EXIF orientation is applied only to TIFF files.

    Raises:
        ValueError: If the file is corrupt, or is a TIFF with an unsupported layout.
    """
    header: Any = image  # For the attributes that only some formats have.
    if image.format == "TIFF":
        return _decode_tiff(data, header)
    if image.format == "PNG" and data[_PNG_BIT_DEPTH_OFFSET] == 16:
        return _decode_image_with_opencv(data)
    if image.format == "PPM" and image.mode == "RGB" and header.tile[0].args[-1] == 65535:
        return _decode_image_with_opencv(data)
    if image.mode.startswith(("I", "F")):
        dtype = np.float32 if image.mode == "F" else np.uint16
        return np.atleast_3d(np.asarray(image, dtype))
    return None


def convert_samples_to_8_bit(samples: np.ndarray, white_level: float) -> Image.Image:
    """Scales `samples` to 8 bits, mapping `white_level` to 255.

    Images are not normalized by their individual maxima, which would remove the differences in
    brightness between the images of a dataset.

    Args:
        samples: Grayscale, RGB or RGBA samples (H, W, C).
        white_level: Value of white. 0 infers it from the dtype and the magnitude of `samples`.

    Returns:
        An image in mode L, RGB or RGBA.

    Raises:
        ValueError: If `white_level` is 0 and cannot be inferred.
    """
    values = np.nan_to_num(samples.astype(np.float32), posinf=0, neginf=0)
    color_values = values[..., :3]
    color_values *= 255 / (white_level or _infer_white_level(color_values, samples.dtype))
    if samples.shape[2] == 4:
        values[..., 3] *= 255 / np.iinfo(samples.dtype).max
    pixels = np.clip(np.rint(values), 0, 255).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _infer_white_level(color_values: np.ndarray, dtype: np.dtype) -> float:
    """Infers the sample value that represents white from `dtype` and the range of `color_values`.

    Raises:
        ValueError: If `color_values` fit no conventional range, such as [0, 1] or [0, 65535].
    """
    min_value = float(color_values.min())
    max_value = float(color_values.max())
    # Floats and integers of more than 16 bits imply no range, so their magnitude selects one.
    if dtype.kind == "f":
        candidates = [1.0, 255.0, 65535.0]
    elif dtype.itemsize > 2:
        candidates = [255.0, 65535.0]
    else:
        candidates = [float(np.iinfo(dtype).max)]

    for white_level in candidates:
        if max_value <= white_level * _MAX_OVERSHOOT_FACTOR:
            is_too_dark = 0 < max_value < white_level * _MIN_LEVEL_COUNT / 255
            if is_too_dark or min_value < -white_level / 4:
                break
            return white_level
    expected_ranges = " or ".join(f"[0, {level:g}]" for level in candidates)
    raise ValueError(
        f"cannot infer the white level of {dtype} values from {min_value:g} to {max_value:g}: "
        f"expected a range close to {expected_ranges}. Set white_level, such as white_level=4095 "
        "for 12 bits"
    )


def _decode_tiff(data: bytes, image: Any) -> np.ndarray | None:
    """Decodes the TIFF file contents `data` to (H, W, C) samples at their stored bit depth.

    `image` is the same file, opened by Pillow. Returns None for unsigned samples of at most 8 bits,
    and for color spaces other than grayscale and RGB.
    """
    tags = image.tag_v2
    photometric = tags.get(ExifTags.Base.PhotometricInterpretation)
    band_count = tags.get(ExifTags.Base.SamplesPerPixel, 1)
    planar_configuration = tags.get(ExifTags.Base.PlanarConfiguration)
    is_gray = photometric in (_PHOTOMETRIC_WHITE_IS_ZERO, _PHOTOMETRIC_BLACK_IS_ZERO)
    is_planar = band_count > 1 and planar_configuration == _PLANAR_CONFIGURATION_SEPARATE
    is_high_bit_depth = np.max(tags.get(ExifTags.Base.BitsPerSample, 1)) > 8
    if is_planar and (is_gray or (is_high_bit_depth and not image.use_load_libtiff)):
        raise ValueError(
            f"the TIFF must have interleaved samples, got {band_count} separate planes. Save it "
            "with PlanarConfiguration=1"
        )
    sample_format = np.max(tags.get(ExifTags.Base.SampleFormat, _SAMPLE_FORMAT_UNSIGNED))
    if not is_high_bit_depth and sample_format == _SAMPLE_FORMAT_UNSIGNED:
        return None
    if not is_gray and photometric != _PHOTOMETRIC_RGB:
        return None

    extra_samples = tags.get(ExifTags.Base.ExtraSamples, (_EXTRA_SAMPLE_ALPHA,))
    # OpenCV misreads these layouts.
    if is_planar or band_count > 4 or _EXTRA_SAMPLE_PREMULTIPLIED_ALPHA in extra_samples:
        return np.asarray(image.convert("RGBA"), np.uint16) * np.uint16(257)
    max_channel_count = 4 if _EXTRA_SAMPLE_ALPHA in extra_samples else 3
    samples = _decode_image_with_opencv(data)[..., :max_channel_count]
    if photometric != _PHOTOMETRIC_WHITE_IS_ZERO:
        return samples
    if samples.dtype.kind != "u":
        raise ValueError(
            f"a WhiteIsZero TIFF must have unsigned integer samples, got {samples.dtype}. Save it "
            "as BlackIsZero"
        )
    return ~samples


def _decode_image_with_opencv(data: bytes) -> np.ndarray:
    """Decodes the file contents `data` to (H, W, C) samples in grayscale, RGB or RGBA order."""
    import cv2  # Slow to import.

    samples = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None:
        raise ValueError(
            "the file is corrupt or truncated: expected an image that OpenCV can decode, but "
            f"cv2.imdecode returned None for its {len(data):,} bytes"
        )
    if samples.ndim == 2:
        return samples[..., None]
    bgra_to_rgba = [2, 1, 0, 3]
    return samples[..., bgra_to_rgba[: samples.shape[2]]]

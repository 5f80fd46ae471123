"""Decodes image files to 8-bit sRGB, applying the EXIF orientation and removing transparency."""

import functools
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from hopejax.data.decoding.high_bit_depth import convert_samples_to_8_bit, decode_high_bit_depth

MAX_PIXELS = 150_000_000

# A subset of Pillow's formats, because it decodes some others by running external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000", "PPM", "PSD", "TGA")
_JPEG_END_MARKER = b"\xff\xd9"
_HEIC_SIGNATURE = re.compile(rb"....ftyp(he[iv][cxms]|m[is]f1)", re.DOTALL)
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_INVERSE_TRANSPOSE_FNS: dict[Image.Transpose, Callable[[np.ndarray], np.ndarray]] = {
    Image.Transpose.FLIP_LEFT_RIGHT: np.fliplr,
    Image.Transpose.ROTATE_180: lambda pixels: np.rot90(pixels, 2),
    Image.Transpose.FLIP_TOP_BOTTOM: np.flipud,
    Image.Transpose.TRANSPOSE: lambda pixels: pixels.swapaxes(0, 1),
    Image.Transpose.ROTATE_270: np.rot90,
    Image.Transpose.TRANSVERSE: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    Image.Transpose.ROTATE_90: lambda pixels: np.rot90(pixels, -1),
}
_MODE_BY_CHANNEL_COUNT = {1: "L", 3: "RGB", 4: "CMYK"}


class DecodedImage(NamedTuple):
    """Holds the pixels and the ICC profile of a decoded image, before conversion to sRGB.

    The conversion is deferred because it is faster on the resized image.

    Attributes:
        pixels: uint8 (H, W, C) grayscale, RGB or CMYK values.
        profile: The embedded ICC profile, if any, which `convert_image_to_srgb` applies.
    """

    pixels: np.ndarray
    profile: bytes | None = None


def decode_image(data: bytes, min_side: int, white_level: float = 0.0) -> DecodedImage:
    """Decodes an image file, applies its EXIF orientation, and composites it over white.

    Args:
        data: Contents of the file, in any supported format.
        min_side: Minimum height and width in pixels to which the decoder may downscale a JPEG.
        white_level: Value of white in images of more than 8 bits. 0 is the format's default.

    Returns:
        The 8-bit pixels and their ICC profile.

    Raises:
        ValueError: If the file is empty, truncated, too large or unsupported. The underlying
            decoders can raise other types for corrupt files.
    """
    if not data:
        raise ValueError("the file is empty (expected an image, got 0 bytes)")
    image = _open_image(io.BytesIO(data))
    profile = image.info.get("icc_profile")
    if image.format in ("JPEG", "MPO"):
        image.draft(None, (min_side, min_side))
        pixels = None if image.mode == "CMYK" else _decode_jpeg(data, image)
        if pixels is not None:
            transpose = _get_exif_transpose(image)
            if transpose is not None:
                pixels = _convert_image_to_array(_create_pillow_image(pixels).transpose(transpose))
            return DecodedImage(pixels, profile)
    samples = decode_high_bit_depth(data, image)
    if samples is None:
        image.load()  # Must precede reading the orientation, which loading a TIFF applies.
        transpose = _get_exif_transpose(image)
    else:
        transpose = None if image.format == "TIFF" else _get_exif_transpose(image)
        image = convert_samples_to_8_bit(samples, white_level)
    image = _remove_transparency(image)
    if transpose is not None:
        image = image.transpose(transpose)
    return DecodedImage(_convert_image_to_array(image), profile)


def decode_stored_pixels(data: bytes) -> tuple[np.ndarray, bytes]:
    """Decodes the image file contents `data` at full resolution, without applying its metadata.

    Returns:
        The (H, W, C) pixels in the file's bit depth, and the serialized EXIF orientation and ICC
        profile. The second value is empty for an unrotated sRGB image.
    """
    image = _open_image(io.BytesIO(data))
    profile = image.info.get("icc_profile")
    transpose = _get_exif_transpose(image)
    pixels = None
    if image.format in ("JPEG", "MPO") and image.mode != "CMYK":
        pixels = _decode_jpeg(data, image)
    if pixels is None:
        pixels = decode_high_bit_depth(data, image)
    if pixels is None:
        image.load()
        pixels = _convert_image_to_array(_remove_transparency(image))
    # Both TIFF decoders apply the orientation.
    if image.format == "TIFF" and transpose is not None:
        pixels = _INVERSE_TRANSPOSE_FNS[transpose](pixels)
    display_metadata = b"" if transpose is None else bytes([transpose])
    if profile and _build_srgb_transform(profile, _MODE_BY_CHANNEL_COUNT[pixels.shape[2]]):
        display_metadata += profile
    return pixels, display_metadata


def convert_image_to_srgb(decoded: DecodedImage, channels: int) -> np.ndarray:
    """Converts `decoded` to uint8 (H, W, channels): sRGB for 3 `channels`, or grayscale for 1."""
    pixels, profile = decoded
    transform = None
    if profile:
        transform = _build_srgb_transform(profile, _MODE_BY_CHANNEL_COUNT[pixels.shape[2]])
    if transform is None and pixels.shape[2] == channels:
        return pixels
    image = _create_pillow_image(pixels)
    if transform is not None:
        image = transform.apply(image)
    return _convert_image_to_array(image.convert(_MODE_BY_CHANNEL_COUNT[channels]))


def is_blank(image: bytes | np.ndarray) -> bool:
    """Returns whether `image` has a single color or cannot be decoded.

    Args:
        image: The contents of an image file, or (H, W, C) pixels.
    """
    try:
        pixels = decode_image(image, min_side=64).pixels if isinstance(image, bytes) else image
    except Exception:  # Decoders raise nearly every type of error on corrupt files.
        return True
    return bool((pixels == pixels[0, 0]).all())


def has_image_header(path: Path) -> bool:
    """Returns whether the file at `path` has the header of a supported image."""
    try:
        with path.open("rb") as file:
            _open_image(file)
    except (OSError, ValueError, SyntaxError):
        return False
    return True


def _open_image(file: IO[bytes]) -> Image.Image:
    """Opens `file` with Pillow without decoding it, and detects its format from its contents.

    Raises:
        ValueError: If the format is unsupported, or the image has more than `MAX_PIXELS` pixels.
    """
    try:
        image: Image.Image = Image.open(file, formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise _create_size_error(f"a size that Pillow rejects: {str(error).rstrip('.')}") from None
    except UnidentifiedImageError:
        image = _open_heic(file)
    if image.width * image.height > MAX_PIXELS:
        raise _create_size_error(f"{image.width} x {image.height} pixels")
    return image


def _create_size_error(actual_size: str) -> ValueError:
    return ValueError(
        f"the image must have at most {MAX_PIXELS // 10**6} megapixels, got {actual_size}"
    )


def _open_heic(file: IO[bytes]) -> Image.Image:
    """Opens `file` with pillow-heif, after checking that it has the HEIC signature.

    Raises:
        ValueError: If `file` is not a HEIC file, or if pillow-heif is not installed.
    """
    file.seek(0)
    signature = file.read(12)
    if not _HEIC_SIGNATURE.match(signature):
        raise ValueError(
            f"the file is not an image in a supported format: expected {', '.join(_FORMATS)} or "
            f"HEIC, got the leading bytes {signature!r}"
        )
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise ValueError(
            'HEIC files require pillow-heif, which is missing. Run pip install "pillow-heif>=1.10"'
        ) from None
    file.seek(0)
    return HeifImageFile(file)


def _decode_jpeg(data: bytes, header: Image.Image) -> np.ndarray | None:
    """Decodes the JPEG `data` with simplejpeg, at the size of the opened Pillow image `header`.

    simplejpeg is faster and stricter than Pillow.

    Returns:
        The uint8 pixels (H, W, C), or None if simplejpeg rejects the file and the caller should
        fall back to Pillow.

    Raises:
        ValueError: If `data` is truncated.
    """
    # With the marker restored, only missing rows cause the "premature end" error.
    if not data.endswith(_JPEG_END_MARKER):
        data = data.rstrip(b"\0") + _JPEG_END_MARKER
    colorspace = "GRAY" if header.mode == "L" else "RGB"
    try:
        return simplejpeg.decode_jpeg(
            data, colorspace, min_height=header.height, min_width=header.width
        )
    except ValueError as error:
        if "premature end" in str(error).lower():
            raise ValueError(
                f"the JPEG is truncated: expected {header.height} rows of pixels, but its "
                f"{len(data):,} bytes end before the last row"
            ) from error
        return None


def _get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    """Returns the Pillow transpose that applies the EXIF orientation of `image`.

    The result is None if the orientation tag is absent, corrupt or the identity.
    """
    try:
        return _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers ignore corrupt EXIF data.
        return None


def _remove_transparency(image: Image.Image) -> Image.Image:
    """Composites `image` over white, and returns it in mode L, RGB or CMYK."""
    if not image.has_transparency_data:
        return image if image.mode in _MODE_BY_CHANNEL_COUNT.values() else image.convert("RGB")
    rgba = image.convert("RGBA")
    composite = Image.alpha_composite(Image.new("RGBA", image.size, "white"), rgba)
    # getcolors(1) returns None as soon as it finds a second color.
    if composite.getcolors(1) and not rgba.getcolors(1):
        raise ValueError(
            "the image must be visible on a white background, but alpha compositing gives the "
            f"single RGBA color {composite.getpixel((0, 0))}. Save it without transparency"
        )
    return composite.convert("L" if image.mode in ("L", "LA") else "RGB")


def _convert_image_to_array(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(image))


def _create_pillow_image(pixels: np.ndarray) -> Image.Image:
    height, width, channels = pixels.shape
    return Image.frombytes(_MODE_BY_CHANNEL_COUNT[channels], (width, height), pixels.tobytes())


@functools.lru_cache(maxsize=256)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Builds the transform from the ICC `profile` to sRGB, for images in the Pillow `mode`.

    Returns None if the profile is equivalent to sRGB or is corrupt. Image viewers also ignore
    corrupt profiles.
    """
    try:
        input_profile = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        srgb_profile = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(input_profile, srgb_profile, mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
    if mode != "RGB":
        return transform
    # sRGB profiles have many names, so measure the effect on a 6 x 6 x 6 grid of colors.
    test_colors = (np.indices((6, 6, 6)) * 51).astype(np.uint8).T.reshape(1, -1, 3)
    difference = np.asarray(transform.apply(_create_pillow_image(test_colors)), int) - test_colors
    return transform if np.abs(difference).mean() > 0.5 else None

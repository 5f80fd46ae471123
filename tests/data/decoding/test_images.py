"""Tests that every file decodes as a viewer displays it, or raises an error that names it."""

import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from hopejax.errors import HopejaxError
from tests.helpers.datasets import compute_mean_error, create_smooth_image, encode_image
from tests.helpers.paths import FIXTURES_DIRECTORY

IMAGE = create_smooth_image(0)
GRAY_IMAGE = IMAGE.convert("L")
JPEG = encode_image(IMAGE, "JPEG", quality=98, subsampling=0)


@pytest.mark.parametrize(
    ("mode", "format", "options", "tolerance"),
    [
        *[("RGB", format, {}, 0) for format in ("PNG", "BMP", "TIFF", "PPM", "TGA", "JPEG2000")],
        *[("RGB", format, {}, 5) for format in ("JPEG", "WEBP", "AVIF", "GIF")],
        ("RGB", "JPEG", {"progressive": True}, 5),
        ("RGB", "JPEG", {"keep_rgb": True}, 3),
        ("RGB", "JPEG", {"exif": b"Exif\0\0invalid", "icc_profile": b"invalid"}, 5),
        *[
            ("RGB", format, {"save_all": True, "append_images": [create_smooth_image(1)]}, 5)
            for format in ("MPO", "GIF")
        ],
        ("RGBA", "PNG", {}, 0),
        ("CMYK", "JPEG", {}, 3),
        ("CMYK", "TIFF", {}, 0),
        ("LAB", "TIFF", {}, 2),
    ],
)
def test_decode_image_any_format_under_jpeg_name_matches_original(
    image_reader, mode, format, options, tolerance
):
    content = encode_image(IMAGE.convert(mode), format, **options)
    assert compute_mean_error(image_reader(content), IMAGE) <= tolerance


@pytest.mark.parametrize(
    ("dtype", "white_level", "format"),
    [
        ("u1", 255, "JPEG"),
        ("u1", 255, "PNG"),
        ("<u2", 65535, "PNG"),
        ("<u2", 65535, "PPM"),
        (">u2", 65535, "TIFF"),
        ("i4", 65535, "TIFF"),
        ("f4", 1, "TIFF"),
        ("f4", 255, "TIFF"),
    ],
)
def test_decode_image_grayscale_of_any_bit_depth_matches_original(
    image_reader, dtype, white_level, format
):
    image = Image.fromarray((np.asarray(GRAY_IMAGE) * (white_level / 255)).astype(dtype))
    assert compute_mean_error(image_reader(encode_image(image, format)), GRAY_IMAGE) < 1


def test_decode_image_1_bit_tiff_equals_original(image_reader):
    scan = GRAY_IMAGE.convert("1")
    assert (
        compute_mean_error(image_reader(encode_image(scan, "TIFF", compression="group4")), scan)
        == 0
    )


def test_decode_image_heic_matches_original_and_requires_pillow_heif(image_reader, monkeypatch):
    content = (FIXTURES_DIRECTORY / "data" / "turned.heic").read_bytes()
    assert compute_mean_error(image_reader(content), IMAGE) < 4
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(HopejaxError, match=r"HEIC.*pip install"):
        image_reader(content)
    with pytest.raises(HopejaxError, match="not an image"):
        image_reader(b"\0\0\0\x18ftypisom")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_decode_image_exif_orientation_is_applied(image_reader, format, orientation):
    upright = create_smooth_image(2, 64, 48)
    pixels = np.asarray(upright)
    # The EXIF standard says on which sides of the scene the stored row 0 and column 0 lie.
    stored = pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
    stored = stored[:, ::-1] if orientation in (2, 3, 6, 7) else stored
    stored = stored.swapaxes(0, 1) if orientation > 4 else stored
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = encode_image(Image.fromarray(stored), format, exif=exif)
    assert compute_mean_error(image_reader(content, (48, 64, 3)), upright) < 5


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_decode_image_transparent_pixels_become_white(image_reader, mode):
    image = Image.new("RGBA", (48, 48), (0, 0, 0, 0))
    image.paste((0, 0, 0, 255), (0, 0, 48, 24))
    pixels = image_reader(encode_image(image.convert(mode)))
    assert (pixels[:24] == 0).all() and (pixels[24:] == 255).all()


def test_decode_image_invisible_on_white_raises(image_reader):
    pixels = np.full((24, 32, 4), 255, np.uint8)
    pixels[..., 3] = np.linspace(0, 255, 32)
    with pytest.raises(HopejaxError, match="visible on a white background"):
        image_reader(encode_image(Image.fromarray(pixels)))


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_convert_to_srgb_icc_profile_is_applied(image_reader, format):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    stored = Image.merge("RGB", IMAGE.split()[::-1])
    assert (
        compute_mean_error(image_reader(encode_image(stored, format, icc_profile=swapped)), IMAGE)
        < 5
    )
    tagged = image_reader(encode_image(IMAGE, format, icc_profile=srgb))
    np.testing.assert_array_equal(tagged, image_reader(encode_image(IMAGE, format)))


@pytest.mark.parametrize(
    "content", [JPEG[:-2], JPEG + b"trailing data", JPEG[:-2] + b"stray bytes" * 3 + JPEG[-2:]]
)
def test_decode_image_jpeg_with_recoverable_errors_matches_original(image_reader, content):
    assert compute_mean_error(image_reader(content), IMAGE) < 1.5


def set_png_header_size(png, side):
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not an image"),
        (JPEG[: len(JPEG) // 2], "truncated"),
        (JPEG[: len(JPEG) // 2].ljust(len(JPEG), b"\0"), "truncated"),
        (encode_image(IMAGE)[:500], "truncated"),
        (set_png_header_size(encode_image(IMAGE), 12_500), "150 megapixels"),
        (set_png_header_size(encode_image(IMAGE), 100_000), "150 megapixels"),
    ],
    ids=range(7),
)
def test_read_image_invalid_file_raises_with_path_and_cause(image_reader, content, reason):
    with pytest.raises(HopejaxError, match=rf"image\.JPEG.*{reason}"):
        image_reader(content)


def test_convert_to_srgb_one_channel_equals_pillow_grayscale(image_reader):
    np.testing.assert_array_equal(
        image_reader(encode_image(IMAGE), (48, 48, 1))[..., 0], GRAY_IMAGE
    )

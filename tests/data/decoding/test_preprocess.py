"""Tests resizing and cropping against Pillow, torchvision and the exported steps."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image

from hopejax.data.decoding.preprocess import Crop, Preprocessor
from hopejax.data.decoding.resized_crop import ResizedCrop
from hopejax.errors import HopejaxError
from tests.helpers.datasets import (
    compute_mean_error,
    create_noise_pixels,
    create_smooth_image,
    encode_image,
)


@pytest.mark.parametrize("seed", range(12))
def test_read_image_resize_and_center_crop_matches_pillow(image_reader, seed):
    width, height = (2 ** np.random.default_rng(seed).uniform(6, 10, 2)).astype(int).tolist()
    image = create_smooth_image(seed, width, height)
    side = min(width, height) * 56 / 64
    box = [(width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2]
    expected = image.resize((56, 56), Image.Resampling.BILINEAR, tuple(box))
    content = encode_image(image, "JPEG", quality=95) if seed % 2 else encode_image(image, "BMP")
    assert compute_mean_error(image_reader(content, (56, 56, 3), 64), expected) < 2.5


# (rows, columns) of an image, then of torchvision's Resize(40), and the offset of CenterCrop(33).
@pytest.mark.parametrize(
    ("size", "resized", "offset"),
    [
        ((375, 500), (40, 53), (4, 10)),
        ((500, 335), (59, 40), (13, 4)),
        ((20, 21), (40, 42), (4, 4)),
    ],
)
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
def test_preprocessor_pillow_filter_equals_torchvision(size, resized, offset, interpolation):
    content = encode_image(Image.fromarray(create_noise_pixels(*size)), "JPEG")
    image = Image.open(io.BytesIO(content))
    resample = getattr(Image, interpolation.upper())
    top, left = offset
    expected = np.asarray(image.resize(resized[::-1], resample))[top : top + 33, left : left + 33]
    preprocess = Preprocessor((33, 33, 3), 40, interpolation=interpolation)
    np.testing.assert_array_equal(preprocess(content), expected)
    squashed = np.asarray(image.convert("L").resize((40, 40), resample))[4:37, 4:37, None]
    preprocess = Preprocessor((33, 33, 1), 40, interpolation=interpolation, crop_mode="squash")
    np.testing.assert_array_equal(preprocess(content), squashed)


def test_preprocessor_random_crop_is_independent_of_interpolation():
    pixels = create_noise_pixels(90, 70)
    crop = Crop(0.2, 0.7, flip=True)
    actual = Preprocessor((33, 33, 3), 40, interpolation="bicubic")(pixels, crop)
    np.testing.assert_array_equal(actual, Preprocessor((33, 33, 3), 40)(pixels, crop))


@pytest.mark.parametrize("seed", range(6))
def test_preprocessor_resized_crop_matches_pillow(seed):
    image = create_smooth_image(seed, 200, 150)
    crop = ResizedCrop(seed, 0.08, flip=True)
    top, left, height, width = crop.sample_box(150, 200)
    expected = image.crop((left, top, left + width, top + height))
    expected = expected.resize((56, 56), Image.Resampling.BILINEAR)
    actual = Preprocessor((56, 56, 3), 64)(encode_image(image, "JPEG", quality=95), crop)
    assert compute_mean_error(actual[:, ::-1], expected) < 2.5


def test_preprocessor_with_center_floor_rounds_offset_down():
    pixels = create_noise_pixels(40, 44)
    preprocess = Preprocessor((33, 33, 3), 40, interpolation="bicubic", crop_mode="center_floor")
    np.testing.assert_array_equal(preprocess(pixels), pixels[3:36, 5:38])
    assert "from row (r - 33) // 2" in preprocess.describe_steps()[-1]


def test_preprocessor_squash_with_random_crop_moves_and_flips():
    pixels = create_noise_pixels(40, 40)
    actual = Preprocessor((33, 33, 3), 40, 0, "bilinear", "squash")(pixels, Crop(0, 0.99, True))
    np.testing.assert_array_equal(actual, pixels[7:, :33][:, ::-1])


def test_preprocessor_invalid_options_or_huge_resize_raises():
    with pytest.raises(HopejaxError, match="interpolation must be one of fast"):
        Preprocessor((8, 8, 3), interpolation="cubic")
    with pytest.raises(HopejaxError, match="'squash' requires a Pillow interpolation"):
        Preprocessor((8, 8, 3), crop_mode="squash")
    with pytest.raises(ValueError, match="at most 150,000,000 pixels"):
        Preprocessor((224, 224, 3), 256, interpolation="bilinear")(create_noise_pixels(1, 5000))


def apply_described_fast_steps(content, side, resize_size):
    """Applies the steps of `describe_steps` for interpolation="fast", with its variable names."""
    image = Image.open(io.BytesIO(content))
    image.draft(None, (resize_size, resize_size))
    pixels = np.asarray(image)
    h, w = pixels.shape[:2]
    s = max(resize_size / min(h, w), side / h, side / w)
    r = c = max(1, round(side / s))
    pixels = pixels[(h - r + 1) // 2 :, (w - c + 1) // 2 :][:r, :c]
    k = r / side
    if k > 2:
        k /= 2 ** np.floor(np.log2(k))
        pixels = cv2.resize(pixels, (round(side * k),) * 2, interpolation=cv2.INTER_AREA)
    if k > 1:
        v = min(0.5, 0.6 * (k - 1))
        sigma = (2 * np.log(2 * (1 - v) / v)) ** -0.5
        pixels = cv2.GaussianBlur(pixels, (3, 3), sigma, borderType=cv2.BORDER_REPLICATE)
    return cv2.resize(pixels, (side, side), interpolation=cv2.INTER_LINEAR)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_preprocessor_fast_interpolation_equals_its_described_steps(format):
    preprocess = Preprocessor((28, 28, 3), 32)
    assert "Image.draft(None, (32, 32))" in preprocess.describe_steps()[0]
    for rows, columns in np.random.default_rng(0).integers(10, 400, (20, 2)):
        content = encode_image(Image.fromarray(create_noise_pixels(rows, columns)), format)
        expected = apply_described_fast_steps(content, 28, 32)
        np.testing.assert_array_equal(preprocess(content), expected)


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 2), (9, 9)])
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_read_image_extreme_size_preserves_color(image_reader, size, format):
    pixels = image_reader(
        encode_image(Image.new("RGB", size, (200, 90, 30)), format), (224, 224, 3), 256
    )
    assert compute_mean_error(pixels, Image.new("RGB", (224, 224), (200, 90, 30))) < 2


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("side", [94, 120, 128, 170, 250, 600])
def test_read_image_fine_stripes_alias_no_more_than_area_averaging(image_reader, side, format):
    stripes = np.broadcast_to(np.arange(side, dtype=np.uint8) % 2 * 255, (side, side))
    averaged = cv2.resize(stripes, (64, 64), interpolation=cv2.INTER_AREA)
    actual = image_reader(encode_image(Image.fromarray(stripes), format, quality=95), (64, 64, 1))
    assert actual[:, 1:-1].std() <= averaged.std() + 1  # The original has a stddev of 127.

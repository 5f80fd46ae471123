"""Tests that an image's key depends on its pixels, and not on its file format or metadata."""

import io
import os

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from hopejax.data import from_arrays, image_keys, open_dataset
from hopejax.data.fingerprint import is_same_data
from hopejax.data.formats.locate import locate_dataset
from hopejax.data.loader.workers import WorkerCrashedError
from hopejax.data.sources import ArraySource
from tests.helpers.datasets import (
    create_class_files,
    create_smooth_image,
    encode_image,
    write_files,
)


class BytesSource(list):
    def read_record(self, index):
        return self[index], 0


def read_file_keys(*files):
    return image_keys.read_keys(BytesSource(files), range(len(files)))


def read_array_key(pixels):
    source = ArraySource(np.atleast_3d(pixels)[None], np.zeros(1, np.int32))
    return image_keys.read_keys(source, [0])["content"][0]


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def add_png_text(file):
    text = PngImagePlugin.PngInfo()
    text.add_text("Rating", "5")
    return encode_image(Image.open(io.BytesIO(file)), pnginfo=text)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_content_key_after_metadata_edit_equals_that_of_the_decoded_array(image_format, mode):
    image = create_smooth_image(0, 12, 7).convert(mode)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    plain = encode_image(image, image_format)
    rotated = [encode_image(image, image_format, exif=create_exif(value)) for value in range(2, 9)]
    records = read_file_keys(
        plain, encode_image(image, image_format, icc_profile=profile), *rotated
    )

    expected = read_array_key(np.asarray(Image.open(io.BytesIO(plain))))
    assert set(records["content"]) == {expected}
    assert len(set(records["bytes"])) == 9
    assert len(set(records["display"][2:]) - {0}) == 7


def test_content_key_in_any_lossless_form_is_equal():
    gray = create_smooth_image(1, 9, 5).convert("L")
    files = [encode_image(gray.convert(mode)) for mode in ("L", "LA", "P", "RGB", "RGBA")]
    files += [encode_image(gray, "BMP"), encode_image(gray, "WEBP", lossless=True)]
    expected = read_array_key(np.asarray(gray))
    assert set(read_file_keys(*files)["content"]) == {expected}
    assert read_array_key(np.asarray(gray.convert("RGB"))) == expected


def test_content_key_after_changing_any_one_value_differs():
    pixels = np.zeros((3, 3, 3), np.uint8)
    keys = {read_array_key(pixels)}
    for index in np.ndindex(pixels.shape):
        edited = pixels.copy()
        edited[index] = 1
        keys.add(read_array_key(edited))
    assert len(keys) == 1 + pixels.size


def test_content_key_of_16_bit_image_needs_no_white_level():
    samples = np.arange(12, dtype=np.uint16).reshape(3, 4)
    files = [encode_image(Image.fromarray(samples), name) for name in ("PNG", "TIFF")]
    keys = read_file_keys(*files, encode_image(Image.fromarray(samples + 1)))["content"]
    assert image_keys.UNREADABLE != keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_content_key_of_truncated_file_is_unreadable(image_format):
    file = encode_image(create_smooth_image(2), image_format)
    (record,) = read_file_keys(file[: len(file) * 3 // 4])
    assert record["content"] == image_keys.UNREADABLE != record["bytes"]


def test_open_dataset_keeps_retagged_copies_in_one_split(tmp_path):
    files = create_class_files(count=40)
    copies = {name.replace(".png", "-copy.png"): add_png_text(file) for name, file in files.items()}
    dataset = open_dataset(write_files(tmp_path, files | copies), image_size=4, workers=0)
    train_images = {image.tobytes() for image in dataset.train.images}
    assert len(dataset.test) > 2
    assert not train_images & {image.tobytes() for image in dataset.test.images}

    pixels = np.stack([Image.open(io.BytesIO(file)) for file in files.values()])
    arrays = from_arrays((pixels, np.arange(80) // 40))
    assert set(arrays.test.keys) == set(dataset.test.keys)


def test_fingerprint_ignores_tags_but_not_orientation(tmp_path):
    files = create_class_files()
    rotated = encode_image(Image.open(io.BytesIO(files["cat/0.png"])), exif=create_exif(6))
    fingerprints = [
        open_dataset(write_files(tmp_path, files | {"cat/0.png": file}), workers=0).fingerprint
        for file in (files["cat/0.png"], add_png_text(files["cat/0.png"]), rotated)
    ]
    assert is_same_data(fingerprints[0], fingerprints[1])
    assert not is_same_data(fingerprints[0], fingerprints[2])


def test_read_all_keys_in_workers_decodes_each_file_once(tmp_path, monkeypatch):
    monkeypatch.setattr(image_keys, "_MAX_UNCACHED_RECORDS", 0)
    monkeypatch.setattr(image_keys, "_MAX_RECORDS_PER_TASK", 4)
    source = locate_dataset(write_files(tmp_path, create_class_files(count=5)), "").train
    expected = image_keys.read_keys(source, range(10))
    np.testing.assert_array_equal(image_keys.read_all_keys(source, workers=2), expected)
    monkeypatch.setattr(image_keys, "decode_stored_pixels", None)
    np.testing.assert_array_equal(image_keys.read_all_keys(source, workers=0), expected)


def test_read_keys_in_workers_after_a_crash_starts_new_workers():
    class CrashingSource(ArraySource):
        def read_record(self, index):
            os._exit(1)

    arrays = np.zeros((2, 1, 1, 1), np.uint8), np.zeros(2, np.int32)
    with pytest.raises(WorkerCrashedError, match="starting at image 0"):
        image_keys._read_keys_in_workers(CrashingSource(*arrays), 1, workers=1)
    assert len(image_keys._read_keys_in_workers(ArraySource(*arrays), 1, workers=1)) == 2

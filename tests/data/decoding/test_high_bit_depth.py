"""Tests that images of more than 8 bits decode correctly or raise. tifffile writes the TIFFs."""

import io
import itertools

import cv2
import numpy as np
import pytest
import tifffile

from hopejax.data.decoding.preprocess import Preprocessor

RAMP = np.linspace(0, 1, 24 * 32).reshape(24, 32, 1)
COLOR_RAMP = np.dstack([RAMP, 1 - RAMP, RAMP / 2])
# The stored and the displayed values for each photometric interpretation.
VALUES_BY_PHOTOMETRIC = {
    "minisblack": (RAMP, RAMP),
    "miniswhite": (1 - RAMP, RAMP),
    "rgb": (COLOR_RAMP, COLOR_RAMP),
    "separated": (np.dstack([1 - COLOR_RAMP, 0 * RAMP]), COLOR_RAMP),
}


def compute_decoding_error(content, expected, white_level=0):
    return np.abs(Preprocessor((24, 32, 3), 0, white_level)(content) - 255 * expected).mean()


def encode_tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values.squeeze(), **options)
    return file.getvalue()


@pytest.mark.parametrize("photometric", VALUES_BY_PHOTOMETRIC)
def test_decode_tiff_any_layout_is_correct_or_raises(photometric):
    stored, expected = VALUES_BY_PHOTOMETRIC[photometric]
    decoded_layouts = set()
    for dtype, is_planar, compression, byte_order in itertools.product(
        ["u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8"], [False, True], [None, "zlib"], "<>"
    ):
        white_level = 1 if dtype[0] == "f" else np.iinfo(dtype).max
        values = (stored * white_level).astype(dtype)
        options = {"photometric": photometric, "compression": compression, "byteorder": byte_order}
        if is_planar and values.shape[2] > 1:
            values = np.moveaxis(values, -1, 0)
            options["planarconfig"] = "separate"
        try:
            error = compute_decoding_error(encode_tiff(values, **options), expected)
        except (ValueError, OSError):
            continue
        assert error < 1.5, (dtype, options)
        decoded_layouts.add((dtype, is_planar, byte_order))
    assert decoded_layouts >= {("u1", True, ">"), ("u2", False, "<")}


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm"])
@pytest.mark.parametrize("expected", [RAMP, COLOR_RAMP], ids=["gray", "color"])
@pytest.mark.parametrize("white_level", [255, 1023, 4095])
def test_convert_to_8_bit_partial_range_requires_white_level(suffix, expected, white_level):
    content = cv2.imencode(suffix, (expected[..., ::-1] * white_level).astype(np.uint16))[
        1
    ].tobytes()
    with pytest.raises(ValueError, match=f"0 to {white_level}.*white_level"):
        compute_decoding_error(content, expected)
    assert compute_decoding_error(content, expected, white_level) < 1


def test_convert_to_8_bit_negative_values_raises():
    with pytest.raises(ValueError, match="from -1 to 1"):
        compute_decoding_error(encode_tiff(np.float32(2 * RAMP - 1)), RAMP)


def test_decode_tiff_with_orientation_applies_it_once():
    stored = np.uint16(COLOR_RAMP[:, ::-1].swapaxes(0, 1) * 65535)
    assert (
        compute_decoding_error(encode_tiff(stored, extratags=[(274, "H", 1, 6, True)]), COLOR_RAMP)
        < 1
    )

import jax
import numpy as np
import pytest

from hopejax import augment

KEY = jax.random.key(0)
BATCH_SIZE = 200
ROWS, COLUMNS = np.mgrid[:32, :32].astype(np.float32)
# Bilinear sampling is exact on linear ramps, so each output pixel equals its source position.
RAMPS = np.tile(np.stack([ROWS, COLUMNS, np.ones_like(ROWS)], -1), (BATCH_SIZE, 1, 1, 1))


def apply_operation(operation, images=RAMPS):
    return np.asarray(jax.jit(operation)(KEY, images))


def test_translate_shifts_by_up_to_5_fractional_pixels_and_pads_with_zeros():
    outputs = apply_operation(augment.translate)
    shifts = 16 - outputs[:, 16, 16, :2]
    assert 4.8 < shifts.max() <= 5 and -5 <= shifts.min() < -4.8
    assert np.abs(shifts - shifts.round()).mean() == pytest.approx(0.25, abs=0.03)
    np.testing.assert_allclose(
        outputs[..., 2].sum((1, 2)), (32 - np.abs(shifts)).prod(1), rtol=1e-5
    )


def test_rotate_turns_about_center_by_up_to_5_degrees():
    positions = apply_operation(augment.rotate)[:, 5, 20, :2] - 15.5
    rotations = (positions[:, 0] + 1j * positions[:, 1]) / complex(5 - 15.5, 20 - 15.5)
    np.testing.assert_allclose(np.abs(rotations), 1, atol=1e-5)
    degrees = np.angle(rotations, deg=True)
    assert 4.8 < degrees.max() <= 5 and -5 <= degrees.min() < -4.8


def test_zoom_on_32_pixels_resizes_crop_of_26_to_29_pixels():
    outputs = apply_operation(augment.zoom)
    first = outputs[:, 0, 0, :2]
    last = outputs[:, -1, -1, :2]
    assert set(first.ravel()) == {0, 1, 2, 3}
    assert set((last - first + 1).ravel()) == {26, 27, 28, 29}
    np.testing.assert_allclose(outputs[..., 2], 1, atol=1e-6)


def test_jitter_color_scales_each_pixel_in_half_of_the_channels():
    outputs = apply_operation(augment.jitter_color, np.ones_like(RAMPS))
    assert 0.95 <= outputs.min() < 0.951 and 1.049 < outputs.max() <= 1.05
    assert (outputs.std((1, 2)) > 0.02).mean() == pytest.approx(0.5, abs=0.07)


def test_apply_paper_augmentation_selects_independent_half_for_each_operation(monkeypatch):
    operations = tuple((lambda _, images, bit=bit: images + 2**bit) for bit in range(4))
    monkeypatch.setattr(augment, "PAPER_OPERATIONS", operations)
    outputs = np.asarray(
        augment.apply_paper_augmentation(KEY, np.zeros((BATCH_SIZE, 1, 1, 1), np.float32))
    ).astype(int)
    assert [((outputs >> bit) & 1).sum() for bit in range(4)] == [BATCH_SIZE // 2] * 4
    assert len(np.unique(outputs)) == 16


def test_apply_flip_and_shift_flips_half_and_shifts_by_integer_offsets():
    outputs = apply_operation(augment.apply_flip_and_shift)
    assert set(outputs[:, 16, 16, 0]) == {14, 15, 16, 17, 18}
    direction = outputs[:, 16, 17, 1] - outputs[:, 16, 16, 1]
    assert set(direction) == {-1, 1}
    assert abs(direction.mean()) < 0.25


def test_apply_cutout_zeroes_one_12_pixel_square_at_random_position():
    is_zero = apply_operation(augment.apply_cutout, np.ones_like(RAMPS)) == 0
    rows = is_zero.any((2, 3))
    columns = is_zero.any((1, 3))
    np.testing.assert_array_equal(is_zero.all(3), rows[:, :, None] & columns[:, None, :])
    for axis_mask in (rows, columns):
        assert set(axis_mask.sum(1)) == set(range(6, 13))  # The image border can clip the box.
        assert (np.diff(axis_mask, prepend=False, append=False).sum(1) == 2).all()
    assert abs(np.corrcoef(rows.argmax(1), columns.argmax(1))[0, 1]) < 0.25


def test_apply_flip_shift_cutout_shifts_by_up_to_4_pixels():
    center_pixels = apply_operation(augment.apply_flip_shift_cutout)[:, 16, 16]
    assert set(center_pixels[center_pixels[:, 2] > 0, 0]) == set(range(12, 21))

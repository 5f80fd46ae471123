"""Data augmentation on the device.

Each operation maps a PRNG key and mean-subtracted float images (N, H, W, C) to images of the same
shape, with independent random parameters for each image.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

Augmentation = Callable[[jax.Array, jax.Array], jax.Array]


def _resample_images(images: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Samples `images` bilinearly at `rows` (N, H) and `columns` (N, W), with zero padding."""

    def compute_bilinear_weights(positions: jax.Array) -> jax.Array:
        return jnp.maximum(1 - jnp.abs(positions[..., None] - jnp.arange(positions.shape[1])), 0)

    images = jnp.einsum(
        "nih,nhwc->niwc", compute_bilinear_weights(rows), images, precision="highest"
    )
    return jnp.einsum(
        "njw,niwc->nijc", compute_bilinear_weights(columns), images, precision="highest"
    )


def translate(key: jax.Array, images: jax.Array) -> jax.Array:
    """Shifts each of `images` by a continuous offset of up to 5 pixels along each axis."""
    batch_size, height, width, _ = images.shape
    row_shifts, column_shifts = jax.random.uniform(key, (2, batch_size, 1), minval=-5, maxval=5)
    rows = jnp.arange(height) - row_shifts
    columns = jnp.arange(width) - column_shifts
    return _resample_images(images, rows, columns)


def rotate(key: jax.Array, images: jax.Array) -> jax.Array:
    """Rotates each of `images` about its center by up to 5 degrees."""
    batch_size, height, width, _ = images.shape
    angles = jnp.deg2rad(jax.random.uniform(key, (batch_size, 1, 1), minval=-5, maxval=5))
    y = jnp.arange(height)[:, None] - (height - 1) / 2
    x = jnp.arange(width) - (width - 1) / 2
    rows = jnp.cos(angles) * y - jnp.sin(angles) * x + (height - 1) / 2
    columns = jnp.sin(angles) * y + jnp.cos(angles) * x + (width - 1) / 2

    def sample_channel(channel: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
        return jax.scipy.ndimage.map_coordinates(channel, [rows, columns], order=1)

    sample_image_fn = jax.vmap(sample_channel, in_axes=(2, None, None), out_axes=2)
    return jax.vmap(sample_image_fn)(images, rows, columns)


def zoom(key: jax.Array, images: jax.Array) -> jax.Array:
    """Resizes a random crop of each of `images` to the full size.

    Along an axis of 32 pixels, the crop starts at pixel 0 to 3 and spans 26 to 29 pixels. For other
    sizes, both scale proportionally.
    """
    offsets = jax.random.randint(key, (2, 2, len(images), 1), 0, 4)

    def compute_positions(axis: int) -> jax.Array:
        size = images.shape[1 + axis]
        start = offsets[axis, 0] * size / 32
        length = (26 + offsets[axis, 1]) * size / 32
        return start + jnp.clip((jnp.arange(size) + 0.5) * length / size - 0.5, 0, length - 1)

    return _resample_images(images, compute_positions(0), compute_positions(1))


def jitter_color(key: jax.Array, images: jax.Array) -> jax.Array:
    """Multiplies the pixels of a random subset of the channels of `images` by random factors.

    Each channel is selected with probability 0.5, and each of its pixels gets an independent factor
    in [0.95, 1.05].
    """
    channel_key, pixel_key = jax.random.split(key)
    is_selected = jax.random.bernoulli(channel_key, shape=(len(images), 1, 1, images.shape[3]))
    factors = jax.random.uniform(pixel_key, images.shape, minval=0.95, maxval=1.05)
    return jnp.where(is_selected, images * factors, images)


# `plot_augmentations` labels its rows with the names of these functions.
PAPER_OPERATIONS = (translate, rotate, zoom, jitter_color)


def apply_paper_augmentation(key: jax.Array, images: jax.Array) -> jax.Array:
    """Applies the HOPE paper's augmentations: translation, rotation, zoom and color jitter.

    Each is applied to an independent random half of the batch `images`. `key` is the PRNG key.
    """
    selection_key, *keys = jax.random.split(key, 1 + len(PAPER_OPERATIONS))
    permutations = jax.random.bits(selection_key, (len(keys), len(images))).argsort()
    for operation, operation_key, ranks in zip(PAPER_OPERATIONS, keys, permutations, strict=True):
        is_selected = (ranks < len(images) // 2)[:, None, None, None]
        images = jnp.where(is_selected, operation(operation_key, images), images)
    return images


def apply_flip_and_shift(
    key: jax.Array, images: jax.Array, max_shift_fraction: float = 1 / 16
) -> jax.Array:
    """Flips each of `images` horizontally with probability 0.5, and shifts it by integer offsets.

    The offset along each axis is at most `max_shift_fraction` of the height, or 1 pixel if that is
    larger. `key` is the PRNG key.
    """
    batch_size, height, width, _ = images.shape
    max_shift = max(1, int(height * max_shift_fraction))
    row_samples, column_samples, flip_samples = jax.random.uniform(key, (3, batch_size, 1))
    row_shifts = jnp.floor(row_samples * (2 * max_shift + 1)) - max_shift
    column_shifts = jnp.floor(column_samples * (2 * max_shift + 1)) - max_shift
    columns = jnp.where(flip_samples < 0.5, jnp.arange(width)[::-1], jnp.arange(width))
    return _resample_images(images, jnp.arange(height) - row_shifts, columns - column_shifts)


def apply_cutout(key: jax.Array, images: jax.Array) -> jax.Array:
    """Sets a randomly centered rectangle in each of `images` to zero, using the PRNG `key`.

    The rectangle has 3/8 of the image's height and width, and is clipped at the borders.
    """

    def sample_axis_mask(key: jax.Array, size: int) -> jax.Array:
        box_size = size * 3 // 8
        offsets = jnp.arange(size) - jax.random.randint(key, (len(images), 1), 0, size)
        offsets += box_size // 2
        return (offsets >= 0) & (offsets < box_size)

    row_key, column_key = jax.random.split(key)
    row_mask = sample_axis_mask(row_key, images.shape[1])
    column_mask = sample_axis_mask(column_key, images.shape[2])
    return jnp.where(row_mask[:, :, None, None] & column_mask[:, None, :, None], 0, images)


def apply_flip_shift_cutout(key: jax.Array, images: jax.Array) -> jax.Array:
    """Applies `apply_flip_and_shift` and then `apply_cutout` to `images`, using the PRNG `key`.

    The maximum shift is 1/8 of the image height.
    """
    shift_key, cutout_key = jax.random.split(key)
    return apply_cutout(
        cutout_key, apply_flip_and_shift(shift_key, images, max_shift_fraction=1 / 8)
    )


AUGMENTATIONS: dict[str, Augmentation | None] = {
    "paper": apply_paper_augmentation,
    "flip_shift": apply_flip_and_shift,
    "flip_shift_cutout": apply_flip_shift_cutout,
    # These require the uncropped image, so the data loader applies them.
    "crop_flip": None,
    "random_resized_crop": None,
}

"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019), which mix pairs of labelled images."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hopejax.core.fusion import insert_cpu_barrier

_QUANTILE_COUNT = 4096


class MixedLabels(NamedTuple):
    """Holds the two labels of each mixed image.

    Attributes:
        first: The class indices (N,) of the images before mixing.
        second: The class indices (N,) of the images that were mixed into them.
        first_fraction: The fraction (N,) of each image that has the label `first`.
    """

    first: jax.Array
    second: jax.Array
    first_fraction: jax.Array


def mix_batch(
    key: jax.Array, images: jax.Array, labels: jax.Array, mixup_alpha: float, cutmix_alpha: float
) -> tuple[jax.Array, MixedLabels]:
    """Mixes each image with the previous one in the batch, as torchvision's MixUp and CutMix do.

    The whole batch has one mixing ratio, and one box. If both alphas are positive, one of the two
    methods is chosen with equal probability.

    Args:
        key: PRNG key.
        images: Float images (N, H, W, C).
        labels: Class indices (N,).
        mixup_alpha: Parameter of mixup's symmetric Beta distribution. 0 disables mixup.
        cutmix_alpha: Parameter of CutMix's symmetric Beta distribution. 0 disables CutMix.

    Returns:
        The mixed images and their labels.
    """
    method_sample, ratio_sample, center_y, center_x = jax.random.uniform(key, (4,))
    is_cutmix: bool | jax.Array = cutmix_alpha > 0
    if mixup_alpha and cutmix_alpha:
        is_cutmix = method_sample < 0.5
    # An alpha of 0 is replaced by the other one, because both branches are computed.
    mixup_ratio = _get_beta_quantile(mixup_alpha or cutmix_alpha, ratio_sample)
    box_side = jnp.sqrt(_get_beta_quantile(cutmix_alpha or mixup_alpha, ratio_sample))
    row_mask = _create_interval_mask(images.shape[1], center_y, box_side)
    column_mask = _create_interval_mask(images.shape[2], center_x, box_side)
    is_outside_box = ~(row_mask[:, None] & column_mask)
    pixel_weights = jnp.where(is_cutmix, is_outside_box, mixup_ratio)[:, :, None]
    # Without the barrier, XLA recomputes the weights for each image, which is ten times slower.
    pixel_weights = insert_cpu_barrier(pixel_weights)
    # Unlike reversing the batch, a roll sends only one image from each device to the next.
    images = pixel_weights * images + (1 - pixel_weights) * jnp.roll(images, 1, axis=0)
    first_fraction = jnp.full(labels.shape, pixel_weights.mean())
    return images, MixedLabels(labels, jnp.roll(labels, 1), first_fraction)


def _get_beta_quantile(alpha: float, probability: jax.Array) -> jax.Array:
    """Returns the quantile of Beta(`alpha`, `alpha`) at `probability` in [0, 1), from a table.

    `jax.random.beta` samples by rejection, in loops that take seconds to compile on a CPU.
    """
    from scipy.special import betaincinv  # Slow to import, and only needed for mixing.

    quantiles = betaincinv(alpha, alpha, (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT)
    return jnp.asarray(quantiles, jnp.float32)[(probability * _QUANTILE_COUNT).astype(int)]


def _create_interval_mask(size: int, center: jax.Array, length: jax.Array) -> jax.Array:
    """Returns the boolean mask (`size`,) of an interval, which is clipped at the borders.

    `center` and `length` are fractions of `size`.
    """
    offsets = jnp.arange(size) - jnp.floor(center * size)
    half_length = jnp.floor(length * size / 2)
    return (-half_length <= offsets) & (offsets < half_length)

import jax
import numpy as np
import pytest
from scipy import stats

from hopejax.training.mixing import mix_batch

pytestmark = pytest.mark.slow

HEIGHT, WIDTH = 12, 16
SAMPLE_COUNT = 2000
LABELS = np.arange(3)
# Each image is its one-hot label, so a mixed pixel shows the weight of each source image.
IMAGES = np.broadcast_to(np.eye(3, dtype=np.float32)[:, None, None], (3, HEIGHT, WIDTH, 3))


def sample_pixel_weights(mixup_alpha, cutmix_alpha):
    """Checks that mixed labels match their pixels, and returns the first image's pixel weights."""
    mix_fn = jax.vmap(
        lambda seed: mix_batch(jax.random.key(seed), IMAGES, LABELS, mixup_alpha, cutmix_alpha)
    )
    images, labels = jax.device_get(jax.jit(mix_fn)(np.arange(SAMPLE_COUNT)))
    assert (labels.second == [2, 0, 1]).all()
    fractions = labels.first_fraction[..., None]
    targets = fractions * np.eye(3)[labels.first] + (1 - fractions) * np.eye(3)[labels.second]
    np.testing.assert_allclose(images.mean(axis=(2, 3)), targets, atol=1e-5)
    return images[:, 0, :, :, 0]


def test_mix_batch_with_cutmix_samples_boxes_like_torchvision():
    is_pasted = sample_pixel_weights(0.0, 2.0) == 0
    rows = is_pasted.any(axis=2)
    columns = is_pasted.any(axis=1)
    np.testing.assert_array_equal(is_pasted, rows[:, :, None] & columns[:, None, :])
    rng = np.random.default_rng(0)
    size = np.array([HEIGHT, WIDTH])
    centers = rng.integers(0, size, (SAMPLE_COUNT, 2))
    half_lengths = (np.sqrt(1 - rng.beta(2, 2, (SAMPLE_COUNT, 1))) * size / 2).astype(int)
    lengths = np.minimum(centers + half_lengths, size) - np.maximum(centers - half_lengths, 0)
    assert stats.ks_2samp(is_pasted.sum(axis=(1, 2)), lengths.prod(axis=1)).pvalue > 0.001


def test_mix_batch_with_both_methods_blends_half_of_batches_with_beta_ratio():
    weights = sample_pixel_weights(0.5, 3.0)
    is_cutmix = np.isin(weights, [0, 1]).all(axis=(1, 2))
    assert is_cutmix.mean() == pytest.approx(0.5, abs=0.04)
    assert not np.ptp(weights[~is_cutmix], axis=(1, 2)).any()
    assert stats.kstest(weights[~is_cutmix, 0, 0], stats.beta(0.5, 0.5).cdf).pvalue > 0.001

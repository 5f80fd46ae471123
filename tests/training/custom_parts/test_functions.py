"""The validation and the fingerprints of a custom loss function and augmentation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from hopejax.errors import HopejaxError
from hopejax.training.custom_parts.functions import CustomAugmentation, CustomLoss

BATCH_SHAPE = (4, 3, 3, 1)


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda logits, labels: logits, r"loss_fn must .* \(4,\) or \(\), got float32 of shape"),
        (lambda logits, labels: labels, "loss_fn must return a floating-point .* got int32"),
        (lambda logits, labels: (logits.sum(), {}), "loss_fn must .* got tuple"),
        (lambda logits: logits.sum(), r"loss_fn\(logits, labels\).*TypeError"),
        (lambda logits, labels: 1 / 0, r"loss_fn.*test_functions.py, line \d+\): ZeroDivision"),
        (optax.softmax_cross_entropy, r"loss_fn.*integer labels of shape \(4,\)"),
    ],
)
def test_custom_loss_invalid_function_is_rejected(loss_fn, message):
    with pytest.raises(HopejaxError, match=message):
        CustomLoss(loss_fn, (4, 3))


@pytest.mark.parametrize(
    ("augment_fn", "message"),
    [
        (lambda key, images: images[:, 1:], r"augment_fn must .* \(4, 3, 3, 1\), got float32"),
        (lambda images, key: jnp.flip(images, 2), r"Cannot call augment_fn\(key, images\)"),
        (lambda key, images: images + np.random.default_rng().random(), "must be a pure function"),
    ],
)
def test_custom_augmentation_invalid_function_is_rejected(augment_fn, message):
    with pytest.raises(HopejaxError, match=message):
        CustomAugmentation(augment_fn, BATCH_SHAPE)


@pytest.mark.parametrize("loss_fn", [lambda x, y: x[:, 0] * y, lambda x, y: (x[:, 0] * y).mean()])
def test_custom_loss_per_example_or_scalar_gives_the_mean(loss_fn):
    assert CustomLoss(loss_fn, (2, 3))(jnp.full((2, 3), 3.0), jnp.array([1, 2])) == 4.5


@pytest.mark.parametrize("num_classes", [3, 5000])
@pytest.mark.parametrize("wrap_fn", [lambda function: function, jax.jit], ids=["plain", "jitted"])
def test_program_digest_covers_each_captured_value(num_classes, wrap_fn):
    def compute_digest(weight):
        weights = np.ones(num_classes, np.float32)
        weights[num_classes // 2] = weight
        loss_fn = wrap_fn(lambda logits, labels: (weights * logits).sum(1))
        return CustomLoss(loss_fn, (4, num_classes)).program_digest

    assert compute_digest(2) == compute_digest(2) != compute_digest(2.0001)


@pytest.mark.parametrize("wrap_fn", [lambda function: function, jax.jit], ids=["plain", "jitted"])
def test_fingerprint_of_host_callback_covers_its_results(wrap_fn):
    def compute_fingerprint(scale):
        def augment_on_host(key, images):
            return jax.pure_callback(lambda array: scale * np.asarray(array), images, images)

        return CustomAugmentation(wrap_fn(augment_on_host), BATCH_SHAPE).compute_fingerprint()

    stored = compute_fingerprint(2)
    assert stored.matches(compute_fingerprint(2))
    assert not stored.matches(compute_fingerprint(3))

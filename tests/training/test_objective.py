from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
from scipy.special import log_softmax

from hopejax.errors import HopejaxError
from hopejax.training.custom_parts.functions import CustomLoss
from hopejax.training.mixing import MixedLabels
from hopejax.training.objective import create_loss_fn, create_objective

LOGITS = np.random.RandomState(0).randn(4, 3).astype(np.float32)
LABELS = np.array([0, 2, 2, 1], np.int32)
CLASS_WEIGHTS = np.array([0.5, 3, 1], np.float32)


def compute_expected_losses(labels, label_smoothing=0.0):
    targets = (1 - label_smoothing) * np.eye(3)[labels] + label_smoothing / 3
    return -CLASS_WEIGHTS[labels] * (targets * log_softmax(LOGITS, axis=1)).sum(axis=1)


def test_loss_fn_with_class_weights_scales_smoothed_loss_by_label():
    losses = jax.jit(create_loss_fn(0.1, None, CLASS_WEIGHTS))(LOGITS, LABELS)
    np.testing.assert_allclose(losses, compute_expected_losses(LABELS, 0.1), rtol=1e-5)


def test_loss_fn_with_class_weights_scales_custom_loss():
    custom_loss = CustomLoss(optax.softmax_cross_entropy_with_integer_labels, LOGITS.shape)
    losses = jax.jit(create_loss_fn(0.0, custom_loss, CLASS_WEIGHTS))(LOGITS, LABELS)
    np.testing.assert_allclose(losses, compute_expected_losses(LABELS), rtol=1e-5)


def test_loss_fn_with_class_weights_and_scalar_custom_loss_raises():
    custom_loss = CustomLoss(lambda logits, labels: logits.mean(), LOGITS.shape)
    with pytest.raises(HopejaxError, match=r"one loss per image if config\.class_weights is set"):
        create_loss_fn(0.0, custom_loss, CLASS_WEIGHTS)


def test_objective_with_mixed_labels_interpolates_scalar_custom_loss():
    custom_loss = CustomLoss(lambda logits, labels: (logits[:, 0] * labels).max(), LOGITS.shape)
    adapter = SimpleNamespace(train=lambda variables, images, key, step: (images, {}))
    objective = create_objective(adapter, create_loss_fn(0.0, custom_loss, None))
    labels = MixedLabels(LABELS, LABELS[::-1], np.full(4, 0.25))
    loss, error_count, _ = jax.jit(objective)({}, LOGITS, labels, None, None)
    first_loss = (LOGITS[:, 0] * LABELS).max()
    second_loss = (LOGITS[:, 0] * LABELS[::-1]).max()
    assert loss == pytest.approx(0.25 * first_loss + 0.75 * second_loss)
    assert (
        error_count
        == (LOGITS.argmax(1) != LABELS[::-1]).sum()
        != (LOGITS.argmax(1) != LABELS).sum()
    )

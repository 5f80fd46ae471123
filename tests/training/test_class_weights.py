import numpy as np
import pytest

from hopejax.config import validate_config
from hopejax.data import ArraySplit, StreamedSplit
from hopejax.data.image_keys import RECORD_DTYPE
from hopejax.errors import HopejaxError
from hopejax.training.class_weights import compute_class_weights

CLASS_NAMES = ("T-shirt/top", "Ankle boot", "65+", "empty")
LABELS = np.repeat(np.arange(3, dtype=np.int32), [6, 3, 1])
TRAIN = ArraySplit(np.zeros((10, 1, 1, 1), np.uint8), LABELS)


class OpaqueSplit(StreamedSplit):
    known_labels = None


def compute_configured_weights(value, train=TRAIN):
    config = validate_config({"class_weights": value})
    return compute_class_weights(config.class_weights, train, CLASS_NAMES)


@pytest.mark.parametrize("value", ["none", ""])
def test_class_weights_disabled_returns_none(value):
    assert compute_configured_weights(value) is None


def test_class_weights_balanced_divides_total_equally_among_classes_with_images():
    weights = compute_configured_weights("balanced")
    np.testing.assert_allclose(weights[:3], [10 / 18, 10 / 9, 10 / 3], rtol=1e-6)
    assert np.isfinite(weights[3])


def test_class_weights_without_known_labels_counts_readable_records():
    records = np.zeros(12, RECORD_DTYPE)
    records["label"] = [*LABELS, -1, -1]
    weights = compute_configured_weights("balanced", OpaqueSplit(None, None, records))
    np.testing.assert_array_equal(weights, compute_configured_weights("balanced"))
    with pytest.raises(HopejaxError, match="known_labels or records, got a OpaqueSplit"):
        compute_configured_weights("balanced", OpaqueSplit(None, None))


def test_class_weights_by_name_keeps_ratios_with_mean_of_one():
    weights = compute_configured_weights("ankle boot:2 + 65+:8e+0")
    np.testing.assert_allclose(weights, [0.5, 1, 4, 0.5])


@pytest.mark.parametrize(
    ("value", "pattern"),
    [
        ("balance", "none, balanced, or CLASS:WEIGHT pairs .* got 'balance'"),
        ("empty:-1", "finite weights >= 0"),
        ("empty:1+empty:2", "distinct classes"),
        ("Ankle boots:2", "got 'Ankle boots'. Did you mean Ankle boot?"),
        ("T-shirt/top:0+Ankle boot:0+65+:0", "> 0 for at least one class with training images"),
    ],
)
def test_class_weights_invalid_value_raises(value, pattern):
    with pytest.raises(HopejaxError, match=pattern):
        compute_configured_weights(value)

"""Tests of the validation of a config against the dataset and the devices."""

import pytest

from tests.helpers.run_files import assert_training_rejected


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"batch_size": 68}, r"training images \(67\), got 68"),
        ({"batch_size": 6}, "multiple of 4 for 4 devices, got 6. Try 8"),
        ({"batch_size": 12, "accumulation": 2}, "4 devices x 2 microbatches, got 12. Try 16"),
    ],
)
def test_training_setup_with_invalid_batch_size_raises(tmp_path, overrides, pattern):
    assert_training_rejected(tmp_path, pattern, **overrides)

import numpy as np
import pytest

from hopejax.runs import legacy
from hopejax.runs.directory import RunDirectory
from tests.helpers.paths import FIXTURES_DIRECTORY


def test_read_history_of_format_6_renames_largest_cosine():
    directory = RunDirectory(FIXTURES_DIRECTORY / "runs/format_6")
    assert "largest_cosine/projection_1" in directory.metrics_file.read_text()
    record = directory.read_history()[-1]
    assert record["max_cosine/projection_1"] > record["cosine/projection_1"]


@pytest.mark.parametrize(
    ("arrays", "expected_count"),
    [
        ({"epoch_loss_sum": 0.0}, 0),
        ({"epoch_loss_sum": 1.5}, np.iinfo(np.int32).min),
        ({"epoch_loss_sum": 1.5, "epoch_error_count": 7}, 7),
    ],
)
def test_upgrade_checkpoint_arrays_marks_uncounted_partial_epoch(arrays, expected_count):
    assert legacy.upgrade_checkpoint_arrays(arrays)["epoch_error_count"] == expected_count

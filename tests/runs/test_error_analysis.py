import shutil

import numpy as np
import pytest

from hopejax.runs import error_analysis
from hopejax.runs.error_analysis import read_error_analysis, write_error_analysis
from hopejax.runs.paths import ERROR_ANALYSIS_FILE
from tests.helpers.paths import FIXTURES_DIRECTORY

FORMAT_1_DIRECTORY = FIXTURES_DIRECTORY / "error_analysis/format_1"
FORMAT_2_DIRECTORY = FIXTURES_DIRECTORY / "error_analysis/format_2"


def test_read_error_analysis_of_format_1_gives_stored_values():
    """Never regenerate this fixture: users have files in this format."""
    analysis = read_error_analysis(FORMAT_1_DIRECTORY, step=8)
    assert analysis.multiply_adds == 24
    assert analysis.confusion_counts.tolist() == [[0, 0, 3], [1, 1, 2], [1, 0, 1]]
    assert analysis.mistake_classes.tolist() == [[1, 0]]
    assert analysis.mistake_confidences.tolist() == [0.75]
    assert analysis.mistake_locations.tolist() == ["test/犬/1.png"]
    np.testing.assert_array_equal(analysis.mistake_thumbnails, np.arange(12).reshape(1, 2, 2, 3))


def test_read_error_analysis_of_format_2_gives_keys_and_no_images():
    analysis = read_error_analysis(FORMAT_2_DIRECTORY, step=8)
    assert analysis.mistake_locations.tolist() == ["test/犬/1.png"]
    assert analysis.mistake_keys.tolist() == [2**63 + 1]
    assert analysis.mistake_thumbnails is None


def test_read_error_analysis_missing_or_of_other_step_returns_none(tmp_path, caplog):
    assert read_error_analysis(tmp_path, step=8) is None
    assert read_error_analysis(FORMAT_1_DIRECTORY, step=16) is None
    assert not caplog.text


@pytest.mark.parametrize("size", [0, 10, 1000])
def test_read_error_analysis_truncated_warns(tmp_path, caplog, size):
    path = shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "run") / ERROR_ANALYSIS_FILE
    path.write_bytes(path.read_bytes()[:size])
    assert read_error_analysis(path.parent, step=8) is None
    assert "which is corrupt" in caplog.text


def test_read_error_analysis_of_newer_format_warns(tmp_path, caplog, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(error_analysis, "FORMAT_VERSION", 99)
        write_error_analysis(tmp_path, read_error_analysis(FORMAT_1_DIRECTORY, step=8))
    assert read_error_analysis(tmp_path, step=8) is None
    assert "format_version must be <= 2, got 99" in caplog.text

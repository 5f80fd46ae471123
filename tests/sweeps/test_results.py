"""Reading result files of every format, and rejecting corrupt ones."""

import json
import shutil

import pytest

from hopejax.sweeps.consistency import get_input_fingerprints
from hopejax.sweeps.results import ResultStore
from tests.helpers.paths import FIXTURES_DIRECTORY
from tests.helpers.sweeps import (
    COMPARISON_FLAGS,
    RESULTS_DIRECTORY,
    read_summary_rows,
    run_sweep,
    write_results,
)


def test_result_store_copies_unrelated_files_and_windows_encoding_have_no_effect():
    write_results({0: 7.0})
    expected_rows = read_summary_rows(*COMPARISON_FLAGS)
    (path,) = RESULTS_DIRECTORY.iterdir()
    shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    path.with_name(f"._{path.name}").write_bytes(b"\0\5")
    path.with_name("notes.json").write_text("[]")
    assert read_summary_rows(*COMPARISON_FLAGS) == expected_rows


@pytest.mark.parametrize(
    ("changed_keys", "expected_message"),
    [
        ({"format_version": 99}, "newer hopejax"),
        ({"last_epoch": None}, "Cannot parse"),
        ({"last_epoch": {"test_error": "7", "test_top5_error": 1}}, "Cannot parse"),
        ({"images_per_second": float("inf")}, "images_per_second must be finite, got inf"),
        ({"config": []}, "Cannot parse"),
        ({"signature": {"name": "Net"}}, "Cannot parse"),
    ],
)
def test_result_store_invalid_file_error_names_file(changed_keys, expected_message):
    write_results({0: 7.0})
    (path,) = RESULTS_DIRECTORY.iterdir()
    path.write_text(json.dumps(json.loads(path.read_text()) | changed_keys))
    error = run_sweep(*COMPARISON_FLAGS, "--print-only", expected_status=1)
    assert expected_message in error
    assert path.name in error


@pytest.mark.parametrize(
    ("format_version", "expected_weights_digest"),
    [(1, ""), (2, "0123456789abcdef"), (3, ""), (4, ""), (5, ""), (6, "")],
)
def test_result_store_fixture_of_each_format_loads(format_version, expected_weights_digest):
    """Never regenerate these fixtures: users have files in these formats."""
    store = ResultStore(FIXTURES_DIRECTORY / f"sweep_results/format_{format_version}")
    ((trial_name, result),) = store.by_name.items()
    assert (store.directory / f"{trial_name}.json").exists()
    assert result.start_weights == expected_weights_digest
    assert "largest_cosine" not in str(result.last_epoch)
    model_fingerprint = get_input_fingerprints(result).model_fingerprint
    assert (model_fingerprint is not None) == (format_version in (3, 4))
    assert bool(model_fingerprint and model_fingerprint.checksums) == (format_version == 4)
    part_fingerprints = get_input_fingerprints(result).part_fingerprints
    assert sorted(part_fingerprints) == (["loss_fn", "optimizer"] if format_version == 5 else [])

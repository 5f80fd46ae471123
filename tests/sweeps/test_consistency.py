"""Rejection of results that used different inputs with the same name."""

import pytest

from tests.helpers.sweeps import COMPARISON_FLAGS, run_sweep, write_results


def test_validate_consistent_inputs_variants_with_different_datasets_are_rejected():
    write_results({0: 7.0})
    write_results({0: 8.0}, result_fields={"data_fingerprint": "other"}, variant="baseline")
    error = run_sweep(*COMPARISON_FLAGS, "--print-only", expected_status=1)
    assert "two different datasets" in error


@pytest.mark.parametrize(
    ("result_fields", "expected_status", "expected_output"),
    [
        ({"data_fingerprint": "f"}, 0, "8.50"),  # Format 1 stores only the first component.
        ({"data_fingerprint": "f-2"}, 1, "two different datasets"),
        ({"data_fingerprint": "f-1", "start_weights": "b"}, 1, "different weights"),
    ],
)
def test_validate_consistent_inputs_seeds_pool_only_with_equal_data_and_weights(
    result_fields, expected_status, expected_output
):
    first_fields = {"data_fingerprint": "f-1", "start_weights": "a"}
    write_results({0: 8.0}, result_fields=first_fields, init_from="base")
    write_results({1: 9.0}, result_fields=result_fields, init_from="base")
    flags = ("--config=cifar10_hope", "--config.init_from=base", "--print-only")
    assert expected_output in run_sweep(*flags, expected_status=expected_status)

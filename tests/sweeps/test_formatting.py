"""The Markdown and CSV output of a sweep."""

import pytest

from tests.helpers.sweeps import COMPARISON_FLAGS, read_summary_rows, run_sweep, write_results


def test_format_markdown_missing_diverged_and_finished_configs_show_status():
    write_results({0: 7.0, 1: 8.0, 2: None})
    write_results({0: None}, variant="single_lin_block")
    output = run_sweep(*COMPARISON_FLAGS, "--print-only")
    assert "| baseline | test top-1 error | not run | 0 | 8.30 (CIFAR-10) | the paper's |" in output
    assert "| single_lin_block | test top-1 error | diverged | 0 (1 diverged) |" in output
    assert "| single_hope_block | test top-1 error | 7.50 ± 6.35 | 2 (1 diverged) | 7.06" in output


def test_formatters_formula_and_markup_in_values_are_escaped():
    flags = ("--config=quickstart", "--grid=dataset==1+1,a|<b>*c*\n_d_")
    assert [row["dataset"] for row in read_summary_rows(*flags)] == ["'=1+1", r"a|<b>*c*\n_d_"]
    assert r"| a\|\<b\>\*c\* \_d\_ |" in run_sweep(*flags, "--print-only")


@pytest.mark.parametrize("table_format", ["markdown", "csv"])
@pytest.mark.parametrize("values", ["{}", "{},cifar10"], ids=["constant", "varied"])
def test_formatters_control_characters_are_escaped(table_format, values):
    grid_flag = "--grid=dataset=" + values.format("a\x1b[2J\x07\u202eb")
    output = run_sweep("--config=quickstart", grid_flag, "--print-only", f"--format={table_format}")
    assert output.replace("\n", "").isprintable()
    assert "ax1b[2Jx07u202eb" in output.replace("\\", "")

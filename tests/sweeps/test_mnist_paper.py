"""The tables of the MNIST paper."""

import pytest

from tests.helpers.sweeps import read_summary_rows


@pytest.mark.parametrize(
    ("table", "override", "expected_errors"),
    [
        ("mnist1", "components=1200", "1.16 0.86 0.81 0.73 0.64"),
        ("mnist1", "features=hope", "0.76 0.71 0.64 0.67"),
        ("mnist2", "width=1", "1.49 1.45 1.52 1.53 1.18 1.21 1.19"),
        ("mnist5", "labelled_images=1000", "8.32 2.91 2.46"),
        ("mnist5", "dataset=my_digits", "8.32 3.2 0.92 2.91 1.47 0.71 2.46 0.9 0.4"),
    ],
)
def test_mnist_table_has_published_errors_and_is_no_reproduction(table, override, expected_errors):
    rows = read_summary_rows(f"--table={table}", f"--config.{override}")
    assert [row["paper"] for row in rows] == expected_errors.split()
    assert all("not a reproduction: hopejax's training settings" in row["recipe"] for row in rows)


def test_mnist_builtin_configs_match_table_entries():
    names = ("baseline", "lin", "hope", "unsupervised", "semi_supervised")
    rows = [row for name in names for row in read_summary_rows(f"--config=mnist_{name}")]
    assert [row["paper"] for row in rows] == ["1.49", "1.52", "1.21", "0.64", "0.4"]
    assert not any("(paper:" in row["recipe"] for row in rows)

"""The published results that a sweep prints beside its errors."""

import pytest

from hopejax.config import load_config
from hopejax.sweeps.paper import PaperResult
from tests.helpers.sweeps import read_summary_rows


@pytest.mark.parametrize(
    ("table", "expected_errors"),
    [
        (1, "8.01 7.86 7.77 7.92 8.12 7.71 7.06 7.57"),
        (2, "8.43 8.31 8.06 7.46 7.06 7.37 7.63"),
        (
            4,
            "8.3 7.97 7.77 8.3 7.06 9.29 7.88 6.96 6.88 6.65 7.21 5.89 8.16 6.47 30.71 30.13 "
            "29.96 31.85 29.47 39.28 31.01 29.38 28.91 28.79 30.27 26.99 35.52 27.59",
        ),
        (5, "9.5 9.5 9.3 9.6 9.0"),
    ],
)
def test_table_without_overrides_has_published_errors_and_recipe(table, expected_errors):
    rows = read_summary_rows(f"--table={table}")
    assert [row["paper"] for row in rows] == expected_errors.split()
    assert {(row["status"], row["recipe"]) for row in rows} == {("not run", "the paper's")}


@pytest.mark.parametrize("config_name", ["cifar10_resnet_hope", "quickstart"])
def test_find_nearest_result_other_network_or_dataset_finds_none(config_name):
    (row,) = read_summary_rows(f"--config={config_name}")
    assert (row["paper"], row["recipe"]) == ("", "not in the paper")


@pytest.mark.parametrize(
    ("train_count", "expected"), [(1_281_167, True), (1_280_300, True), (128_000, False)]
)
def test_matches_image_counts_imagenet_tolerates_only_removed_duplicates(train_count, expected):
    settings = load_config("imagenet_vgg16_hope").to_dict()
    assert PaperResult(settings, 9.0).matches_image_counts(train_count, 50_000) == expected

"""Tests the detection of trees whose directories may not be the classes."""

import pytest

from hopejax.errors import HopejaxError
from tests.helpers.datasets import FORMAT_1_FINGERPRINT
from tests.helpers.formats import create_directory_tree


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (("images", "annotations/trimaps"), "'annotations' is not a class name"),
        (("photos", "masks"), "'masks' is not a class name"),
        (("skin_part_1", "skin_part_2"), "is not a class name"),
        (("cat", "dog", "pets/cat", "pets/dog"), "'pets' contains a copy of the class"),
        (("art/x/cat", "art/x/dog", "photo/x/cat", "photo/x/dog"), "same subdirectories"),
        (("cat/train", "cat/test", "dog/train", "dog/test"), "same subdirectories"),
        (("extra", "test", "train"), "have split names"),
        (("cat", "dog", "test"), "have split names"),
        (("data/cat", "data/dog", "figures"), "'data' is not a class name"),
    ],
)
def test_find_ambiguity_reason_with_ambiguous_tree_requires_labels_option(
    dataset_factory, directories, message
):
    with pytest.raises(HopejaxError, match=f"{message}.*labels=folders"):
        dataset_factory(create_directory_tree(*directories))
    expected = tuple(sorted({directory.partition("/")[0] for directory in directories}))
    for options in ({"labels": "folders"}, {"run_fingerprint": FORMAT_1_FINGERPRINT}):
        assert (
            dataset_factory(create_directory_tree(*directories), **options).class_names == expected
        )


@pytest.mark.parametrize(
    "directories",
    [
        ("cat/images", "dog/images"),
        ("cat/2024", "cat/2025", "dog/2025", "dog/park", "dog"),
        ("cat/cat", "dog/with/cat"),
        ("masks", "no_masks"),
    ],
)
def test_find_ambiguity_reason_with_ordinary_subdirectories_accepts_tree(
    dataset_factory, directories
):
    dataset = dataset_factory(create_directory_tree(*directories))
    assert (len(dataset.class_names), len(dataset.train) + len(dataset.test)) == (
        2,
        2 * len(directories),
    )

"""Tests distinguishing missing-label markers from class names."""

import pytest

from hopejax.errors import HopejaxError
from tests.helpers.label_tables import create_labeled_files


@pytest.mark.parametrize(
    ("classes", "marker"),
    [("cat dog", marker) for marker in ("NA", "nan", "#N/A", "NULL", "?", "-", "unlabeled", "-1")]
    + [("0 1 2", "-1.0")],
)
def test_find_missing_markers_with_common_marker_excludes_it_from_classes(
    label_reader, classes, marker
):
    files = create_labeled_files([*classes.split(), marker] * 2)
    assert set(label_reader(files)[0].values()) == set(classes.split())
    assert len(set(label_reader(files, "+keep_markers")[0].values())) == len(classes.split()) + 1


@pytest.mark.parametrize("classes", ["-1 1", "-2 -1 0", "+ -", "none mild", "unknown cat"])
def test_find_missing_markers_with_similar_classes_keeps_marker_as_class(label_reader, classes):
    assert set(label_reader(create_labeled_files(classes.split() * 2))[0].values()) == set(
        classes.split()
    )


@pytest.mark.parametrize("classes", ["None Mild Severe", "-1 0 1", "NA EU AS"])
def test_validate_missing_markers_with_ambiguous_marker_requires_labels_option(
    label_reader, classes
):
    files = create_labeled_files(classes.split() * 2)
    with pytest.raises(HopejaxError, match=f"'{classes.split()[0]}' in .* may be a class"):
        label_reader(files)
    assert set(label_reader(files, "+keep_markers")[0].values()) == set(classes.split())

"""Parses the value of `labels`, which selects how a dataset's labels are read."""

from typing import NamedTuple

FOLDERS = "folders"
SUBFOLDERS = "subfolders"
TABLE = "table"
ONE_HOT = "one_hot"
KEEP_MARKERS = "+keep_markers"
IGNORE_SPLITS = "+ignore_splits"


class LabelOptions(NamedTuple):
    """Holds the parsed `labels` argument of `open_dataset`, which selects how labels are read.

    Attributes:
        source: Where the labels are: FOLDERS (directory names), SUBFOLDERS (second-level directory
            names), TABLE (a label file), ONE_HOT (one-hot columns), a column name, or "" to detect
            it.
        keep_markers: Whether to treat missing-label markers, such as "NA", as class names.
        ignore_splits: Whether to ignore Boolean split columns, such as `is_valid`, and files that
            list the images of a split, such as test.txt.
    """

    source: str = ""
    keep_markers: bool = False
    ignore_splits: bool = False


def parse_label_options(labels: str) -> LabelOptions:
    """Parses a `labels` string, such as "breed+keep_markers", into `LabelOptions`.

    The string is a label source, optionally followed by "+keep_markers" and "+ignore_splits".
    """
    source = labels.replace(KEEP_MARKERS, "").replace(IGNORE_SPLITS, "")
    return LabelOptions(
        source=source,
        keep_markers=KEEP_MARKERS in labels or source == FOLDERS,
        ignore_splits=IGNORE_SPLITS in labels,
    )

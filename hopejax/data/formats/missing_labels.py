"""Distinguishes the markers of a missing label from class names."""

import re
from collections.abc import Collection

from hopejax.data.formats.label_options import KEEP_MARKERS
from hopejax.errors import HopejaxError

_UNLABELED_NAME = re.compile(
    r"(no|missing)[ _-]?labels?|(un|not)[ _-]?(labell?ed|annotated|tagged)", re.IGNORECASE
)
_SPREADSHEET_ERRORS = ("#VALUE!", "#REF!", "#DIV/0!", "#NAME?")
# Case-sensitive, as pandas, R, SQL and spreadsheets write them: "Na" and "none" are words.
_NULL_VALUES = frozenset(
    ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N", "None", "-1")
).union(_SPREADSHEET_ERRORS)
_NULL_SYMBOLS = frozenset(("?", "-", "--"))


def is_missing_marker(value: str) -> bool:
    """Returns whether `value` is a missing-label marker, such as "NA", "?" or "unlabeled"."""
    return value in _NULL_VALUES or value in _NULL_SYMBOLS or bool(_UNLABELED_NAME.fullmatch(value))


def find_unlabeled_names(names: Collection[str]) -> set[str]:
    """Returns the subset of `names` that mean "unlabeled", such as "no_label".

    The set is empty if another name contains "label", because the classes then describe product
    labels, as with "no_label" and "crooked_label".
    """
    unlabeled = {name for name in names if _UNLABELED_NAME.fullmatch(name)}
    if any("label" in name.lower() for name in names if name not in unlabeled):
        return set()
    return unlabeled


def find_missing_markers(values: Collection[str]) -> set[str]:
    """Returns the missing-label markers among `values`, the distinct training labels.

    Two markers are treated as classes instead: "-1" if the only other value is 1 or another value
    is negative, and a symbol such as "-" if another value is also a symbol, such as "+".
    """
    classes = {value for value in values if not is_missing_marker(value)}
    markers = find_unlabeled_names(values) | _NULL_VALUES.intersection(values)
    if all(any(map(str.isalnum, name)) for name in classes):
        markers |= _NULL_SYMBOLS.intersection(values)
    if classes in ({"1"}, {"+1"}) or any(re.fullmatch(r"-\d+", name) for name in classes):
        markers.discard("-1")
    return markers


def validate_missing_markers(
    markers: Collection[str], classes: Collection[str], origin: object
) -> None:
    """Checks that none of `markers` could also be a class name.

    Args:
        markers: The training labels that would be treated as missing, such as "NA".
        classes: The remaining training labels.
        origin: The source of the labels, for the error message.

    Raises:
        HopejaxError: If a marker is ambiguous, such as "-1" with the classes "0" and "1".
    """
    is_ambiguous = {
        "None": True,
        "-1": set(classes) == {"0", "1"},
        "NA": all(re.fullmatch(r"[A-Z]{1,2}", name) for name in classes),
    }
    for marker in sorted(markers):
        if is_ambiguous.get(marker):
            raise HopejaxError(
                f"the label {marker!r} in {origin} may be a class or a missing label. If it is a"
                f" class, append {KEEP_MARKERS} to labels, as in labels={KEEP_MARKERS}."
                " Otherwise replace it with 'unlabeled'"
            )

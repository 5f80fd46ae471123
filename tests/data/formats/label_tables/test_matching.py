"""Tests matching the rows of a table to images and labels."""

import pytest

from hopejax.errors import HopejaxError
from tests.helpers.label_tables import ROWS, create_flat_images, encode_table


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"a.csv": encode_table([[*row, 5] for row in ROWS], ("id", "dx", "age"))},
            "NAME: 'dx', 'age'",
        ),
        ({"a.csv": encode_table([*ROWS, [ROWS[0][0], "cow"]])}, "000.png has the class 'cow'"),
        (
            {"a.csv": encode_table(ROWS), "b.csv": encode_table([[ROWS[0][0], "cow"]])},
            "must have one class",
        ),
        ({"a.csv": encode_table([*ROWS[:7], [ROWS[7][0], "Café"]])}, "both 'Café' and 'café'"),
        ({"a.csv": encode_table(ROWS)} | create_flat_images("masks"), "matches several images"),
        (
            {"a.csv": encode_table([[file_name, "x"] for file_name, _ in ROWS])},
            "two classes, got 'x'",
        ),
        ({"a.parquet": b"PAR1"}, "a.parquet cannot be read"),
    ],
)
def test_match_table_with_ambiguous_labels_raises_with_cause(label_reader, files, message):
    with pytest.raises(HopejaxError, match=message):
        label_reader(create_flat_images("images") | files)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"file,label\n000.png,oak, red\n001.png,elm\n", "has 3 cells, expected 2"),
        ("a.csv", b"000.png,oak, red\n001.png,elm\n002.png,elm\n", "has 3 cells, expected 2"),
        ("a.csv", b"label,file\noak, red,000.png\na,001.png\nb,002.png\n", "has 3 cells"),
        ("a.csv", b"file,label,note\n000.png,oak, red,\n001.png,elm,\n", "has 4 cells"),
        (
            "a.csv",
            b'file,label,note\n000.png,a,\n001.png,b,"5\n002.png,c,\n',
            "row 3 opens a quote",
        ),
        ("a.csv", b"file,a,b\n000.png,1,0\n001.png,0,1\n002.png,1,1\n", "must have one class"),
        ("a.csv", b"file,y\n000.png,-1\n001.png,1\n000.png,1\n", "must have one class"),
        ("a.jsonl", b'{"f": "000.png", "label": [1, 2]}\n', "must be one class"),
        ("a.jsonl", b'{"f": "000.png", "label": 1}\n{"f": "001.p', "line 2 is not a JSON object"),
    ],
    ids=range(9),
)
def test_match_table_with_malformed_table_raises_with_cause(label_reader, name, content, message):
    with pytest.raises(HopejaxError, match=message):
        label_reader(create_flat_images("images") | {name: content})

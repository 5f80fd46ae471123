"""Builds small datasets whose labels are in tables."""

import json

from tests.helpers.datasets import create_smooth_image, encode_image

IMAGE = encode_image(create_smooth_image(0, 4, 4))
CLASS_NAMES = ["café", "dog, big"]
ROWS = [[f"{index:03}.png", CLASS_NAMES[index % 2]] for index in range(8)]
TRAIN_LABELS = {f"train/{file_name}": class_name for file_name, class_name in ROWS}


def create_flat_images(*directories):
    """Returns the image files of `ROWS` in each of `directories`."""
    return {f"{directory}/{file_name}": IMAGE for directory in directories for file_name, _ in ROWS}


def encode_table(
    rows, header=("image", "label"), delimiter=",", newline="\n", encoding="utf-8", preamble=""
):
    def quote_cell(cell):
        return f'"{cell}"' if delimiter in str(cell) else str(cell)

    all_rows = [header, *rows] if header else rows
    lines = (delimiter.join(map(quote_cell, row)) + newline for row in all_rows)
    return (preamble + "".join(lines)).encode(encoding)


def encode_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def create_labeled_files(labels, **table_options):
    """Returns the files of a dataset whose image `i` has the cell `labels[i]`."""
    rows = [[f"{index}.png", label] for index, label in enumerate(labels)]
    images = {f"images/{file_name}": IMAGE for file_name, _ in rows}
    return images | {"labels.csv": encode_table(rows, **table_options)}


def get_directory_labels(paths):
    """Returns the top-level directory of each of `paths`, by path."""
    return {path: path.partition("/")[0] for path in paths}

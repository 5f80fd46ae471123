"""Tests the IDX file format."""

import gzip

import numpy as np
import pytest

from hopejax.data import open_dataset
from hopejax.errors import HopejaxError
from tests.helpers.datasets import write_files
from tests.helpers.formats import IDX_IMAGES, create_idx_files


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (create_idx_files(), IDX_IMAGES),
        (create_idx_files("MNIST/raw/{}-{}-idx{}-ubyte.gz", gzip.compress), IDX_IMAGES),
        (create_idx_files("{}-{}.idx{}-ubyte"), IDX_IMAGES),
        (create_idx_files("emnist-letters-{}-{}-idx{}-ubyte"), IDX_IMAGES.swapaxes(1, 2)),
    ],
)
def test_open_idx_files_with_any_naming_returns_images_and_labels(tmp_path, files, expected):
    dataset = open_dataset(write_files(tmp_path, files), image_size=4, workers=0)
    assert (dataset.class_names, dataset.test.labels.tolist()) == (("1", "2", "3"), [0, 1, 2])
    np.testing.assert_array_equal(
        np.vstack([dataset.train.images, dataset.test.images])[..., 0], expected
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (create_idx_files(transform_fn=lambda content: content[:-1]), "truncated"),
        (create_idx_files("{}-{}-idx{}-ubyte.gz"), "not an IDX file"),
        (dict(list(create_idx_files().items())[:3]), "missing the IDX file of the test labels"),
        (create_idx_files() | create_idx_files("other-{}-{}-idx{}-ubyte"), "one dataset, got 2"),
    ],
)
def test_open_idx_files_with_invalid_files_raises_with_cause(tmp_path, files, message):
    with pytest.raises(HopejaxError, match=message):
        open_dataset(write_files(tmp_path, files))

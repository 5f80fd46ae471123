import numpy as np
import pytest

from hopejax.analysis.mistake_images import read_mistake_images
from hopejax.data import from_arrays
from hopejax.runs.directory import RunDirectory
from hopejax.runs.error_analysis import read_error_analysis
from tests.helpers.paths import FIXTURES_DIRECTORY

DIRECTORY = RunDirectory(FIXTURES_DIRECTORY / "error_analysis/format_1")


@pytest.fixture
def analysis():
    return read_error_analysis(DIRECTORY.path, step=8)


def test_read_mistake_images_of_format_1_returns_stored_thumbnails(analysis):
    images = read_mistake_images(DIRECTORY, analysis, dataset=None)
    np.testing.assert_array_equal(images[0], np.arange(12).reshape(2, 2, 3))


def test_read_mistake_images_with_array_dataset_finds_images_by_key(analysis):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 4, 4, 3), np.uint8)
    labels = np.arange(8) % 2
    dataset = from_arrays((pixels[:4], labels[:4]), (pixels[4:], labels[4:]))
    analysis = analysis._replace(mistake_keys=dataset.test.keys[[3, 1]], mistake_thumbnails=None)
    images = read_mistake_images(DIRECTORY, analysis, dataset)
    np.testing.assert_array_equal([images[0], images[1]], pixels[[7, 5]])

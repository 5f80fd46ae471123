"""Tests of `prepare_run_data` for new runs. tests/integration/test_provenance.py has the others."""

import pytest

from hopejax.data import open_dataset
from hopejax.errors import HopejaxError
from hopejax.training.distributed import DeviceMesh
from hopejax.training.run_data import prepare_run_data
from tests.helpers.runs import create_tiny_array_dataset, create_tiny_config, create_tiny_dataset


def resolve_config(dataset, **overrides):
    return prepare_run_data(create_tiny_config(**overrides), dataset, DeviceMesh(), None).config


def test_prepare_run_data_with_known_labels_logs_class_counts(caplog):
    caplog.set_level("INFO", "hopejax")
    resolve_config(create_tiny_dataset())
    assert "red (23 + 4), green (22 + 5), blue (22 + 4)" in caplog.text


def test_prepare_run_data_with_opened_dataset_records_its_options(image_directory):
    path = str(image_directory)
    dataset = open_dataset(path, image_size=3, validation=0.2, workers=0)
    config = resolve_config(dataset, image_size=32)
    assert (config.dataset, config.image_size, config.validation) == (path, 3, 0.2)


def test_prepare_run_data_with_arrays_records_their_size():
    config = resolve_config(create_tiny_array_dataset(), image_size=32)
    assert (config.dataset, config.image_size, config.validation) == ("(arrays)", 4, 0)


def test_prepare_run_data_with_conflicting_validation_raises():
    with pytest.raises(HopejaxError, match=r"Pass validation=0\.1 to from_arrays"):
        resolve_config(create_tiny_array_dataset(), validation=0.1)

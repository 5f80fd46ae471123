"""Tests of the configs and datasets that may resume a stored run."""

import dataclasses

import pytest

from hopejax.training import train_and_evaluate
from tests.helpers.run_files import assert_training_rejected, edit_metadata
from tests.helpers.runs import create_tiny_config, create_tiny_dataset


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"seed": 1, "beta": 2.0}, "beta must be 0.15, got 2.0; config.seed must be 0, got 1"),
        ({"epochs": 2}, "epochs must be 3, got 2"),
        ({"init_from": "other"}, "init_from must be '', got 'other'"),
    ],
)
def test_validate_resume_with_changed_config_raises(finished_run, overrides, pattern):
    assert_training_rejected(finished_run, pattern, **overrides)


def test_validate_resume_with_more_epochs_under_warmup_decay_raises(finished_run):
    with edit_metadata(finished_run) as document:
        document["config"]["schedule"] = "warmup_decay"
    pattern = "epochs must be 3, got 4"
    assert_training_rejected(finished_run, pattern, schedule="warmup_decay", epochs=4)


def test_validate_resume_with_changed_init_from_passes_only_if_source_moved(finished_run, tmp_path):
    source = tmp_path / "source"
    destination = tmp_path / "moved"
    source.mkdir()
    with edit_metadata(finished_run) as document:
        document["config"]["init_from"] = str(source)
    assert_training_rejected(finished_run, "init_from", init_from=str(destination))

    source.rename(destination)
    config = create_tiny_config(init_from=str(destination))
    assert len(train_and_evaluate(config, finished_run, create_tiny_dataset())) == 3


def test_validate_resume_with_changed_dataset_raises(finished_run):
    dataset = dataclasses.replace(create_tiny_dataset(), fingerprint="x")
    assert_training_rejected(finished_run, "different images", dataset)

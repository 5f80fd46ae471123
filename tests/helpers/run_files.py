"""Helpers that edit a run's metadata, and check that a rejected training modifies no file."""

import contextlib
import json

import pytest

from hopejax.errors import HopejaxError
from hopejax.training import train_and_evaluate
from tests.helpers.runs import create_tiny_config, create_tiny_dataset, read_file_contents


@contextlib.contextmanager
def edit_metadata(workdir):
    """Yields the parsed config.json of `workdir`, and writes it back on exit."""
    path = workdir / "config.json"
    document = json.loads(path.read_text())
    yield document
    path.write_text(json.dumps(document))


def assert_training_rejected(workdir, pattern, dataset=None, **overrides):
    """Asserts that training raises an error matching `pattern`, and leaves `workdir` unchanged."""
    lock_file = {workdir / ".lock": b""}
    expected = read_file_contents(workdir) | lock_file
    config = create_tiny_config(**overrides)
    with pytest.raises(HopejaxError, match=pattern):
        train_and_evaluate(config, workdir, dataset or create_tiny_dataset())
    assert read_file_contents(workdir) | lock_file == expected

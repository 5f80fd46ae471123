"""Tests of the locking of a run directory, and of the files that it refuses to overwrite."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from hopejax.runs.directory import RunDirectory
from hopejax.runs.metadata import FORMAT_VERSION
from hopejax.runs.restore import restore_run
from tests.helpers.paths import FIXTURES_DIRECTORY
from tests.helpers.run_files import assert_training_rejected, edit_metadata
from tests.helpers.runs import create_tiny_config, lock_run_directory

NOBODY_UID = 65534


@contextlib.contextmanager
def drop_root_privileges():
    """Switches from root, which ignores file permissions, to the user `nobody`."""
    uid = os.geteuid()
    os.seteuid(uid or NOBODY_UID)
    try:
        yield
    finally:
        os.seteuid(uid)


def test_lock_for_training_with_locked_directory_raises(finished_run):
    with lock_run_directory(finished_run, create_tiny_config()):
        assert_training_rejected(finished_run, "Another process is training")


def test_lock_for_training_with_deleted_checkpoints_raises(finished_run):
    shutil.rmtree(finished_run / "checkpoints")
    assert_training_rejected(finished_run, "checkpoints are missing")


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl"])
def test_lock_for_training_with_foreign_file_raises(tmp_path, name):
    (tmp_path / name).write_text('{"other_program": true}')
    assert_training_rejected(tmp_path, "not a hopejax run directory")


def test_lock_for_training_without_checkpoint_overwrites_metadata(tmp_path):
    for batch_size in (64, 8):
        with lock_run_directory(tmp_path, create_tiny_config(batch_size=batch_size)):
            assert RunDirectory(tmp_path).read_metadata().config.batch_size == batch_size


def test_run_directory_without_write_permission_restores_but_rejects_training(reference_run):
    step = restore_run(reference_run).checkpoint.arrays["step"]
    with tempfile.TemporaryDirectory() as root:  # Other users cannot access `tmp_path`.
        workdir = shutil.copytree(reference_run, Path(root, "run"))
        for path in (Path(root), *Path(root).rglob("*")):
            path.chmod(0o555)
        with drop_root_privileges():
            assert_training_rejected(workdir, "Cannot write to .*: Permission denied", epochs=4)
            assert restore_run(workdir).checkpoint.arrays["step"] == step


def test_read_metadata_with_newer_format_raises(finished_run):
    with edit_metadata(finished_run) as document:
        document["format_version"] = FORMAT_VERSION + 1
    assert_training_rejected(finished_run, "newer hopejax")


def test_read_image_keys_with_format_3_returns_byte_keys():
    keys = RunDirectory(FIXTURES_DIRECTORY / "runs/format_3").read_image_keys()
    assert keys.trained_on.tolist() == list(range(1, 68))
    assert len(keys.tested_on) == 13
    assert not keys.has_content_keys

"""Tests `CheckpointManager`, and through it `orbax_files`."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import orbax.checkpoint
import pytest

from hopejax.errors import HopejaxError
from hopejax.runs import orbax_files
from hopejax.runs.checkpoints import Checkpoint, CheckpointManager
from tests.helpers.paths import FIXTURES_DIRECTORY

pytestmark = pytest.mark.slow


def create_weights(step):
    return np.random.RandomState(step).standard_normal((64, 64)).astype(np.float32)


def save_epochs(directory, errors, first_step=1):
    """Saves a checkpoint for each test error in `errors`, from `first_step` on."""
    checkpoints = CheckpointManager(directory)
    history = [{"step": step, "test_error": error} for step, error in enumerate(errors, 1)]
    for step in range(first_step, len(errors) + 1):
        checkpoint = Checkpoint({"a/b": create_weights(step)}, history[:step], [[0, 1, 2]])
        checkpoints.save(step, checkpoint)
    checkpoints.wait_until_finished()
    return checkpoints


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("errors", "expected_steps"),
    [
        ([90, 10, 70, 80, 85], [2, 4, 5]),
        ([90, 10, np.nan, np.nan, np.nan], [2, 4, 5]),
        ([np.nan, 50, 40, 30], [3, 4]),
        ([10, 50, 60, 5], [1, 3, 4]),  # Step 1 is the best again if step 4 is corrupt.
    ],
)
def test_save_many_epochs_keeps_best_and_latest(tmp_path, errors, expected_steps):
    checkpoints = save_epochs(tmp_path, errors)
    assert sorted(path.name for path in tmp_path.iterdir()) == list(map(str, expected_steps))
    for step in expected_steps:
        np.testing.assert_array_equal(checkpoints.restore(step).arrays["a/b"], create_weights(step))


@pytest.mark.parametrize("name", ["Thesis [2027]", "a**b?", "50% {a}\\b", os.fsdecode(b"caf\xe9")])
def test_save_special_characters_in_path_writes_standard_orbax_checkpoint(tmp_path, name):
    (tmp_path / name).mkdir()
    assert save_epochs(tmp_path / name / "checkpoints", [1]).restore_latest_checkpoint()[0] == 1
    state_directory = (tmp_path / name).rename(tmp_path / "plain") / "checkpoints/1/state"
    restored = orbax.checkpoint.PyTreeCheckpointHandler().restore(state_directory)
    np.testing.assert_array_equal(restored["a"]["b"], create_weights(1))


def test_restore_without_merged_orbax_index_returns_arrays(tmp_path):
    """Version 0.1.0 wrote such checkpoints under a path with brackets."""
    checkpoints = save_epochs(tmp_path, [1])
    (tmp_path / "1/state/manifest.ocdbt").unlink()
    shutil.rmtree(tmp_path / "1/state/d")
    np.testing.assert_array_equal(checkpoints.restore(1).arrays["a/b"], create_weights(1))


@pytest.mark.parametrize(
    "directory",
    sorted(FIXTURES_DIRECTORY.glob("runs/format_*/checkpoints")),
    ids=lambda directory: directory.parent.name,
)
def test_restore_stored_checkpoint_needs_only_public_orbax_api(directory, monkeypatch):
    """Restoring also verifies the checksum that the writing version stored."""
    monkeypatch.delattr(orbax_files, "_restore_per_process_arrays")
    _, checkpoint = CheckpointManager(directory).restore_latest_checkpoint()
    assert any(path.startswith("params/") for path in checkpoint.arrays)


def test_save_failed_verification_keeps_older_checkpoints(tmp_path, monkeypatch):
    save_epochs(tmp_path, [4, 3])
    write_checkpoint = orbax_files.write_checkpoint

    def write_wrong_arrays(directory, _arrays, record):
        write_checkpoint(directory, {"a/b": create_weights(0)}, record)

    monkeypatch.setattr(orbax_files, "write_checkpoint", write_wrong_arrays)
    with pytest.raises(HopejaxError, match=r"Could not save.*checksum"):
        save_epochs(tmp_path, [4, 3, 2], first_step=3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]


def test_save_before_deleting_older_checkpoint_syncs_files_and_rename(tmp_path, monkeypatch):
    save_epochs(tmp_path, [4, 3])
    steps_by_inode = {}

    def record_fsync(descriptor):
        steps_by_inode[os.fstat(descriptor).st_ino] = CheckpointManager(tmp_path).all_steps()

    monkeypatch.setattr(os, "fsync", record_fsync)
    assert save_epochs(tmp_path, [4, 3, 2], first_step=3).all_steps() == [2, 3]
    assert all(steps_by_inode[path.stat().st_ino] == [1, 2] for path in tmp_path.glob("3/**/*"))
    assert steps_by_inode[tmp_path.stat().st_ino] == [1, 2, 3]


def test_save_from_several_threads_calls_orbax_serially(tmp_path, monkeypatch):
    original_save = orbax.checkpoint.Checkpointer.save
    active_saves = []
    concurrency_levels = []

    def count_save(*args, **kwargs):
        active_saves.append(None)
        concurrency_levels.append(len(active_saves))
        original_save(*args, **kwargs)
        active_saves.pop()

    monkeypatch.setattr(orbax.checkpoint.Checkpointer, "save", count_save)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda name: save_epochs(tmp_path / name, [2, 1]), "abcd"))
    assert concurrency_levels == [1] * 8


@pytest.mark.parametrize("corrupt_fn", [flip_bit, truncate_file, Path.unlink])
def test_restore_latest_checkpoint_any_corrupt_file_returns_correct_values(
    tmp_path, corrupt_fn, caplog
):
    original = tmp_path / "original"
    save_epochs(original, [2, 1])
    fallback_count = 0
    for index, file in enumerate(path for path in original.glob("2/**/*") if path.is_file()):
        copy = shutil.copytree(original, tmp_path / str(index))
        corrupt_fn(copy / file.relative_to(original))
        step, checkpoint = CheckpointManager(copy).restore_latest_checkpoint()
        np.testing.assert_array_equal(checkpoint.arrays["a/b"], create_weights(step))
        assert [record["test_error"] for record in checkpoint.history] == [2, 1][:step]
        assert checkpoint.confusions == [[0, 1, 2]]
        fallback_count += step == 1
        assert (f"{copy / '2'} is corrupt" in caplog.text) == (step == 1)
    assert fallback_count >= 3


def test_save_with_corrupt_older_checkpoint_succeeds(tmp_path):
    save_epochs(tmp_path, [1, 2])
    for path in tmp_path.glob("1/**/*"):
        if path.is_file():
            truncate_file(path)
    assert save_epochs(tmp_path, [1, 2, 3], first_step=3).restore_latest_checkpoint()[0] == 3


def test_restore_latest_checkpoint_all_checkpoints_corrupt_raises(tmp_path):
    checkpoints = save_epochs(tmp_path, [2, 1])
    for state_directory in tmp_path.glob("*/state"):
        shutil.rmtree(state_directory)
    with pytest.raises(HopejaxError, match="no earlier checkpoint"):
        checkpoints.restore_latest_checkpoint()

"""Eviction from the compilation cache, and recovery from its failures."""

import os
from unittest import mock

import jax
import pytest

from hopejax.training import compilation_cache
from tests.helpers.processes import CommandProcess, disable_report
from tests.helpers.runs import create_config_flags

pytestmark = pytest.mark.slow


def record_jax_config_updates(monkeypatch, cache_home):
    """Returns the options that `enable_compilation_cache` sets, without applying them."""
    updates = {}
    jax_mock = mock.Mock()
    jax_mock.config.values = {"jax_compilation_cache_dir": None}
    jax_mock.config.update = updates.__setitem__
    monkeypatch.setattr(compilation_cache, "jax", jax_mock)
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))
    compilation_cache.enable_compilation_cache()
    assert updates.keys() <= jax.config.values.keys()
    return updates


def test_remove_corrupt_entries_truncated_entry_is_reported_and_replaced(
    tmp_path, monkeypatch, image_directory
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    flags = create_config_flags(
        dataset=image_directory, network="linear", variant="baseline", epochs=1
    )
    CommandProcess(flags, tmp_path / "first", setup_fn=disable_report).wait_for_success()
    (entry,) = tmp_path.glob("hopejax/compiled/jit_run_train_steps-*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    second_command = CommandProcess(flags, tmp_path / "second", setup_fn=disable_report)
    second_command.wait_for_success()
    assert "Warning: Error reading persistent compilation cache" in second_command.output
    assert entry.stat().st_size > 1000


def test_enable_compilation_cache_unwritable_directory_disables_cache(
    tmp_path, monkeypatch, caplog
):
    (tmp_path / "file").touch()
    with caplog.at_level("INFO", "hopejax"):
        assert not record_jax_config_updates(monkeypatch, tmp_path / "file")
    assert "XDG_CACHE_HOME" in caplog.text


def test_enable_compilation_cache_over_size_limit_evicts_least_recently_used(tmp_path, monkeypatch):
    directory = tmp_path / "hopejax/compiled"
    directory.mkdir(parents=True)
    for access_time, name in enumerate("bca"):
        (directory / f"{name}-cache").write_bytes(bytes(10))
        os.utime(directory / f"{name}-cache", (access_time, 0))
    monkeypatch.setattr(compilation_cache, "_MAX_CACHE_BYTES", 25)
    updates = record_jax_config_updates(monkeypatch, tmp_path)
    assert updates["jax_persistent_cache_enable_xla_caches"] == "none"
    assert sorted(path.name for path in directory.iterdir()) == ["a-cache", "c-cache"]

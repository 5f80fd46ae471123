"""The version and commit that a run records."""

import subprocess
from unittest import mock

import pytest

from hopejax import versions
from hopejax.runs.directory import RunDirectory

pytestmark = pytest.mark.slow


def run_git(repository, *arguments):
    author_flags = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    command = ["git", "-C", repository, *author_flags, *arguments]
    return subprocess.check_output(command, text=True).strip()


def test_run_metadata_after_training_has_version_and_commit(reference_run):
    stored = RunDirectory(reference_run).read_metadata().versions
    assert (stored["hopejax"], stored["hopejax_commit"]) == (versions.VERSION, mock.ANY)


def test_get_commit_checkout_or_installation_returns_its_commit(tmp_path):
    checkout_package = tmp_path / "hopejax"
    checkout_package.mkdir()
    (checkout_package / "a.py").touch()
    installed_package = tmp_path / "venv/hopejax"
    installed_package.mkdir(parents=True)
    run_git(tmp_path, "init", "-q")
    run_git(tmp_path, "add", ".")
    run_git(tmp_path, "commit", "-qm", "Start")
    commit = run_git(tmp_path, "rev-parse", "HEAD")

    assert versions.get_commit(checkout_package) == commit
    (checkout_package / "a.py").write_text("changed = True")
    assert versions.get_commit(checkout_package) == f"{commit}+changes"
    assert versions.get_commit(installed_package) == "unknown"
    (installed_package / versions.COMMIT_FILE).write_text("abc")
    assert versions.get_commit(installed_package) == "abc"

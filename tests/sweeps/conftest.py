import pytest


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Runs each test in an empty directory, and restores the variable that `WorkerPool` sets."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "")

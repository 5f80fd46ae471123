import pytest


@pytest.fixture(autouse=True)
def isolated_user_directories(tmp_path_factory, monkeypatch):
    """Points the cache and TFDS directories to empty temporary ones."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path_factory.mktemp("tfds")))

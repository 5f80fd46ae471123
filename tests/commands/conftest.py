import pytest

from tests.helpers.hosts import patch_distributed_initialize


@pytest.fixture
def initialize_mock(monkeypatch):
    return patch_distributed_initialize(monkeypatch)

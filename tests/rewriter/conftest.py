import pytest

from hopejax import ops


@pytest.fixture
def cpu_target():
    with ops.use_target_platform("cpu"):
        yield

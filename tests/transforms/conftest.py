import pytest

from hopejax.core.masks import PROJECTION_KERNEL
from tests.helpers.arrays import normal  # noqa: F401


@pytest.fixture
def tree_factory(normal):  # noqa: F811
    """Returns a function that creates a new random tree of parameters or gradients."""
    return lambda: {
        PROJECTION_KERNEL: normal(3, 3, 2, 4),
        "kernel": normal(4, 3),
        "bias": normal(3),
        "none": None,
    }

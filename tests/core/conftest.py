from tests.helpers.arrays import normal  # noqa: F401

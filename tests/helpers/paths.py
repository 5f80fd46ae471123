"""Paths in the checkout."""

import os
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
FIXTURES_DIRECTORY = REPOSITORY_ROOT / "tests/fixtures"


def get_shared_directory(tmp_path_factory):
    """Returns the temporary directory that all pytest-xdist workers of this session share."""
    directory = tmp_path_factory.getbasetemp()
    return directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory

import subprocess
import sys

import pytest

from hopejax import analysis
from tests.helpers.paths import REPOSITORY_ROOT


@pytest.mark.slow
def test_analysis_import_does_not_load_matplotlib():
    code = (
        "import sys, hopejax.analysis, hopejax.commands.train; print('matplotlib' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_analysis_exports_are_all_documented():
    page = (REPOSITORY_ROOT / "docs/trained-models.md").read_text("utf-8")
    assert [name for name in analysis.__all__ if name not in page] == []

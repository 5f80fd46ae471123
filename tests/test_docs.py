import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.helpers.pages import extract_python_blocks

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{x}.md" for x in ("api", "configs", "data", "method", "unsupervised"))],
)
def test_page_examples_run_without_error(page, tmp_path, monkeypatch):
    """The other pages need more set-up, and are run beside the code that they describe."""
    monkeypatch.chdir(tmp_path)
    blocks = extract_python_blocks(page)
    assert blocks
    namespace = {}
    exec("\n".join(blocks), namespace)
    if "get_config" in namespace:
        assert namespace["get_config"]().image_size == 64


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve_to_files_and_anchors(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_results_page_matches_result_files(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "argv", ["scripts/results_page.py", "--check"])
    runpy.run_path(sys.argv[0], run_name="__main__")  # A mismatch raises `SystemExit`.


def test_readme_error_rates_appear_in_results_page():
    readme, results = ((ROOT / x).read_text("utf-8") for x in ("README.md", "docs/results.md"))
    section = readme.partition("## When does HOPE help?")[2].partition("\n## ")[0]
    figures = re.findall(r"\| \**([+-]?\d+\.\d+(?: ± [\d.]+)?)", section)
    assert len(figures) > 20
    assert [figure for figure in figures if f"| {figure} " not in results] == []

"""The package is laid out as docs/design.md says."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "hopejax"
PAGE = (ROOT / "docs/design.md").read_text("utf-8")
ROWS = re.findall(r"^\| (`.*?) \|", PAGE.partition("## The path")[0], re.MULTILINE)
PARTS = [part for row in ROWS for part in re.findall(r"`(\w+)", row)]


def list_imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_follow_layer_order_and_only_ops_checks_platform():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in list_imports(path):
            if name.startswith("hopejax."):
                assert PARTS.index(name.split(".")[1]) <= PARTS.index(part), (path, name)
        if part != "ops":
            assert not re.search(r"is_cpu_target|default_backend|\.platform\b", path.read_text()), (
                path
            )


def test_design_page_file_names_exist():
    for name in re.findall(r"`([\w/]+\.py)`", PAGE):
        assert (PACKAGE / name).is_file(), name


@pytest.mark.parametrize(
    ("module", "forbidden_modules"),
    [("config", {"PIL", "simplejpeg", "hopejax.data"}), ("data", {"jax", "flax"})],
)
def test_subpackage_import_loads_no_forbidden_modules(module, forbidden_modules):
    code = f"import sys, hopejax; hopejax.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert f"hopejax.{module}" in loaded and not forbidden_modules & set(loaded)

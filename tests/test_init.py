"""Tests the lazy exports of the `hopejax` package."""

import ast
import inspect
import subprocess
import sys

import pytest

import hopejax


def test_exports_for_type_checkers_equal_the_runtime_exports():
    imports = [
        (node.module, alias.asname)
        for node in ast.walk(ast.parse(inspect.getsource(hopejax)))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("hopejax.")
        for alias in node.names
    ]
    assert sorted(name for _, name in imports) == hopejax.__all__
    for module_name, name in imports:
        assert getattr(hopejax, name) is getattr(sys.modules[module_name], name)


def test_getattr_with_unknown_name_raises():
    with pytest.raises(AttributeError, match="no attribute 'HopeConvolution'"):
        hopejax.HopeConvolution  # noqa: B018


def test_import_adds_no_dependencies_and_changes_no_settings():
    code = """
import os, sys, hopejax
assert set(hopejax.__all__) <= set(dir(hopejax)) and "jax" not in sys.modules
import flax.linen, jax, optax
before = set(sys.modules), dict(jax.config.values), dict(os.environ)
from hopejax import *
assert (jax.config.values, os.environ) == before[1:]
added = {name.split(".")[0] for name in set(sys.modules) - before[0]}
assert added - sys.stdlib_module_names <= {"hopejax", "jax", "tqdm"}, added
"""
    subprocess.run([sys.executable, "-c", code], check=True)

"""The entry point of the command, in a new interpreter."""

import subprocess
import sys

import pytest

from hopejax import recipes
from tests.helpers.paths import REPOSITORY_ROOT

pytestmark = pytest.mark.slow


def test_main_sigint_during_imports_exits_silently():
    script = """
import os, signal, sys
class InterruptingFinder:
    def find_spec(self, name, *_):
        if name == "jax":
            os.kill(os.getpid(), signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, InterruptingFinder())
from hopejax.cli import main
main()
"""
    process = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True)
    assert (process.returncode, process.stderr) == (130, b"")


def test_main_help_flag_lists_commands_first_and_every_field():
    command = [sys.executable, REPOSITORY_ROOT / "main.py", "--help"]
    usage, field_list = subprocess.check_output(command, text=True).split("config fields, with")
    first_screen = "\n".join(usage.splitlines()[:24])
    assert "hopejax sweep" in first_screen  # This is the last command in the list.
    assert all(f"\n  {name}={value} " in field_list for name, value in recipes.cifar().items())
    assert all(term in usage for term in ("HOPE", "--workdir", "--config.FIELD", "predict"))

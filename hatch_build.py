"""Writes the commit hash of a checkout into its wheel, so that runs can record it."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CommitFileHook(BuildHookInterface):
    """Adds hopejax/commit.txt to a build that is not editable."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Writes the file to a temporary directory and lists it in `build_data`."""
        package = Path(self.root, "hopejax")
        versions = runpy.run_path(str(package / "versions.py"))
        name = versions["COMMIT_FILE"]
        if version == "editable" or (package / name).exists():
            return
        self._temporary_directory = tempfile.TemporaryDirectory()
        commit_file = Path(self._temporary_directory.name, name)
        commit_file.write_text(versions["get_commit"](package))
        build_data["force_include"][str(commit_file)] = f"hopejax/{name}"

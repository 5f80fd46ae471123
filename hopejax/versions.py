"""Collects the software versions that runs and result files record."""

import contextlib
import functools
import importlib.metadata
import platform
import subprocess
from pathlib import Path

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_PACKAGE_DIRECTORY = Path(__file__).parent
VERSION = "0.2.0"
COMMIT_FILE = "commit.txt"  # hatch_build.py writes it into a wheel.


def get_commit(package_directory: Path = _PACKAGE_DIRECTORY) -> str:
    """Returns the Git commit of the source in `package_directory`, or "unknown".

    The suffix "+changes" marks a checkout with uncommitted changes.
    """
    commit_file = package_directory / COMMIT_FILE
    if commit_file.is_file():
        return commit_file.read_text().strip()

    def run_git(*arguments: str) -> str:
        command = ["git", "-C", str(package_directory), *arguments]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()

    # A copy that is installed inside another repository must not report that repository's commit.
    if (package_directory.parent / ".git").exists():
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            status = run_git("--no-optional-locks", "status", "--porcelain", ".")
            commit = run_git("rev-parse", "HEAD")
            return f"{commit}+changes" if status else commit
    return "unknown"


@functools.cache
def get_library_versions() -> dict[str, str]:
    """Returns the versions of hopejax, Python and the main dependencies, by name."""
    versions = {
        "hopejax": VERSION,
        "hopejax_commit": get_commit(),
        "python": platform.python_version(),
    }
    return versions | {library: importlib.metadata.version(library) for library in _LIBRARIES}

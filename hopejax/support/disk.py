"""Expands local paths, and writes files atomically and durably."""

import errno
import mmap
import os
import re
from pathlib import Path

from hopejax.errors import HopejaxError
from hopejax.support.system import require_posix

# It requires only one slash, because Path collapses the two of "gs://bucket".
_URL_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]+:/")


def expand_local_path(path: str | Path) -> Path:
    """Returns the user-supplied `path` with a leading ~ expanded.

    Raises:
        HopejaxError: If `path` is a URL, or if the operating system is not POSIX.
    """
    # All user-supplied paths pass through here, and their callers sync, link or open directories.
    require_posix("Opening a dataset, config or run")
    if _URL_PATTERN.match(str(path)):
        raise HopejaxError(
            f"path must be on a local or mounted file system, but {path} is a URL. If it is the "
            "name of a local directory, pass its absolute path."
        )
    # Path.expanduser raises an error for a name like "~old" that is not a user.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def contains_text(path: Path, text: str) -> bool:
    """Returns whether `path` is a file that contains the string `text`."""
    if not (path.is_file() and path.stat().st_size):
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(text.encode()) >= 0


def sync_path_to_disk(path: Path) -> None:
    """Calls `fsync` on the file or directory at `path`, if the file system supports it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems cannot sync a directory.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: str | bytes | bytearray) -> None:
    """Writes `content` to a temporary file, and atomically renames that file to `path`.

    After a crash or a write error, `path` keeps its previous contents.
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)
        sync_path_to_disk(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    sync_path_to_disk(path.parent)


def append_bytes_atomically(path: Path, content: bytes) -> None:
    """Appends `content` to the file at `path`. A failed write leaves the file unchanged."""
    original_size = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(content)
    except OSError:
        os.truncate(path, original_size)
        raise
    sync_path_to_disk(path)

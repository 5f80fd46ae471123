"""Lists the image files in a directory, and skips hidden, system and sidecar files."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from hopejax.data.decoding.images import has_image_header
from hopejax.errors import HopejaxError
from hopejax.support.disk import expand_local_path

# fmt: off
IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp",
    ".avif", ".heic", ".heif", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm", ".psd", ".tga",
)
_SIDECAR_SUFFIXES = (
    ".txt", ".md", ".csv", ".json", ".jsonl", ".xml", ".xmp", ".aae", ".ini", ".db", "~",
)
# fmt: on
_COMMON_IMAGE_SUFFIXES = (".JPEG", ".jpg", ".png")
# Pillow would open these as TIFF files, and decode the thumbnail or the unprocessed sensor values.
_CAMERA_RAW_SUFFIXES = (".arw", ".cr2", ".dng", ".nef", ".nrw", ".orf", ".pef", ".rw2", ".srw")
_SYSTEM_DIRECTORIES = {
    "__macosx",
    "__pycache__",
    "@eadir",
    "#recycle",
    "$recycle.bin",
    "lost+found",
    "system volume information",
}


def find_images(path: str | Path) -> list[Path]:
    """Lists the image files in a directory, recursively.

    Hidden files and system directories, such as `__MACOSX`, are skipped.

    Args:
        path: The directory to search. For a file, the result is `[path]`.

    Returns:
        The paths sorted by name, with a directory's files before its subdirectories.

    Raises:
        HopejaxError: If `path` cannot be listed or contains no images.

    Examples:
        >>> [path.as_posix() for path in find_images("clothes")[:2]]
        ['clothes/Bag/0.png', 'clothes/Bag/1.png']
    """
    path = expand_local_path(path)
    if path.is_file():
        return [path]
    images = [path / name for name in walk_images(path)]
    if not images:
        raise HopejaxError(f"{path} contains no images, expected at least one image file")
    return images


def is_hidden_or_system(name: str) -> bool:
    """Returns whether `name` starts with a dot or is a system directory, such as "__MACOSX"."""
    return name.startswith(".") or name.lower() in _SYSTEM_DIRECTORIES


def has_image_suffix(name: str) -> bool:
    """Returns whether `name` ends with one of `IMAGE_SUFFIXES`, in any letter case."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def normalize_unicode(name: str) -> str:
    """Returns `name` in NFC form. macOS stores file names in NFD form, unlike other systems."""
    return unicodedata.normalize("NFC", name)


def list_directory(
    directory: Path, skipped_paths: list[str] | None = None
) -> tuple[list[str], list[str]]:
    """Lists the subdirectories and the images directly in `directory`.

    Args:
        directory: The directory to list.
        skipped_paths: Optional output list for the paths of the files that are not images. Hidden
            and sidecar files are not added.

    Returns:
        A pair of sorted lists: the subdirectory names and the image file names.

    Raises:
        HopejaxError: If `directory` cannot be listed.
    """
    subdirectories = []
    images = []
    try:
        with os.scandir(directory) as entries:
            for entry in entries:
                name = entry.name
                if name.endswith(_COMMON_IMAGE_SUFFIXES) and name[0] != "." and entry.is_file():
                    images.append(name)  # Fast path, which nearly every entry takes.
                elif is_hidden_or_system(name):
                    continue
                elif entry.is_dir():
                    subdirectories.append(name)
                elif _is_image(entry):
                    images.append(name)
                elif skipped_paths is not None and not name.lower().endswith(_SIDECAR_SUFFIXES):
                    skipped_paths.append(entry.path)
    except OSError as error:
        raise HopejaxError(f"cannot list the directory {directory}: {error.strerror}") from error
    subdirectories.sort(key=normalize_unicode)
    images.sort(key=None if "".join(images).isascii() else normalize_unicode)
    return subdirectories, images


def list_subdirectories(directory: Path) -> list[str]:
    """Returns the sorted names of the subdirectories of `directory`, except hidden ones."""
    subdirectories, _ = list_directory(directory)
    return subdirectories


def walk_directories(
    directory: Path, skipped_paths: list[str] | None = None, ancestors: tuple[Path, ...] = ()
) -> Iterator[tuple[str, list[str]]]:
    """Walks `directory` recursively, and follows the symbolic links that do not form a cycle.

    Args:
        directory: The root of the walk.
        skipped_paths: Optional output list for the paths of the files that are not images.
        ancestors: The resolved paths of the directories that the recursion has entered.

    Yields:
        For each directory that contains images, its relative path as a prefix, such as "" or
        "a/b/", and the names of its images.
    """
    subdirectories, images = list_directory(directory, skipped_paths)
    if images:
        yield "", images
    ancestors = (*ancestors, directory.resolve())
    for name in subdirectories:
        target = (directory / name).resolve()
        if not any(ancestor.is_relative_to(target) for ancestor in ancestors):
            for prefix, images in walk_directories(directory / name, skipped_paths, ancestors):
                yield f"{name}{os.sep}{prefix}", images


def walk_images(directory: Path) -> Iterator[str]:
    """Yields the paths of the images under `directory`, relative to it."""
    return (prefix + name for prefix, names in walk_directories(directory) for name in names)


def has_images(directory: Path) -> bool:
    """Returns whether `directory` contains an image at any depth."""
    return any(walk_images(directory))


def _is_image(entry: os.DirEntry[str]) -> bool:
    if has_image_suffix(entry.name):
        # A broken symbolic link is included, so that it is reported when it is read.
        return entry.is_file() or entry.is_symlink()
    if entry.name.lower().endswith(_SIDECAR_SUFFIXES + _CAMERA_RAW_SUFFIXES):
        return False
    return entry.is_file() and has_image_header(Path(entry))

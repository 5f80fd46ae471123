"""Resolves a table cell to an image file, by path, URL, file name or file name stem."""

import bisect
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from urllib.parse import unquote, unquote_plus

from hopejax.data.formats.directory_tree import TRAIN, parse_split_name
from hopejax.data.formats.image_files import has_image_suffix, normalize_unicode, walk_directories

_Parts = tuple[str, ...]

# A labeling server prepends a random ID to the name of each uploaded file.
_UPLOAD_ID = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)")
_ABSOLUTE_PATH = re.compile(r"[/\\~]|[A-Za-z][A-Za-z0-9+]*:[/\\]")


class ImageIndex:
    """Indexes the image files under `root`, to look up the file that a table cell refers to.

    Images are identified by their paths relative to `root`. The prefix of a directory is its
    relative path with a trailing separator, such as "train/cat/", or "" for `root`.

    Args:
        root: The dataset's directory.
        class_names: Directory names to treat as classes even if they are split names, such as
            "train" in a dataset of vehicles.

    Attributes:
        directory_splits: Maps the prefix of each directory with images to its split, or to None.
    """

    def __init__(self, root: Path, class_names: Collection[str] = ()) -> None:
        self.directory_splits: dict[str, str | None] = {}
        self._class_names = {name.casefold() for name in class_names}
        self._images_by_stem: dict[str, list[str]] = defaultdict(list)
        self._prefixes_by_path: dict[_Parts, list[str]] = defaultdict(list)
        self._prefixes_by_tail: dict[_Parts, list[str]] = defaultdict(list)
        self._matching_prefixes: dict[tuple[str, str, str | None], set[str]] = {}
        for prefix, names in sorted(walk_directories(root)):  # `find_matches` bisects by prefix.
            self.directory_splits[prefix] = self._find_split(prefix)
            parts = _parse_path(prefix)
            self._prefixes_by_path[parts].append(prefix)
            for start in range(len(parts) + 1):
                self._prefixes_by_tail[parts[start:]].append(prefix)
            for name in names:
                self._images_by_stem[normalize_stem(name)].append(prefix + name)

    def __len__(self) -> int:
        return len(self._images_by_stem)

    def __iter__(self) -> Iterator[str]:
        return (image for images in self._images_by_stem.values() for image in images)

    def __contains__(self, cell: str) -> bool:
        return normalize_stem(cell) in self._images_by_stem

    def get_split(self, image: str) -> str | None:
        """Returns the split of the directory that contains `image`, or None if it has none."""
        return self.directory_splits[get_directory_prefix(image)]

    def decode_path(self, cell: str) -> str:
        """Extracts the image path from `cell`, which may be a URL or percent-encoded.

        Returns:
            The decoded path, or `cell` unchanged if it needs no decoding or if no decoded path
            matches an image.
        """
        is_encoded = "%" in cell or _UPLOAD_ID.search(cell)
        if "?" not in cell and (not is_encoded or cell in self):
            return cell
        address, _, query = cell.partition("?")
        arguments = [unquote_plus(pair.partition("=")[2]) for pair in query.split("&")]
        path = unquote(address)
        candidates = [*filter(has_image_suffix, arguments), path, _UPLOAD_ID.sub("", path)]
        return next((candidate for candidate in candidates if candidate in self), cell)

    def find_matches(self, cell: str, prefix: str, split: str | None) -> list[str]:
        """Finds the images that `cell` can refer to.

        Args:
            cell: A path, a file name, or a file name without its suffix.
            prefix: The directory to search under.
            split: If given, only the directories of this split are searched.

        Returns:
            The relative paths of the best matches: none if no image matches, and several if `cell`
            is ambiguous.
        """
        directory, _, name = cell.replace("\\", "/").rstrip("/").rpartition("/")
        prefixes = self._match_directory(directory, prefix, split)
        images = self._images_by_stem.get(normalize_stem(name), [])
        if len(images) <= len(prefixes):
            matches = [image for image in images if get_directory_prefix(image) in prefixes]
        else:  # Avoids quadratic time if every class directory has a 0.jpg.
            matches = []
            for directory_prefix in sorted(prefixes):
                start = bisect.bisect_left(images, directory_prefix, key=get_directory_prefix)
                stop = bisect.bisect_right(images, directory_prefix, key=get_directory_prefix)
                matches += images[start:stop]
        if len(matches) > 1:  # Prefer the exact name, then the training split, then equal depth.
            depth = len(_parse_path(prefix + cell))
            exact = [image for image in matches if name in (Path(image).name, Path(image).stem)]
            matches = exact or matches
            matches = [image for image in matches if self.get_split(image) == TRAIN] or matches
            matches = [image for image in matches if len(_parse_path(image)) == depth] or matches
        return matches

    def find_path_suffix_matches(self, cell: str, prefix: str, split: str | None) -> list[str]:
        """Finds the images that match the path `cell` after its leading directories are removed.

        This resolves paths that were written before the dataset was moved. Directories are removed
        one at a time until an image matches. Images in another split are excluded, so test/1.jpg
        never matches train/1.jpg.

        Args:
            cell: A path from a table.
            prefix: The relative path of the directory to search under.
            split: The split whose directories are searched, or None to search all directories.
        """
        directory, _, name = cell.replace("\\", "/").rpartition("/")
        former_split = self._find_split(directory)
        parts = _parse_path(directory)
        for start in range(1, len(parts) + 1):
            matches = self.find_matches("/".join([*parts[start:], name]), prefix, split)
            if former_split:
                allowed_splits = (None, former_split)
                matches = [image for image in matches if self.get_split(image) in allowed_splits]
            if matches:
                return matches
        return []

    def _find_split(self, directory: str) -> str | None:
        names = (name for name in _parse_path(directory) if name not in self._class_names)
        return next(filter(None, map(parse_split_name, names)), None)

    def _match_directory(self, directory: str, prefix: str, split: str | None) -> set[str]:
        """Returns the prefixes of the image directories that match the path `directory`.

        Two paths match if either is a suffix of the other. Only the directories under `prefix` are
        searched, and only those of `split` unless it is None.
        """
        key = (directory, prefix, split)
        if key not in self._matching_prefixes:
            parts = _parse_path(directory)
            matches = list(self._prefixes_by_tail.get(parts, []))
            for start in range(1, len(parts) + 1):
                matches += self._prefixes_by_path.get(parts[start:], [])
            self._matching_prefixes[key] = {
                match
                for match in matches
                if match.startswith(prefix) and split in (None, self.directory_splits[match])
            }
        return self._matching_prefixes[key]


def is_absolute_reference(cell: str) -> bool:
    """Returns whether `cell` is a URL, or an absolute path on any operating system."""
    return bool(_ABSOLUTE_PATH.match(cell))


def get_directory_prefix(image: str) -> str:
    """Returns the directory part of the path `image`, including its trailing separator."""
    return image[: image.rfind(os.sep) + 1]


def get_relative_prefix(root: Path, directory: Path) -> str:
    """Returns `directory` relative to `root`, with a trailing separator, or "" if it is `root`."""
    return "".join(f"{part}{os.sep}" for part in directory.relative_to(root).parts)


def normalize_stem(path: str) -> str:
    """Returns the case-folded file name of `path`, without an image suffix.

    A numeric name also loses its leading zeros, because spreadsheets remove them.
    """
    name = normalize_unicode(path).casefold().replace("\\", "/").rstrip("/").rpartition("/")[2]
    name = name.rpartition(".")[0] if has_image_suffix(name) else name
    return (name.lstrip("0") or "0") if name.isdecimal() else name


def _parse_path(path: str) -> _Parts:
    parts = normalize_unicode(path).casefold().replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in (".", "..", ""))

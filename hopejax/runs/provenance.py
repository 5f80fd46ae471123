"""Locates the dataset of a stored run, and identifies the images that the run trained on."""

import functools
import logging
import os
from pathlib import Path

from hopejax.data.formats.locate import BUILTIN_DATASETS
from hopejax.runs import legacy
from hopejax.runs.directory import RunDirectory
from hopejax.runs.exports import Export, open_run_or_export
from hopejax.runs.metadata import ImageKeys, RunMetadata
from hopejax.support.disk import expand_local_path

logger = logging.getLogger("hopejax")


class StoredRun:
    """A read-only view of the run or the export at `directory.path`, which caches its files."""

    def __init__(self, directory: RunDirectory | Export) -> None:
        self.directory = open_run_or_export(directory.path)

    @functools.cached_property
    def metadata(self) -> RunMetadata:
        """The contents of config.json."""
        return self.directory.read_metadata()

    @functools.cached_property
    def stored_keys(self) -> ImageKeys | None:
        """The contents of image_keys.npz, or None if there is no such file."""
        return self.directory.read_image_keys()

    def load_image_keys(self, dataset_name: str) -> ImageKeys | None:
        """Loads the run's image hashes, recomputing them from its dataset if missing or outdated.

        Args:
            dataset_name: Name or path of a dataset to try if the run's dataset was moved.

        Returns:
            The hashes, or None if none are stored and the run's dataset is missing or modified.
            For an export, they are empty unless `dataset_name` is the run's unmodified dataset.
        """
        if isinstance(self.directory, Export):
            return self._recompute_export_keys(dataset_name)
        if not legacy.needs_key_upgrade(self.stored_keys):
            return self.stored_keys
        run_paths = find_candidate_paths(self.metadata.config.dataset, self.directory)
        return legacy.upgrade_image_keys(self.stored_keys, self.metadata, run_paths, dataset_name)

    def _recompute_export_keys(self, dataset_name: str) -> ImageKeys | None:
        if self.metadata.data_fingerprint:
            keys = legacy.upgrade_image_keys(None, self.metadata, [], dataset_name)
            if keys:
                return keys
        logger.warning(
            "The export %s does not list its training images. If any are among the test images of "
            "%s, the error is too low.",
            self.directory.path,
            dataset_name,
        )
        return self.stored_keys


def load_run_image_keys(directory: RunDirectory, dataset_name: str) -> ImageKeys | None:
    """Loads a run's image hashes, recomputing them from its dataset if missing or outdated.

    Args:
        directory: The run directory.
        dataset_name: Name or path of a dataset to try if the run's dataset was moved.

    Returns:
        The hashes, or None if none are stored and the run's dataset is missing or modified.
    """
    return StoredRun(directory).load_image_keys(dataset_name)


def find_candidate_paths(name: str, directory: RunDirectory | Export) -> list[str]:
    """Finds the possible current locations of a path stored in a run's config, most likely first.

    The data may have been moved together with the run, and the stored path may be relative.

    Args:
        name: The stored value of `config.dataset` or `config.data_dir`.
        directory: The run directory.

    Returns:
        The candidate paths that exist. The result is `[name]` if none exists, or if `name` is
        empty, a built-in dataset or an existing absolute path.
    """
    path = expand_local_path(name)
    if name in ("", *BUILTIN_DATASETS) or (path.is_absolute() and path.exists()):
        return [name]
    suffix_count = len(path.parts) if path.root else 1
    suffixes = [path.parts[start:] for start in range(suffix_count)]
    bases = (*directory.path.parents, Path.cwd(), Path.home())
    candidates = dict.fromkeys(str(base.joinpath(*suffix)) for suffix in suffixes for base in bases)
    # Unlike `Path.exists` in Python 3.12, this does not raise for an inaccessible directory.
    return list(filter(os.path.exists, candidates)) or [name]

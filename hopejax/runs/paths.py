"""The names of a run's files, and the check that keeps other output from overwriting them."""

import json
from pathlib import Path

from hopejax.errors import HopejaxError
from hopejax.support.disk import expand_local_path

METADATA_FILE = "config.json"
IMAGE_KEYS_FILE = "image_keys.npz"
METRICS_FILE = "metrics.jsonl"
DYNAMICS_FILE = "dynamics.jsonl"
ERROR_ANALYSIS_FILE = "error_analysis.npz"
REPORT_FILE = "report.html"
LOCK_FILE = ".lock"
CHECKPOINT_DIRECTORY = "checkpoints"
RESERVED_NAMES = (
    METADATA_FILE,
    IMAGE_KEYS_FILE,
    METRICS_FILE,
    DYNAMICS_FILE,
    ERROR_ANALYSIS_FILE,
    CHECKPOINT_DIRECTORY,
    "tensorboard",
    REPORT_FILE,
)
CORRUPT_CHECKPOINT_PREFIX = "damaged-checkpoint-"


def is_run_directory(path: Path) -> bool:
    """Returns whether the directory `path` contains the metadata file of a run."""
    try:
        return "data_fingerprint" in json.loads((path / METADATA_FILE).read_bytes())
    except (OSError, ValueError, TypeError):
        return False


def validate_output_path(path: str | Path, *, may_replace: str = "") -> Path:
    """Returns `path` with "~" expanded, after checking that writing to it cannot corrupt a run.

    Args:
        path: An output path given by the user.
        may_replace: A reserved file name, such as "report.html", that `path` may overwrite.

    Raises:
        HopejaxError: If `path` is a reserved path of a run directory, or is inside one.
    """
    output_path = expand_local_path(path)
    resolved_path = output_path.resolve()
    for ancestor in (resolved_path, *resolved_path.parents):
        name = ancestor.name.casefold()
        if _is_reserved_name(name) and name != may_replace and is_run_directory(ancestor.parent):
            raise HopejaxError(
                f"The output path {path} must be outside a run's reserved paths, but {ancestor} "
                f"belongs to the run in {ancestor.parent}. Pass a different path."
            )
    return output_path


def _is_reserved_name(name: str) -> bool:
    return name in (*RESERVED_NAMES, LOCK_FILE) or name.startswith(CORRUPT_CHECKPOINT_PREFIX)

"""Writes and reads the directory of one checkpoint through Orbax.

Orbax treats a path as a glob pattern, and TensorStore requires it to be UTF-8. Both therefore
receive symbolic links in a temporary directory instead of the real path.
"""

import tempfile
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

_PROCESS_STORE_NAME = "ocdbt.process_0"

# Orbax numbers its saves with a process-wide counter, so a sweep's threads must not save at once.
_save_lock = threading.Lock()


def _import_orbax() -> ModuleType:
    import orbax.checkpoint  # The import takes a second, so it is deferred to the first use.

    return orbax.checkpoint


def _get_single_process_options() -> dict[str, Any]:
    """Returns the Orbax options with which host 0 saves without synchronizing with other hosts."""
    options = _import_orbax().options.MultiprocessingOptions(active_processes={0})
    return {"multiprocessing_options": options}


def _create_handlers() -> dict[str, Any]:
    orbax = _import_orbax()
    options = _get_single_process_options()
    return {
        "state": orbax.PyTreeCheckpointHandler(use_compression=False, **options),
        "record": orbax.JsonCheckpointHandler(**options),
    }


def write_checkpoint(
    directory: Path, arrays: dict[str, np.ndarray], record: dict[str, Any]
) -> None:
    """Writes `arrays`, keyed by tree path, and the JSON `record` to the new `directory`."""
    orbax = _import_orbax()
    options = _get_single_process_options()
    items = orbax.args.Composite(
        state=orbax.args.PyTreeSave(unflatten_dict(arrays, sep="/")),
        record=orbax.args.JsonSave(record),
    )
    handler = orbax.CompositeCheckpointHandler(
        composite_options=orbax.CompositeOptions(**options), **_create_handlers()
    )
    with _save_lock, tempfile.TemporaryDirectory(prefix="hopejax-") as link_directory:
        parent_link = Path(link_directory, "checkpoints")
        parent_link.symlink_to(directory.parent)
        with orbax.Checkpointer(handler, **options) as checkpointer:
            checkpointer.save(parent_link / directory.name, args=items)


def read_checkpoint(directory: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns the arrays, keyed by tree path, and the JSON record that `directory` stores."""
    record = read_record(directory)
    state_directory = directory / "state"
    try:
        tree = _restore_item("state", state_directory)
    except Exception:  # Orbax raises many types, including plain Exception.
        if not (state_directory / _PROCESS_STORE_NAME).is_dir():
            raise
        tree = _restore_per_process_arrays(state_directory)
    return flatten_dict(tree, sep="/"), record


def read_record(directory: Path) -> dict[str, Any]:
    """Returns the JSON record of the checkpoint in `directory` without reading its arrays."""
    return _restore_item("record", directory / "record")


def _restore_item(item_name: str, directory: Path) -> Any:
    with tempfile.TemporaryDirectory(prefix="hopejax-") as link_directory:
        link = Path(link_directory, item_name)
        link.symlink_to(directory)
        return _create_handlers()[item_name].restore(link)


def _restore_per_process_arrays(directory: Path) -> Any:
    """Restores the arrays in `directory` from Orbax's "ocdbt.process_0" subdirectory.

    This is the fallback for checkpoints of hopejax 0.1.0, whose top-level index is invalid if their
    path contains brackets.
    """
    with tempfile.TemporaryDirectory(prefix="hopejax-") as link_directory:
        for path in (directory / "_METADATA", *(directory / _PROCESS_STORE_NAME).iterdir()):
            Path(link_directory, path.name).symlink_to(path)
        return _create_handlers()["state"].restore(Path(link_directory))

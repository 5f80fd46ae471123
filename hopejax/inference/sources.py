"""Finds a trained model at a local path, or downloads it from the Hugging Face Hub."""

import contextlib
from pathlib import Path

from hopejax.errors import HopejaxError
from hopejax.runs.exports import VERSION_KEY, is_export_config
from hopejax.support import hub
from hopejax.support.disk import expand_local_path


def resolve_model_path(source: str | Path) -> Path:
    """Returns the local path of a run or an export, after downloading it if it is on the Hub.

    Args:
        source: A path, or the string "OWNER/NAME[@REVISION]". That is a path too if OWNER exists
            locally, so that a mistyped run name does not select another person's model.

    Raises:
        HopejaxError: If the download fails, or the model on the Hub is not an export of hopejax.
    """
    path = expand_local_path(source)
    hub_name = hub.parse_hub_name(source) if isinstance(source, str) else None
    if not hub_name or Path(path.parts[0]).exists():
        return path
    return download_export(*hub_name)


def download_export(repo_id: str, revision: str | None) -> Path:
    """Downloads the export `repo_id` at `revision`, and returns its directory in the cache."""
    config_file = hub.download_file(repo_id, hub.CONFIG_FILE, revision)
    if not is_export_config(config_file):
        raise HopejaxError(
            f"{repo_id} must be an export of hopejax, but its {hub.CONFIG_FILE} has no "
            f"{VERSION_KEY}. For a pretrained model of another library, run hopejax convert."
        )
    commit = config_file.parent.name
    hub.download_file(repo_id, hub.WEIGHTS_FILE, commit)
    with contextlib.suppress(hub.DownloadError):  # The card is optional. It has the license.
        hub.download_file(repo_id, hub.CARD_FILE, commit)
    return config_file.parent

"""Downloads a model's files from the Hugging Face Hub, and explains each download failure."""

import contextlib
import re
from pathlib import Path

from hopejax.errors import HopejaxError

WEIGHTS_FILE = "model.safetensors"
CONFIG_FILE = "config.json"
CARD_FILE = "README.md"

_HUB_NAME_PATTERN = re.compile(r"(?P<repo_id>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?")
_SNAPSHOT_PATTERN = re.compile(r".*/models--([\w.-]+)--([\w.-]+)/snapshots/([0-9a-f]{40})")


class DownloadError(HopejaxError):
    """Raised if a file is neither in the cache nor available from the Hub."""


def parse_hub_name(name: str) -> tuple[str, str | None] | None:
    """Splits `name`, "OWNER/NAME[@REVISION]", into the repository id and the revision or None.

    Returns None if `name` has another form, or is the path of a safetensors file or of a run in
    the default directory "runs".
    """
    match = _HUB_NAME_PATTERN.fullmatch(name)
    if not match or name.endswith(".safetensors") or name.startswith("runs/"):
        return None
    return match["repo_id"], match["revision"]


def parse_snapshot_path(path: Path) -> tuple[str, str] | None:
    """Returns the repository id and the commit if `path` is a model in the Hub client's cache."""
    match = _SNAPSHOT_PATTERN.fullmatch(str(path))
    return (f"{match[1]}/{match[2]}", match[3]) if match else None


def download_file(repo_id: str, filename: str, revision: str | None) -> Path:
    """Downloads a file from the Hub, unless it is cached.

    Args:
        repo_id: Name of the model, such as "timm/resnet18.tv_in1k".
        filename: Name of the file in that repository.
        revision: A branch, tag or commit. None selects the default branch.

    Returns:
        The file's path in the cache. Its parent directory is named after the commit.

    Raises:
        DownloadError: If the download fails for any reason.
    """
    from huggingface_hub import hf_hub_download  # Slow to import, and rarely needed.

    try:
        return Path(hf_hub_download(repo_id, filename, revision=revision, library_name="hopejax"))
    except Exception as error:  # It re-raises errors of its HTTP client, Xet and the file system.
        raise DownloadError(
            f"Cannot download {filename} of {repo_id} from huggingface.co: {_explain_error(error)} "
            f"To work without downloading, copy the model's {WEIGHTS_FILE} and {CONFIG_FILE} into "
            "a local directory, and pass that directory instead of the model name."
        ) from error


def download_license(repo_id: str, revision: str) -> str:
    """Returns the license in the model card of `repo_id` at `revision`, or "" if unavailable."""
    try:
        return read_license(download_file(repo_id, CARD_FILE, revision))
    except DownloadError:
        return ""


def read_license(card_file: Path) -> str:
    """Returns the license in the model card `card_file`, or "" if unavailable."""
    from huggingface_hub import metadata_load

    # The card is optional, and its YAML may be invalid.
    with contextlib.suppress(Exception):
        metadata = metadata_load(card_file) or {}
        licenses = metadata.get("license_name") or metadata.get("license") or ""
        return ", ".join(licenses) if isinstance(licenses, list) else str(licenses)
    return ""


def _explain_error(error: BaseException) -> str:
    """Returns a message with the cause of the download failure `error` and its remedy."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # The error that caused the fallback to the cache.
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "it is not cached, and HF_HUB_OFFLINE is set. Unset that variable."
    if isinstance(error, errors.HFValidationError):
        return f"the repository id is invalid ({str(error).rstrip('.')})."
    if not isinstance(error, errors.HfHubHTTPError):
        return (
            f"{type(error).__name__}: {str(error).rstrip('.')}. Check the connection, the proxy "
            "settings and the free disk space, and retry."
        )
    status = f"HTTP {error.response.status_code}"
    if isinstance(error, errors.GatedRepoError):
        return f"the model is gated ({status}). Accept its terms on its page, and set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the model has no such revision ({status}). Check the text after the @."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"the model has no such file ({status}). Choose a model that has it."
    if error.response.status_code in (401, 403, 404):
        return (
            f"there is no such local path or public model ({status}). Check the name, as in "
            "timm/resnet18.tv_in1k; for a private model, set HF_TOKEN."
        )
    return f"the server or a proxy returned {status} {error.response.reason_phrase}. Retry later."

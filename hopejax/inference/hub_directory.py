"""Export of a trained model to a directory in the Hugging Face Hub's layout."""

import json
from pathlib import Path

from hopejax.errors import HopejaxError
from hopejax.inference.model import TrainedModel
from hopejax.inference.model_card import format_model_card, is_unedited_card
from hopejax.inference.safetensors_file import export_safetensors, get_safetensors_metadata
from hopejax.runs.exports import VERSION_KEY
from hopejax.runs.paths import validate_output_path
from hopejax.support.disk import contains_text, expand_local_path, write_atomically
from hopejax.support.hub import CARD_FILE, CONFIG_FILE, WEIGHTS_FILE


def export_directory(model: TrainedModel, output_directory: str | Path) -> Path:
    """Writes a model's weights, config and model card in the Hugging Face Hub's layout.

    `load_model` opens the directory, and `hf upload OWNER/NAME DIRECTORY` publishes it.

    Args:
        model: A model from `load_model`.
        output_directory: The directory to write model.safetensors, config.json and README.md to.
            It is created if it does not exist. Its other files are kept.

    Returns:
        The path of the directory.

    Raises:
        HopejaxError: If one of the three files exists and is not from an earlier export, or if
            README.md has been edited. Nothing is written then.

    Examples:
        >>> from hopejax.analysis import load_model
        >>> directory = export_directory(load_model("runs/example"), "shared")
        >>> load_model(directory).image_shape
        (28, 28, 1)
    """
    directory = expand_local_path(output_directory)
    _validate_output_directory(directory)
    contents = {
        WEIGHTS_FILE: export_safetensors(model),
        CONFIG_FILE: (json.dumps(get_safetensors_metadata(model), indent=1) + "\n").encode(),
        CARD_FILE: format_model_card(model).encode(),
    }
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        write_atomically(directory / name, content)
    return directory


def _validate_output_directory(directory: Path) -> None:
    """Raises `HopejaxError` if an export to `directory` would overwrite any of the user's files."""
    if directory.exists() and not directory.is_dir():
        raise HopejaxError(f"The output must be a directory, got the file {directory}.")
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        path = validate_output_path(directory / name)
        if path.exists() and not contains_text(path, VERSION_KEY):
            raise HopejaxError(
                f"The export would overwrite {path}, which is not an export of hopejax. Pass a "
                "new directory, or that of an earlier export."
            )
    card_file = directory / CARD_FILE
    if card_file.exists() and not is_unedited_card(card_file.read_bytes()):
        raise HopejaxError(
            f"The export would overwrite {card_file}, which has text that hopejax did not write. "
            "Rename that file, or pass a new directory."
        )

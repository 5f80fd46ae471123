"""Export a run's network to ONNX, safetensors, jax.export or the Hugging Face Hub's layout."""

import argparse
import json
import shlex
from pathlib import Path

from hopejax.analysis import export_model, export_onnx, export_safetensors
from hopejax.commands.model_arguments import add_model_arguments, load_selected_model
from hopejax.errors import HopejaxError
from hopejax.inference.export import format_pretrained_info, get_export_metadata
from hopejax.inference.hub_directory import export_directory
from hopejax.inference.model import TrainedModel
from hopejax.runs.exports import VERSION_KEY
from hopejax.runs.paths import validate_output_path
from hopejax.support.disk import contains_text, expand_local_path, write_atomically
from hopejax.support.hub import CARD_FILE
from hopejax.support.text import escape_control_characters

# These formats embed the metadata. Any other suffix selects jax.export, with a separate JSON file.
_EXPORT_FNS = {".onnx": export_onnx, ".safetensors": export_safetensors}
# These suffixes would mislabel a jax.export file as another format.
_UNSUPPORTED_SUFFIXES = (
    ".ckpt",
    ".engine",
    ".gguf",
    ".h5",
    ".hdf5",
    ".json",
    ".keras",
    ".mlir",
    ".mlmodel",
    ".mlpackage",
    ".msgpack",
    ".npy",
    ".npz",
    ".ort",
    ".pb",
    ".pickle",
    ".pkl",
    ".pt",
    ".pt2",
    ".pth",
    ".tflite",
    ".zip",
)
_METADATA_FILE_MARKER = '\n "resize_size": '  # Every export's JSON file contains this.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `hopejax export` to `parser`."""
    add_model_arguments(parser)
    parser.add_argument(
        "--output",
        metavar="PATH",
        help="Output file or directory. A file's suffix selects the format: .onnx, .safetensors, "
        "or .jax for jax.export, whose metadata is written to PATH.json. A directory, which must "
        "exist or end in a slash, gets the Hugging Face Hub's layout (default: RUN/model.jax).",
    )


def run_command(arguments: argparse.Namespace) -> None:
    """Exports a run's network to `arguments.output`, and prints a description of the files."""
    run_directory = expand_local_path(arguments.run_directory)
    if not (arguments.output or run_directory.is_dir()):
        raise HopejaxError(
            f"--output is required unless RUN is an existing directory, got RUN={run_directory}."
        )
    output = arguments.output or str(run_directory / "model.jax")
    if output.endswith("/") or expand_local_path(output).is_dir():
        model = load_selected_model(arguments)
        _write_directory(model, output)
    else:
        output_path, metadata_path = _resolve_export_paths(output)
        model = load_selected_model(arguments)
        _write_file(model, output_path, metadata_path)
    if model.pretrained:
        print(format_pretrained_info(model.pretrained))


def _write_directory(model: TrainedModel, output: str) -> None:
    directory = export_directory(model, output)
    print(f"Model card: {escape_control_characters(directory / CARD_FILE)}")
    quoted_directory = escape_control_characters(shlex.quote(str(directory)))
    print(f"To publish the model: hf upload OWNER/NAME {quoted_directory}")


def _resolve_export_paths(output: str) -> tuple[Path, Path | None]:
    """Validates the file `output`, and returns its path and that of its metadata file, if any."""
    output_path = validate_output_path(output)
    has_embedded_metadata = output_path.suffix.lower() in _EXPORT_FNS
    metadata_path = None if has_embedded_metadata else validate_output_path(f"{output_path}.json")
    _validate_export_paths(output_path, metadata_path)
    return output_path, metadata_path


def _write_file(model: TrainedModel, output_path: Path, metadata_path: Path | None) -> None:
    export_fn = _EXPORT_FNS.get(output_path.suffix.lower())
    output_path.parent.mkdir(parents=True, exist_ok=True)
    serialized_model = export_fn(model) if export_fn else export_model(model).serialize()
    write_atomically(output_path.resolve(), serialized_model)
    if metadata_path:
        write_atomically(metadata_path, json.dumps(get_export_metadata(model), indent=1) + "\n")

    megabytes = output_path.stat().st_size / 1e6
    image_shape = ", ".join(map(str, model.image_shape))
    print(
        f"Model: {escape_control_characters(output_path)} ({megabytes:.1f} MB), from uint8 pixels "
        f"(batch, {image_shape}) to logits (batch, {len(model.class_names)})"
    )
    metadata_location = escape_control_characters(metadata_path or "in the model file")
    print(f"Class names and preprocessing: {metadata_location}")


def _validate_export_paths(output_path: Path, metadata_path: Path | None) -> None:
    """Raises `HopejaxError` if the suffix is unsupported, or an unrelated file would be replaced.

    An existing file may be overwritten if it is empty, is an earlier export, or ends in ".jax".

    Args:
        output_path: Path of the model file.
        metadata_path: Path of the separate JSON file, or None if the format embeds the metadata.
    """
    if output_path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise HopejaxError(
            f"The suffix of --output must be .onnx, .safetensors or .jax, got {output_path.suffix}."
        )
    if metadata_path:
        paths = [metadata_path, output_path]
        is_earlier_export = contains_text(metadata_path, _METADATA_FILE_MARKER)
    else:
        paths = [output_path]
        is_earlier_export = contains_text(output_path, VERSION_KEY)
    for path in paths:
        is_empty_file = path.is_file() and not path.stat().st_size
        if path.exists() and not (is_earlier_export or is_empty_file or path.suffix == ".jax"):
            raise HopejaxError(
                f"--output would overwrite {path}, which is not an export of hopejax. Pass a "
                "path that does not exist, or the path of an earlier export."
            )

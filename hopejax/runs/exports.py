"""Reads a safetensors export, alone or in the Hub's layout, as the metadata and weights of a run.

The safetensors header has all the metadata, with each value encoded as JSON. In the Hub's layout,
config.json is a copy of it.
"""

import contextlib
import functools
import json
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from ml_collections import ConfigDict

from hopejax.config.fields import FieldRole, get_fields_with_role
from hopejax.data.image_keys import NO_KEYS
from hopejax.errors import HopejaxError
from hopejax.factory import get_preprocessing_options
from hopejax.runs import legacy
from hopejax.runs.directory import RunDirectory
from hopejax.runs.metadata import ImageKeys, PretrainedInfo, RunMetadata, deserialize_metadata
from hopejax.runs.paths import CHECKPOINT_DIRECTORY
from hopejax.support import hub
from hopejax.support.disk import contains_text, expand_local_path

FORMAT_VERSION = 3  # Version of the metadata, in all export formats.
VERSION_KEY = "hopejax_format_version"

# The entry "run" was added in format 3.
_RUN_DEFAULTS = {"data_fingerprint": "", "versions": {}, "step": 0, "history": []}


class Export:
    """Reads the export at `path`, with the same methods as `RunDirectory` where they apply.

    Attributes:
        path: The resolved path of the export's directory if it has one, and otherwise of its file.
    """

    def __init__(self, path: str | Path) -> None:
        path = expand_local_path(path)
        if path.name == hub.WEIGHTS_FILE and is_export_config(path.with_name(hub.CONFIG_FILE)):
            path = path.parent
        self.path = path.resolve()
        self._weights_file = self.path / hub.WEIGHTS_FILE if path.is_dir() else self.path

    def read_metadata(self) -> RunMetadata:
        """Returns the metadata. For a model in the Hub's cache, `pretrained` names that model."""
        metadata = _parse_metadata(str(self.path), self._header)
        cached_model = hub.parse_snapshot_path(self.path)
        if not cached_model:
            return metadata
        base = metadata.pretrained or PretrainedInfo("")
        licenses = f"{hub.read_license(self.path / hub.CARD_FILE)}, {base.license}".split(", ")
        license_text = ", ".join(dict.fromkeys(filter(None, licenses)))
        pretrained = PretrainedInfo(*cached_model, license_text, base.label_descriptions)
        return metadata._replace(pretrained=pretrained)

    def read_image_keys(self) -> ImageKeys:
        """Returns empty keys. Image hashes are not exported: they identify the training images."""
        return ImageKeys(NO_KEYS, NO_KEYS)

    def read_progress(self) -> tuple[int, list[dict[str, Any]]]:
        """Returns the training step of the weights, and a list of at most one metrics record."""
        run = _parse_run_entry(self._header)
        return run["step"], run["history"]

    def read_tensors(self) -> dict[str, np.ndarray]:
        """Reads the variables and the input normalization, by path."""
        return read_safetensors(self._weights_file)[0]

    @functools.cached_property
    def _header(self) -> dict[str, str]:
        header = read_safetensors_metadata(self._weights_file)
        if VERSION_KEY not in header:
            raise HopejaxError(
                f"{self._weights_file} must be an export of hopejax, but its metadata has no "
                f"{VERSION_KEY}. For a pretrained model of another library, run hopejax convert."
            )
        config_file = self.path / hub.CONFIG_FILE
        if config_file.exists():
            _validate_config_file(config_file, header)
        return header


def open_run_or_export(path: str | Path) -> RunDirectory | Export:
    """Returns an `Export` if `path` is a file or has the Hub's layout, else a `RunDirectory`."""
    path = expand_local_path(path)
    if (path / CHECKPOINT_DIRECTORY).exists():  # A run directory may contain an export of its own.
        return RunDirectory(path)
    has_export = (path / hub.WEIGHTS_FILE).exists() or is_export_config(path / hub.CONFIG_FILE)
    return Export(path) if path.is_file() or has_export else RunDirectory(path)


def is_export_config(path: Path) -> bool:
    """Returns whether `path` is the config.json of an export."""
    return contains_text(path, f'"{VERSION_KEY}"')


def get_shareable_fields(config: Any) -> dict[str, Any]:
    """Returns the fields of `config` other than paths and settings of the local machine."""
    local_fields = get_fields_with_role(FieldRole.LOCATION | FieldRole.LOCAL)
    return {name: value for name, value in config.items() if name not in local_fields}


def get_export_preprocessing(config: ConfigDict, image_shape: tuple[int, ...]) -> dict[str, Any]:
    """Returns the preprocessing options of `config`, with `resize_size=0` resolved."""
    options = get_preprocessing_options(config)
    return options | {"resize_size": options["resize_size"] or min(image_shape[:2])}


def read_safetensors(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Reads the tensors and the metadata of the safetensors file at `path`.

    Raises:
        HopejaxError: If the file is missing, is truncated or has another format.
    """
    with _open_safetensors(path) as file:
        tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
        return tensors, file.metadata() or {}


def read_safetensors_metadata(path: Path) -> dict[str, str]:
    """Reads only the metadata of the file at `path`, with the errors of `read_safetensors`."""
    with _open_safetensors(path) as file:
        return file.metadata() or {}


def _parse_metadata(name: str, header: dict[str, str]) -> RunMetadata:
    """Parses and validates the safetensors metadata `header` of the export `name`.

    The config of the result names no code, dataset or other path.

    Raises:
        HopejaxError: If the format version is too new, or the metadata is corrupt or inconsistent.
    """
    try:
        version = int(header[VERSION_KEY])
        if version > FORMAT_VERSION:
            raise HopejaxError(
                f"{name} is from a newer hopejax: {VERSION_KEY} must be <= {FORMAT_VERSION}, got "
                f"{version}. Upgrade hopejax to open it."
            )
        document = _parse_run_entry(header) | {
            "config": get_shareable_fields(json.loads(header["config"])) | {"dataset": ""},
            "class_names": json.loads(header["class_names"]),
            "image_shape": json.loads(header["image_shape"]),
            "pretrained": json.loads(header.get("pretrained", "null")),
        }
        metadata = deserialize_metadata(legacy.upgrade_metadata(document))
        _validate_inputs_and_outputs(document["image_shape"], document["class_names"])
        preprocessing = get_export_preprocessing(metadata.config, metadata.image_shape)
        for key, expected in preprocessing.items():
            if key in header and json.loads(header[key]) != expected:
                raise ValueError(f"{key} must be {expected!r} as in the config, got {header[key]}")
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        raise HopejaxError(
            f"Cannot parse the metadata of {name}: {type(error).__name__}: {error}. Export the "
            "model again."
        ) from error
    return metadata


def _validate_inputs_and_outputs(image_shape: Any, class_names: Any) -> None:
    if len(image_shape) != 3 or not all(type(size) is int and size > 0 for size in image_shape):
        raise ValueError(
            f"image_shape must be 3 positive integers, got {reprlib.repr(image_shape)}"
        )
    if list(dict.fromkeys(map(str, class_names))) != class_names:
        raise ValueError(
            f"class_names must be a list of distinct strings, got {reprlib.repr(class_names)}"
        )


def _parse_run_entry(header: dict[str, str]) -> dict[str, Any]:
    return _RUN_DEFAULTS | json.loads(header.get("run", "{}"))


@contextlib.contextmanager
def _open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (safetensors.SafetensorError, FileNotFoundError, TypeError, AttributeError) as error:
        raise HopejaxError(
            f"Cannot read {path} as a safetensors file: {error}. Check that the file is complete "
            "and in the safetensors format."
        ) from error


def _validate_config_file(path: Path, header: dict[str, str]) -> None:
    """Raises `HopejaxError` unless each entry of the JSON file `path` equals that of `header`."""
    try:
        actual = dict(json.loads(path.read_bytes()))
        expected = {key: json.loads(header[key]) for key in actual if key in header}
    except (ValueError, TypeError, RecursionError) as error:
        raise HopejaxError(
            f"{path} must contain a JSON object, but parsing failed: {error}."
        ) from error
    difference = next(_describe_differences(expected, actual), None)
    if difference:
        raise HopejaxError(
            f"{path} must repeat the metadata of {hub.WEIGHTS_FILE}, but differs in {difference}. "
            "Undo the edit, or export the model again."
        )


def _describe_differences(expected: Any, actual: Any, key_path: str = "") -> Iterator[str]:
    """Yields the key path and both values of each difference between two JSON documents."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in expected | actual:
            child_path = f"{key_path}.{key}" if key_path else key
            yield from _describe_differences(expected.get(key), actual.get(key), child_path)
    elif expected != actual:
        yield f"{key_path}: expected {reprlib.repr(expected)}, got {reprlib.repr(actual)}"

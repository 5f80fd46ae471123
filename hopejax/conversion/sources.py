"""Loads the model to convert from a run directory, a safetensors file or the Hugging Face Hub."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hopejax.conversion.checkpoint_config import CheckpointConfig
from hopejax.conversion.pytorch_models import load_pytorch_model
from hopejax.conversion.source_model import SourceModel, load_run_as_source
from hopejax.conversion.timm_config import parse_timm_config
from hopejax.conversion.transformers_config import PROCESSOR_FILE, parse_transformers_config
from hopejax.errors import HopejaxError
from hopejax.inference.sources import download_export
from hopejax.runs.exports import (
    VERSION_KEY,
    is_export_config,
    read_safetensors,
    read_safetensors_metadata,
)
from hopejax.runs.metadata import PretrainedInfo
from hopejax.runs.paths import is_run_directory
from hopejax.runs.restore import restore_run
from hopejax.support.disk import expand_local_path
from hopejax.support.hub import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    download_file,
    download_license,
    parse_hub_name,
)

_PICKLE_SUFFIXES = (".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth")
_CONFIG_KEYS = (b'"architecture"', b'"pretrained_cfg"', b'"model_type"')


def resolve_source_name(source: str | Path) -> str:
    """Returns the absolute path of `source` if it exists locally, and otherwise `str(source)`."""
    path = expand_local_path(source)
    return str(path.resolve() if path.exists() else source)


def load_source_model(source: str | Path) -> SourceModel:
    """Loads the source model of a conversion from a local path or from the Hub.

    Args:
        source: A run directory, a safetensors file, a directory with `model.safetensors`, or
            "OWNER/NAME[@REVISION]" on huggingface.co. A local path takes precedence.

    Returns:
        The network, with batch norm folded.

    Raises:
        HopejaxError: If `source` does not exist, cannot be downloaded, or is unsupported.
    """
    path = expand_local_path(source)
    if path.suffix.lower() in _PICKLE_SUFFIXES:
        raise HopejaxError(
            f"source must be in the safetensors format, got {path}. That suffix indicates a "
            "pickle, which can execute code, so hopejax never opens one. Save the weights with "
            "safetensors.torch.save_file(model.state_dict(), FILE)."
        )
    if path.is_dir() and (is_run_directory(path) or not (path / WEIGHTS_FILE).exists()):
        return load_run_as_source(path)
    if path.exists():
        weights_file = path / WEIGHTS_FILE if path.is_dir() else path
        return _load_local_file(resolve_source_name(source), weights_file)
    hub_name = parse_hub_name(str(source))
    if not hub_name:
        raise HopejaxError(
            "source must be a run directory, a safetensors file, or a model on huggingface.co such "
            f"as timm/resnet18.tv_in1k, got {source}, which does not exist."
        )
    return _load_hub_model(str(source), *hub_name)


def _load_local_file(name: str, file: Path) -> SourceModel:
    if VERSION_KEY in read_safetensors_metadata(file):
        return _load_export(name, file)
    tensors, _ = read_safetensors(file)
    config = _parse_config(name, _read_adjacent_config(file), file.with_name)
    # Exports include this name, so it must not reveal a local path.
    pretrained = PretrainedInfo(Path(name).name, "", config.license, config.label_descriptions)
    return load_pytorch_model(name, tensors, config)._replace(pretrained=pretrained)


def _load_export(name: str, path: Path) -> SourceModel:
    run, state, _ = restore_run(path)
    return SourceModel.create(
        name, run.config, run.class_names, run.image_shape, state, run.pretrained
    )


def _load_hub_model(name: str, repo_id: str, revision: str | None) -> SourceModel:
    config_path = download_file(repo_id, CONFIG_FILE, revision)
    commit = config_path.parent.name
    if is_export_config(config_path):
        return _load_export(name, download_export(repo_id, commit))
    document = _read_config(config_path)
    if "model_type" not in document:
        document.setdefault("architecture", "no architecture or model_type field")
    # The config is validated before the weights are downloaded.
    config = _parse_config(name, document, lambda file: download_file(repo_id, file, commit))
    tensors, _ = read_safetensors(download_file(repo_id, WEIGHTS_FILE, commit))
    # A fine-tuned model's config may keep the license of its base, so both are reported.
    licenses = dict.fromkeys(filter(None, [download_license(repo_id, commit), config.license]))
    pretrained = PretrainedInfo(repo_id, commit, ", ".join(licenses), config.label_descriptions)
    return load_pytorch_model(name, tensors, config)._replace(pretrained=pretrained)


def _parse_config(
    name: str, document: dict[str, Any] | None, get_file_fn: Callable[[str], Path]
) -> CheckpointConfig:
    """Parses `document`, the config.json of the checkpoint `name`, or None if it has none.

    `get_file_fn` maps the name of another file of the checkpoint to its local path.
    """
    try:
        # transformers can also save a timm model, whose config then has both keys.
        if document and "model_type" in document and "architecture" not in document:
            return parse_transformers_config(
                document, lambda: _read_config(get_file_fn(PROCESSOR_FILE))
            )
        return parse_timm_config(document)
    except FileNotFoundError as error:
        raise HopejaxError(
            f"A transformers checkpoint must include its preprocessing, but {error.filename} does "
            "not exist. Copy it from the original model, or call the image processor's "
            "save_pretrained."
        ) from error
    except ValueError as error:
        raise HopejaxError(
            f"Unsupported config in {name}: {error}. To factorize a network that hopejax cannot "
            "read, load it in JAX and call hopejax.factorize_model."
        ) from error


def _read_adjacent_config(weights_file: Path) -> dict[str, Any] | None:
    """Reads the config.json in the directory of `weights_file`.

    Returns None if the file is missing. A config.json with none of `_CONFIG_KEYS` is treated as
    missing, unless `weights_file` is named model.safetensors.
    """
    path = weights_file.with_name(CONFIG_FILE)
    if not path.is_file():
        return None
    content = path.read_bytes()
    if any(key in content for key in _CONFIG_KEYS) or weights_file.name == WEIGHTS_FILE:
        return _read_config(path)
    return None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise HopejaxError(
            f"{path} must contain a JSON object, but parsing failed: {error}"
        ) from error

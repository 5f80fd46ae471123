"""Export of a trained model's weights in the safetensors format."""

import json
import math
from typing import Any

import numpy as np
import safetensors.numpy

from hopejax.core.masks import flatten_with_paths
from hopejax.data.formats.locate import BUILTIN_DATASETS
from hopejax.inference.export import get_export_metadata
from hopejax.inference.model import TrainedModel
from hopejax.runs.exports import get_shareable_fields
from hopejax.runs.metadata import serialize_metadata

_EXPORTED_METRICS = ("epoch", "step", "test_error", "test_top5_error", "test_count")


def export_safetensors(model: TrainedModel) -> bytes:
    """Exports a model's variables and input normalization in the safetensors format.

    Tensors are named by their paths, and have Flax's layouts. The metadata has the class names,
    the preprocessing, and the config without its paths. `load_model` opens the file.

    Args:
        model: A model from `load_model`.

    Returns:
        The contents of a .safetensors file.

    Examples:
        >>> import safetensors.numpy
        >>> from hopejax.analysis import load_model
        >>> tensors = safetensors.numpy.load(export_safetensors(load_model("runs/example")))
        >>> tensors["params/projection_1/projection_kernel"].shape
        (784, 8)
    """
    metadata = get_safetensors_metadata(model)
    encoded_metadata = {key: json.dumps(value) for key, value in metadata.items()}
    arrays = flatten_with_paths(model.predictor)
    tensors = {path: np.asarray(array, order="C") for path, array in arrays.items()}
    return safetensors.numpy.save(tensors, encoded_metadata)


def get_safetensors_metadata(model: TrainedModel) -> dict[str, Any]:
    """Returns the metadata that `load_model` needs to rebuild `model`, serializable as JSON."""
    # An export is meant to be shared, so it must not reveal local paths.
    document = json.loads(serialize_metadata(model.metadata))
    run = {key: document[key] for key in ("data_fingerprint", "versions", "network", "conversion")}
    if run["conversion"]:
        run["conversion"]["source"] = ""
    run |= {"step": model.step, "history": get_exported_history(model)}
    return get_export_metadata(model) | {"config": get_shareable_fields(model.config), "run": run}


def get_exported_history(model: TrainedModel) -> list[dict[str, Any]]:
    """Returns a list with the test metrics of the weights of `model`, or [] if there are none.

    The record's "dataset" is the name of a built-in dataset, or "" for any other.
    """
    record = model.history[-1] if model.history else {}
    has_metrics = record.keys() >= set(_EXPORTED_METRICS) and math.isfinite(record["test_error"])
    if not has_metrics or record["step"] != model.step:
        return []
    dataset = record.get("dataset", model.config.dataset)
    # Before run format 4, which added `kernels`, the config could name a dataset that was not used.
    if dataset not in BUILTIN_DATASETS or model.metadata.network.kernels is None:
        dataset = ""
    return [{key: record[key] for key in _EXPORTED_METRICS} | {"dataset": dataset}]

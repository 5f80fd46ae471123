"""Defines `SourceModel`, the input of a conversion, and loads one from a run directory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from hopejax.config import validate_config
from hopejax.config.fields import has_features, is_builtin_network
from hopejax.data.image_keys import NO_KEYS
from hopejax.errors import HopejaxError
from hopejax.factory import create_layer_specs
from hopejax.models.costs import Shape
from hopejax.models.network import fold_batch_norm
from hopejax.models.specs import LayerSpec
from hopejax.runs.directory import RunDirectory
from hopejax.runs.metadata import ImageKeys, PretrainedInfo
from hopejax.runs.provenance import find_candidate_paths, load_run_image_keys
from hopejax.runs.restore import compute_weights_digest, restore_run
from hopejax.runs.train_state import InferenceState

# Weights by layer name and parameter name, as `Network(folded=True)` expects them.
Params = dict[str, dict[str, Any]]

# The config fields that determine how a source's images are resized and cropped.
PREPROCESSING_FIELDS = ("image_size", "resize_size", "interpolation", "crop_mode")


class SourceModel(NamedTuple):
    """A built-in network with trained weights, from a run directory, an export or PyTorch.

    Attributes:
        name: Its absolute path, or its name on huggingface.co.
        config: A config that describes the network and its preprocessing.
        class_names: Class names in the order of the logits.
        image_shape: (H, W, C) of the input.
        params: The weights, with batch norm folded.
        normalization: The `mean` and the standard `deviation` of the input pixels.
        keys: Hashes of the images that it was trained and tested on. Empty if they are unknown.
        data_fingerprint: Fingerprint of the dataset that it was trained on.
        digest: A hash that changes whenever the weights change.
        pretrained: The third-party checkpoint that the weights derive from, or None.
    """

    name: str
    config: ConfigDict
    class_names: tuple[str, ...]
    image_shape: Shape
    params: Params
    normalization: dict[str, np.ndarray]
    keys: ImageKeys = ImageKeys(NO_KEYS, NO_KEYS)
    data_fingerprint: str = "pretrained-unknown"
    digest: str = ""
    pretrained: PretrainedInfo | None = None

    @property
    def layers(self) -> tuple[LayerSpec, ...]:
        """Returns the layer specs of the network."""
        return create_layer_specs(self.config, len(self.class_names))

    @classmethod
    def create(
        cls,
        name: str,
        config: ConfigDict | dict[str, Any],
        class_names: Sequence[str],
        image_shape: Shape,
        state: InferenceState,
        pretrained: PretrainedInfo | None,
    ) -> "SourceModel":
        """Creates a source model from the stored `state` of a run or an export.

        `name`, `config`, `class_names`, `image_shape` and `pretrained` set the attributes of the
        same names.

        Raises:
            HopejaxError: If `config` has a custom network or unsupervised features.
        """
        if not is_builtin_network(config):
            raise HopejaxError(
                f"source must be a built-in network, got a custom network in {name}. To factorize "
                "a custom network, call hopejax.factorize_model."
            )
        if has_features(config):
            raise HopejaxError(
                "source must be a built-in network without an unsupervised feature layer, got "
                f"{name}, which has config.features={config['features']} and no convolution."
            )
        folded_variables = jax.device_get(jax.jit(fold_batch_norm)(state.variables))
        return cls(
            name=name,
            config=validate_config({**config, "init_from": ""}),
            class_names=tuple(class_names),
            image_shape=image_shape,
            params=folded_variables["params"],
            normalization=state.normalization,
            digest=compute_weights_digest(state),
            pretrained=pretrained,
        )


def load_run_as_source(workdir: Path) -> SourceModel:
    """Loads the latest checkpoint and the image keys of the run in `workdir` as a source model."""
    run_directory = RunDirectory(workdir)
    metadata, state, _ = restore_run(workdir)
    data_paths = {
        field: find_candidate_paths(metadata.config[field], run_directory)[0]
        for field in ("dataset", "data_dir")
    }
    source_model = SourceModel.create(
        name=str(run_directory.path),
        config={**metadata.config, **data_paths},
        class_names=metadata.class_names,
        image_shape=metadata.image_shape,
        state=state,
        pretrained=metadata.pretrained,
    )
    keys = load_run_image_keys(run_directory, data_paths["dataset"]) or source_model.keys
    return source_model._replace(keys=keys, data_fingerprint=metadata.data_fingerprint)

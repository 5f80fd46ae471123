"""Creates the dataset, the model and the custom parts that a config describes."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from ml_collections import ConfigDict

from hopejax import ops
from hopejax.config.config_dict import TrainingConfig
from hopejax.config.fields import (
    CUSTOM_NETWORK,
    CUSTOM_PART,
    FieldRole,
    get_active_fields,
    get_fields_with_role,
    has_features,
    is_builtin_network,
    list_custom_parts,
)
from hopejax.config.validation import validate_config, validate_part_type
from hopejax.data import Dataset, open_dataset
from hopejax.errors import HopejaxError
from hopejax.models import Network, layer_table
from hopejax.models.adapter import ModelAdapter
from hopejax.models.builtin import BuiltinModelAdapter
from hopejax.models.custom import (
    NetworkFactory,
    create_custom_adapter,
    load_network_factory,
    run_referenced_file,
)
from hopejax.models.specs import LayerSpec, PatchFeaturesSpec

_LAYER_TABLE_FIELDS = (
    "width",
    "dropout",
    "batch_norm",
    "input_projection",
    "block_projection",
    "projections",
    "ranks",
    "transformer",
)
_PREPROCESSING_FIELDS = ("resize_size", "white_level", "interpolation", "crop_mode")


def get_worker_count(config: ConfigDict) -> int | None:
    """Returns `config.workers`, or None (one worker per CPU core) if it is -1."""
    return None if config.workers < 0 else config.workers


def open_configured_dataset(config: ConfigDict, **overrides: Any) -> Dataset:
    """Opens the dataset that `config` describes.

    Args:
        config: A validated config.
        **overrides: Keyword arguments of `open_dataset`, which take precedence over `config`. The
            key "dataset" replaces `config.dataset`.
    """
    field_names = ("data_dir", *get_fields_with_role(FieldRole.DATA))
    options = {name: config[name] for name in field_names} | overrides
    name = options.pop("dataset")
    return open_dataset(name, workers=get_worker_count(config), **options)


def get_preprocessing_options(config: ConfigDict) -> dict[str, Any]:
    """Returns the keyword arguments of `Preprocessor` and `read_image` that `config` sets."""
    return {name: config[name] for name in _PREPROCESSING_FIELDS}


def merge_dataset_fields(config: ConfigDict, origin: dict[str, Any]) -> ConfigDict:
    """Returns `config` with its data fields replaced by the values in a dataset's `origin`.

    Args:
        config: A validated config. It is returned unchanged if no field differs.
        origin: `Dataset.origin`, the config field values that the dataset was opened with.

    Raises:
        HopejaxError: If `config.validation` conflicts with the dataset, or a field is invalid.
    """
    if config.validation not in (0, origin.get("validation", config.validation)):
        raise HopejaxError(
            f"config.validation must be 0 or the dataset's validation={origin['validation']}, "
            f"got {config.validation}. Pass validation={config.validation} to from_arrays or "
            "open_dataset."
        )
    if all(config.get(name) == value for name, value in origin.items()):
        return config
    return validate_config({**config, **origin})


def resolve_network(
    config: ConfigDict, network: NetworkFactory | str | None
) -> tuple[ConfigDict, NetworkFactory | None]:
    """Validates `config`, and loads the custom network that it or `network` specifies.

    Args:
        config: The config to validate. It is not modified.
        network: A network factory or "FILE.py:NAME", which overrides `config.network`.

    Returns:
        The validated config and the network factory. For a custom network, `config.network` is
        set to `CUSTOM_NETWORK`. For a built-in network, the factory is None.

    Raises:
        HopejaxError: If the config is invalid, or if a custom network is missing or fails to load.
    """
    if network is not None:
        config = validate_config({**config, "network": CUSTOM_NETWORK})
        return config, load_network_factory(network) if isinstance(network, str) else network
    config = validate_config(config)
    if is_builtin_network(config):
        return config, None
    if config.network == CUSTOM_NETWORK:
        raise HopejaxError(
            "network is required for a run with a custom network, got None. Pass it as "
            "FILE.py:NAME or, in Python, as the module's class. For security, hopejax does not "
            "load code from a path stored in a run directory."
        )
    network_factory = load_network_factory(config.network)
    config.network = CUSTOM_NETWORK
    return config, network_factory


def override_parts(config: ConfigDict, **parts: Any) -> ConfigDict:
    """Returns a copy of `config` with `optimizer`, `loss_fn` or `augment_fn` overridden.

    `parts` holds the new values by field name. None keeps the value in `config`.
    """
    overrides = {name: part for name, part in parts.items() if part is not None}
    return TrainingConfig({**config, **overrides})


def load_part(name: str, reference: str) -> Any:
    """Executes a Python file, and returns the optimizer or function that it defines.

    Args:
        name: The config field: "optimizer", "loss_fn" or "augment_fn".
        reference: "FILE.py:NAME", where NAME is a global variable of the file.

    Raises:
        HopejaxError: If the file is missing or raises an exception, or if NAME is undefined or has
            the wrong type.
    """
    namespace = run_referenced_file(name, reference, f"hopejax_custom_{name}")
    _, _, variable = reference.rpartition(":")
    if variable not in namespace:
        raise HopejaxError(
            f"The file of {name}={reference!r} must define {variable}, but it has no such global."
        )
    validate_part_type(name, namespace[variable])
    return namespace[variable]


def resolve_parts(
    config: ConfigDict, load_fn: Callable[[str, str], Any] = load_part
) -> tuple[ConfigDict, dict[str, Any]]:
    """Loads the custom optimizer, loss function and augmentation that `config` specifies.

    Args:
        config: A validated config. It is not modified.
        load_fn: Replaces `load_part`, for example to cache its results.

    Returns:
        The config with `CUSTOM_PART` in place of each custom part, and the parts by field name.

    Raises:
        HopejaxError: If a custom part is missing or fails to load.
    """
    parts = {}
    for name in list_custom_parts(config):
        value = config[name]
        if value == CUSTOM_PART:
            raise HopejaxError(
                f"{name} is required because config.{name}={CUSTOM_PART!r}, but none was given. "
                "Pass it as FILE.py:NAME or, in Python, as an object. hopejax never executes code "
                "that a run directory names."
            )
        parts[name] = load_fn(name, value) if isinstance(value, str) else value
    return validate_config({**config, **dict.fromkeys(parts, CUSTOM_PART)}), parts


def create_feature_spec(config: ConfigDict) -> PatchFeaturesSpec | None:
    """Returns the spec of the patch feature layer, or None if `config.features` is "none"."""
    if not has_features(config):
        return None
    dimensions = get_active_fields(config).get("patch_projection")
    return PatchFeaturesSpec(config.components, config.patch_size, dimensions)


def create_layer_specs(config: ConfigDict, num_classes: int) -> tuple[LayerSpec, ...]:
    """Returns the layer specs of the built-in network of `config`, with `num_classes` outputs."""
    options = {name: config[name] for name in _LAYER_TABLE_FIELDS}
    layer_specs = layer_table(config.network, config.variant, num_classes, **options)
    feature_spec = create_feature_spec(config)
    return (feature_spec, *layer_specs) if feature_spec else layer_specs


def create_model_adapter(
    config: ConfigDict,
    num_classes: int,
    image_shape: tuple[int, int, int],
    network: NetworkFactory | None = None,
) -> ModelAdapter:
    """Creates the adapter of a custom `network`, or of the built-in network of `config`.

    Args:
        config: A validated config.
        num_classes: Number of logits.
        image_shape: (H, W, C) of the input images.
        network: The factory of a custom network, or None for the built-in `config.network`.

    Raises:
        HopejaxError: If the network is incompatible with `image_shape` or `num_classes`.
    """
    if network is not None:
        return create_custom_adapter(network, num_classes, image_shape)
    feature_spec = create_feature_spec(config)
    if feature_spec:
        _validate_feature_spec(feature_spec, image_shape)
    dtype = jnp.dtype(ops.get_platform_config().dtype if config.dtype == "auto" else config.dtype)
    module = Network(create_layer_specs(config, num_classes), dtype)
    return BuiltinModelAdapter(config.network, module, image_shape)


def _validate_feature_spec(spec: PatchFeaturesSpec, image_shape: tuple[int, int, int]) -> None:
    height, width, num_channels = image_shape
    if spec.size > min(height, width):
        raise HopejaxError(
            f"config.patch_size must be <= {min(height, width)} for images of "
            f"{height} x {width}, got {spec.size}."
        )
    patch_dimension = spec.size**2 * num_channels
    if (spec.dimensions or 0) > patch_dimension:
        raise HopejaxError(
            f"config.patch_projection must be <= the patch dimension {patch_dimension}, got "
            f"{spec.dimensions}."
        )

"""The schemas of a run's config.json and image_keys.npz, and their serialization.

The field names of the stored named tuples are part of the file format. `runs/legacy.py` upgrades
the contents of earlier formats before they are deserialized.
"""

import dataclasses
import io
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from hopejax.config import validate_config
from hopejax.config.fields import redact_code_references
from hopejax.core.axes import KernelAxes
from hopejax.data import ArraySplit, Dataset, Split
from hopejax.data.formats.imagenet import get_display_names
from hopejax.data.formats.locate import get_dataset_path
from hopejax.data.image_keys import NO_KEYS
from hopejax.models.fingerprint import ModelFingerprint
from hopejax.models.kernels import AxesByPath
from hopejax.runs.part_fingerprint import (
    PartFingerprints,
    deserialize_part_fingerprints,
    serialize_part_fingerprints,
)
from hopejax.support.disk import expand_local_path

FORMAT_VERSION = 11


class NetworkMetadata(NamedTuple):
    """Holds the constrained kernels and the fingerprint of a run's network.

    Attributes:
        kernels: The axes of the constrained kernels, by path. None before run format 4, in
            which the projection kernels were always the constrained ones.
        signature: The fingerprint of a custom network, or None for a built-in one.
    """

    kernels: AxesByPath | None = None
    signature: ModelFingerprint | None = None


class ConversionSummary(NamedTuple):
    """Describes the conversion that produced a run's weights.

    Attributes:
        source: Name or path of the source model.
        fitted_on: Number of calibration images.
        held_out: Number of images that were held out of the calibration.
        agreement: Top-1 agreement with the source on the held-out images, in percent. None for a
            network without a classifier.
        compute: Multiply-adds of the converted network, as a fraction of the source's.
        source_digest: Digest of the source's weights and preprocessing. Empty before format 8.
        is_automatic: Whether `hopejax train DIRECTORY` ran the conversion, and may overwrite it.
    """

    source: str
    fitted_on: int
    held_out: int
    agreement: float | None
    compute: float
    source_digest: str = ""
    is_automatic: bool = False


class PretrainedInfo(NamedTuple):
    """Identifies the third-party checkpoint that a run's weights originally derive from.

    Attributes:
        name: The repository on the Hugging Face Hub, or the last component of a local path.
        revision: The commit on the Hub.
        license: The checkpoint's license.
        label_descriptions: Human-readable descriptions, by class name.
    """

    name: str
    revision: str = ""
    license: str = ""
    label_descriptions: dict[str, str] | None = None


class RunMetadata(NamedTuple):
    """The contents of config.json.

    Attributes:
        config: The validated config.
        class_names: Class names, indexed by label.
        image_shape: (H, W, C) of the input images.
        data_fingerprint: The dataset's fingerprint.
        versions: The versions of hopejax, Python and the libraries, by name.
        start_weights: Digest of the weights that were loaded from `config.init_from`.
        network: The constrained kernels, and the fingerprint of a custom network.
        conversion: The record of the conversion, or None for a trained run.
        pretrained: The checkpoint that the weights derive from. None before format 8.
        custom_parts: The fingerprints of a custom optimizer, loss function and augmentation.
    """

    config: ConfigDict
    class_names: tuple[str, ...]
    image_shape: tuple[int, int, int]
    data_fingerprint: str
    versions: dict[str, str]
    start_weights: str = ""
    network: NetworkMetadata = NetworkMetadata()
    conversion: ConversionSummary | None = None
    pretrained: PretrainedInfo | None = None
    custom_parts: PartFingerprints | None = None

    @property
    def readable_names(self) -> tuple[str, ...]:
        """The class names, with label descriptions or words for WordNet ids where they exist."""
        descriptions = (self.pretrained and self.pretrained.label_descriptions) or {}
        return tuple(map(descriptions.get, self.class_names, get_display_names(self.class_names)))


class WarmStartInfo(NamedTuple):
    """The metadata that a run inherits from the run in `config.init_from`.

    Attributes:
        weights_digest: Digest of the source run's weights, or "" if they no longer exist.
        trained_on: Hashes of the images that those weights were trained on.
        pretrained: The checkpoint that those weights derive from.
    """

    weights_digest: str = ""
    trained_on: np.ndarray = NO_KEYS
    pretrained: PretrainedInfo | None = None


class ImageKeys(NamedTuple):
    """Holds the hashes of a run's training and test images, as stored in image_keys.npz.

    `match_records` compares them with a dataset's hashes to detect train/test overlap.

    Attributes:
        trained_on: Hashes of the images that the run or its initial weights were trained on.
        tested_on: Hashes of the run's test images.
        has_content_keys: Whether the keys are hashes of pixels. Before format 8, they are hashes
            of file bytes.
    """

    trained_on: np.ndarray
    tested_on: np.ndarray
    has_content_keys: bool = True

    @classmethod
    def create(cls, dataset: Dataset, inherited_keys: np.ndarray = NO_KEYS) -> "ImageKeys | None":
        """Collects the image hashes of a run on `dataset`, or returns None if a split has none.

        Args:
            dataset: The run's dataset.
            inherited_keys: Hashes of the images that the initial weights were trained on.
        """
        if dataset.train.keys is None or dataset.test.keys is None:
            return None
        # Blank images and a published dataset's duplicates are in both splits, but are not leaks.
        train_keys = np.setdiff1d(_collect_keys(dataset.train), _collect_keys(dataset.test))
        trained_on = np.unique(np.concatenate([train_keys, dataset.leaked_keys, inherited_keys]))
        return cls(trained_on, dataset.test.keys)


def make_paths_absolute(metadata: RunMetadata) -> RunMetadata:
    """Returns `metadata` with absolute paths in `dataset`, `data_dir` and `init_from`."""
    fields = metadata.config.to_dict()
    fields["dataset"] = str(get_dataset_path(fields["dataset"]) or fields["dataset"])
    for name in ("data_dir", "init_from"):
        if fields[name]:
            fields[name] = str(expand_local_path(fields[name]).absolute())
    return metadata._replace(config=ConfigDict(fields))


def serialize_metadata(metadata: RunMetadata) -> str:
    """Serializes `metadata` to the JSON string that config.json stores."""
    kernels, signature = metadata.network
    kernels_json = None
    if kernels is not None:
        kernels_json = {path: dataclasses.asdict(axes) for path, axes in kernels.items()}
    document = {
        "format_version": FORMAT_VERSION,
        **metadata._asdict(),
        "config": metadata.config.to_dict(),
        "network": {"kernels": kernels_json, "signature": _serialize_named_tuple(signature)},
        "conversion": _serialize_named_tuple(metadata.conversion),
        "pretrained": _serialize_named_tuple(metadata.pretrained),
        "custom_parts": serialize_part_fingerprints(metadata.custom_parts),
    }
    return json.dumps(document, indent=1) + "\n"


def deserialize_metadata(document: dict[str, Any]) -> RunMetadata:
    """Returns the metadata in `document`, a parsed config.json of the current format."""
    # Reading a run must never yield a config that names code to execute.
    config_fields = redact_code_references(document["config"])
    conversion = document["conversion"]
    pretrained = document["pretrained"]
    return RunMetadata(
        config=validate_config(config_fields),
        class_names=tuple(document["class_names"]),
        image_shape=tuple(document["image_shape"]),
        data_fingerprint=document["data_fingerprint"],
        versions=document["versions"],
        start_weights=document["start_weights"],
        network=_deserialize_network(**document["network"]),
        conversion=ConversionSummary(**conversion) if conversion else None,
        pretrained=PretrainedInfo(**pretrained) if pretrained else None,
        custom_parts=deserialize_part_fingerprints(document["custom_parts"]),
    )


def serialize_image_keys(keys: ImageKeys) -> bytes:
    """Serializes the image hashes `keys` to the bytes of image_keys.npz."""
    buffer = io.BytesIO()
    np.savez(buffer, **keys._asdict())
    return buffer.getvalue()


def deserialize_image_keys(arrays: Mapping[str, Any]) -> ImageKeys:
    """Builds `ImageKeys` from `arrays`, the contents of a current-format image_keys.npz."""
    return ImageKeys(arrays["trained_on"], arrays["tested_on"], bool(arrays["has_content_keys"]))


def _collect_keys(split: Split) -> np.ndarray:
    """Returns the image hashes of `split`, plus those of its resized images if it is in memory.

    The additional hashes identify the images if the resized arrays are passed to `from_arrays`.
    """
    assert split.keys is not None
    if isinstance(split, ArraySplit):
        return np.union1d(split.keys, split.pixel_records["content"])
    return split.keys


def _serialize_named_tuple(value: Any) -> dict[str, Any] | None:
    return None if value is None else value._asdict()


def _deserialize_network(kernels: Any = None, signature: Any = None) -> NetworkMetadata:
    if kernels is not None:
        kernels = {path: KernelAxes(**axes) for path, axes in kernels.items()}
    return NetworkMetadata(kernels, ModelFingerprint(**signature) if signature else None)

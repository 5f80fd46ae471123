"""Validates, fingerprints and runs a user-defined optimizer, loss function or augmentation."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from hopejax.config.fields import list_custom_parts
from hopejax.models.adapter import ModelAdapter
from hopejax.runs.part_fingerprint import PartFingerprints
from hopejax.training.custom_parts.functions import CustomAugmentation, CustomLoss
from hopejax.training.custom_parts.optimizer import CustomOptimizer
from hopejax.variants import is_hope


class CustomParts(NamedTuple):
    """Holds a run's custom optimizer, loss and augmentation. None selects the built-in one."""

    optimizer: CustomOptimizer | None = None
    loss_fn: CustomLoss | None = None
    augment_fn: CustomAugmentation | None = None

    def compute_fingerprints(self) -> PartFingerprints:
        """Returns the fingerprint of each custom part, by the name of its config field."""
        return {part.name: part.compute_fingerprint() for part in self if part}


def create_custom_parts(
    config: ConfigDict,
    objects: Mapping[str, Any],
    adapter: ModelAdapter,
    num_classes: int,
    total_steps: int,
) -> CustomParts:
    """Wraps the custom parts of `config`, and validates them by tracing at the run's shapes.

    Args:
        config: The config from `resolve_parts`.
        objects: The optimizer and functions from `resolve_parts`, by config field name.
        adapter: The model, which provides the shapes of the parameters and images.
        num_classes: Number of logits.
        total_steps: Number of training steps in the whole run.

    Raises:
        HopejaxError: If a part raises an exception, returns a wrong shape, or is not supported.
    """
    names = list_custom_parts(config)
    parts = CustomParts()
    if "optimizer" in names:
        optimizer = CustomOptimizer(
            objects["optimizer"], adapter.shapes["params"], total_steps, is_hope(config.variant)
        )
        parts = parts._replace(optimizer=optimizer)
    if "loss_fn" in names:
        logits_shape = (config.batch_size // config.accumulation, num_classes)
        parts = parts._replace(loss_fn=CustomLoss(objects["loss_fn"], logits_shape))
    if "augment_fn" in names:
        batch_shape = (config.batch_size, *adapter.image_shape)
        parts = parts._replace(augment_fn=CustomAugmentation(objects["augment_fn"], batch_shape))
    return parts

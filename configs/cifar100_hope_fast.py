"""Single-HOPE-Block on CIFAR-100 for short runs. The schedule scales with `epochs`."""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.cifar_fast(dataset="cifar100")

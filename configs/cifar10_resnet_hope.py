"""ResNet-18 on CIFAR-10, with HOPE projections at the input and in the shortcuts (section 5)."""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.fast(network="resnet", variant="multi_hope_blocks")

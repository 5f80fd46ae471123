"""Multi-HOPE-Blocks on CIFAR-100. Table 4: 31.01% error; 27.59% with --config.augment=true."""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.cifar(dataset="cifar100", variant="multi_hope_blocks")

"""HOPE-Input on CIFAR-100. Table 4: 29.96% error; 28.79% with --config.augment=true."""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.cifar(dataset="cifar100", variant="hope_input")

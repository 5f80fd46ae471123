"""LIN-Input on CIFAR-100. Table 4: 30.13% error; 28.91% with --config.augment=true."""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.cifar(dataset="cifar100", variant="lin_input")

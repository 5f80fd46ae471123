"""Baseline on CIFAR-10. Table 4: 8.30% error; 6.96% with --config.augment=true."""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.cifar(dataset="cifar10", variant="baseline")

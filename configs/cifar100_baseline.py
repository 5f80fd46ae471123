"""Baseline on CIFAR-100. Table 4: 30.71% error; 29.38% with --config.augment=true."""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.cifar(dataset="cifar100", variant="baseline")

"""Single-HOPE-Block on CIFAR-100. Table 4: 29.47% error; 26.99% with --config.augment=true."""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.cifar(dataset="cifar100", variant="single_hope_block")

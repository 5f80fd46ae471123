"""Single-HOPE-Block on CIFAR-10. Table 4: 7.06% error; 5.89% with --config.augment=true."""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.cifar(dataset="cifar10", variant="single_hope_block")

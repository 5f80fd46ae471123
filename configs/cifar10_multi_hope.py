"""Multi-HOPE-Blocks on CIFAR-10. Table 4: 7.88% error; 6.47% with --config.augment=true."""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.cifar(dataset="cifar10", variant="multi_hope_blocks")

"""Multi-LIN-Blocks on CIFAR-10. Table 4: 9.29% error; 8.16% with --config.augment=true."""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.cifar(dataset="cifar10", variant="multi_lin_blocks")

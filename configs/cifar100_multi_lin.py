"""Multi-LIN-Blocks on CIFAR-100. Table 4: 39.28% error; 35.52% with --config.augment=true."""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.cifar(dataset="cifar100", variant="multi_lin_blocks")

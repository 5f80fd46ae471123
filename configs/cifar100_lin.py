"""Single-LIN-Block on CIFAR-100. Table 4: 31.85% error; 30.27% with --config.augment=true."""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.cifar(dataset="cifar100", variant="single_lin_block")

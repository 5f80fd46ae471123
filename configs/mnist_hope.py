"""One HOPE layer on MNIST. Table 2 of Zhang et al. (2015): 1.21% error."""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.mnist(variant="hope_input")

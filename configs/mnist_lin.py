"""A linear projection and one hidden layer on MNIST. Table 2 of Zhang et al.: 1.52% error."""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.mnist(variant="lin_input")

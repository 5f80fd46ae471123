"""HOPE's unsupervised features and a linear classifier. Table 1 of Zhang et al.: 0.64% error."""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.unsupervised()

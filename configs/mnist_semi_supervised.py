"""A HOPE network on unsupervised features. Table 5 of Zhang et al.: 0.40% error.

With --config.labelled_images=1000 --config.epochs=50, their error is 2.46%.
"""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.semi_supervised()

"""The HOPE fully connected network (section 2), on the bundled Fashion-MNIST subset."""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.mlp(variant="multi_hope_blocks")

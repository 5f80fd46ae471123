"""VGG-16 Single-HOPE-Block on ImageNet. Table 5: 9.0% top-5 error."""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.imagenet(variant="single_hope_block")

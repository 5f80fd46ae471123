"""VGG-16 baseline on ImageNet. Table 5: 9.5% top-5 error."""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.imagenet(variant="baseline")

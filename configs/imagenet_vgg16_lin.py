"""VGG-16 Single-LIN-Block on ImageNet. Table 5: 9.6% top-5 error."""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.imagenet(variant="single_lin_block")

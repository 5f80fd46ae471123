"""VGG-16 Single-HOPE-Block on ImageNet in 5 epochs, from a converted pretrained network.

hopejax convert timm/vgg16.tv_in1k --variant=single_hope_block --images=DIR --workdir=runs/vgg16
"""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.imagenet(
        variant="single_hope_block",
        init_from="runs/vgg16",
        normalization="standard",
        epochs=5,
        schedule="warmup_decay",
        warmup=0.1,
        learning_rate=0.001,
        beta_decay=1.0,
    )

"""The LIN fully connected network (section 2), on the bundled Fashion-MNIST subset."""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    return recipes.fast(
        dataset="fashion_mnist_subset",
        image_size=28,
        network="mlp",
        variant="multi_lin_blocks",
        input_projection=200,
        block_projection=400,
        epochs=20,
        augment=False,
        dropout=1.0,
        learning_rate=0.05,
    )

"""A narrow Single-HOPE-Block on the bundled Fashion-MNIST subset: a minute on 2 cores."""

from ml_collections import ConfigDict

from hopejax import recipes


def get_config() -> ConfigDict:
    """Returns the training config."""
    return recipes.fast(
        dataset="fashion_mnist_subset",
        image_size=28,
        width=0.25,
        input_projection=8,  # A 3 x 3 grayscale patch has only 9 dimensions.
        epochs=5,
        batch_size=64,
        augment=False,
        learning_rate=0.05,
        beta=1.5,
    )

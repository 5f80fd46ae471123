"""The frozen first stage of a network on patch features, which are learned without labels."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from hopejax.models.specs import PatchFeaturesSpec
from hopejax.unsupervised.patches import pool_quadrants

# The stage's variables are `variables[COLLECTION][MODULE_NAME]`.
COLLECTION = "features"
MODULE_NAME = "patches"


def get_projection_shape(layer: PatchFeaturesSpec, num_channels: int) -> tuple[int, int, int, int]:
    """Returns the projection kernel shape of `layer` for inputs with `num_channels` channels.

    The shape is (patch size, patch size, `num_channels`, output dimensions).
    """
    patch_shape = (layer.size, layer.size, num_channels)
    return (*patch_shape, layer.dimensions or math.prod(patch_shape))


def pool_features(
    images: jax.Array, projection: jax.Array, kernel: jax.Array, bias: jax.Array
) -> jax.Array:
    """Computes the square root of the sum of each patch feature over each image quadrant.

    The square root prevents a few large sums from dominating.

    Args:
        images: Images (N, H, W, C).
        projection: The patch projection (S, S, C, M).
        kernel: Weights (M, K) that map a projected patch to K features.
        bias: Biases (K,) of the features.

    Returns:
        The features (N, 4K), before standardization.
    """
    sums = pool_quadrants(images, projection, kernel, bias)
    # The inner `where` keeps the gradient finite at zero.
    return jnp.where(sums > 0, jnp.sqrt(jnp.where(sums > 0, sums, 1)), 0)


class PatchFeatures(nn.Module):
    """Computes unsupervised patch features, pooled by image quadrant and standardized.

    Attributes:
        layer: The patch size, the projection's dimension and the number of components K.
    """

    layer: PatchFeaturesSpec

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        """Maps `images` (N, H, W, C) to (N, 4K): K pooled patch features for each quadrant."""

        def declare_variable(name: str, shape: tuple[int, ...]) -> jax.Array:
            return self.variable(COLLECTION, name, jnp.zeros, shape).value

        projection_shape = get_projection_shape(self.layer, images.shape[-1])
        projection = declare_variable("projection", projection_shape)
        kernel = declare_variable("kernel", (projection_shape[-1], self.layer.components))
        bias = declare_variable("bias", (self.layer.components,))
        mean = declare_variable("mean", (self.layer.num_features,))
        scale = declare_variable("scale", (self.layer.num_features,))
        return (pool_features(images, projection, kernel, bias) - mean) * scale

"""Patch extraction, L2 normalization, and sum pooling of patch features by quadrant."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hopejax.core.arrays import upcast_to_float32

# Rounding error that centering can leave in a constant patch, relative to the patch's L2 norm.
_ZERO_NORM_TOLERANCE = 1e-5
# A smaller batch leaves CPU cores idle, and a larger one exceeds the cache.
_MAX_VALUES_PER_BATCH = 2**22


def normalize_vectors(vectors: jax.Array, center: bool = False) -> tuple[jax.Array, jax.Array]:
    """Normalizes `vectors` (..., D), after subtracting the mean of each if `center`.

    Returns:
        The unit vectors and the L2 norms. Both are 0 for a vector that is zero up to rounding.
    """
    vectors = upcast_to_float32(vectors)
    uncentered_squared_norms = jnp.square(vectors).sum(-1, keepdims=True)
    if center:
        vectors = vectors - vectors.mean(-1, keepdims=True)
    squared_norms = jnp.square(vectors).sum(-1, keepdims=True)
    is_zero = squared_norms <= _ZERO_NORM_TOLERANCE**2 * uncentered_squared_norms
    norms = jnp.sqrt(jnp.where(is_zero, 1, squared_norms))
    return jnp.where(is_zero, 0, vectors / norms), jnp.where(is_zero, 0, norms)[..., 0]


def extract_patches(images: jax.Array, window: Sequence[int]) -> jax.Array:
    """Extracts every patch of `images` at stride 1, without padding.

    Args:
        images: Images (..., H, W, C).
        window: Patch height S and width T.

    Returns:
        An array (..., H - S + 1, W - T + 1, S * T * C). Each patch is flattened in (row, column,
        channel) order.
    """
    height = images.shape[-3] - window[0] + 1
    width = images.shape[-2] - window[1] + 1
    shifted = [images[..., y : y + height, x : x + width, :] for y, x in np.ndindex(*window)]
    return jnp.concatenate(shifted, -1)


def map_examples_in_batches(
    function: Callable[[jax.Array], jax.Array], x: jax.Array, projection: jax.Array, components: int
) -> jax.Array:
    """Maps `function` over the examples in `x`, in batches sized for the CPU cache.

    Args:
        function: Computes the result for one example.
        x: Vectors (N, D) or images (N, H, W, C).
        projection: Kernel of the projection, whose shape determines the size of a patch.
        components: Number of features that `function` computes at each position.
    """
    if not isinstance(x.shape[0], int):  # An exported model has a symbolic batch size.
        return lax.map(function, x)
    values_per_position = components + 4 * math.prod(projection.shape[:-1])
    values_per_example = math.prod(x.shape[1:-1]) * values_per_position
    max_batch_size = min(len(x), _MAX_VALUES_PER_BATCH // values_per_example)
    # Prefer a divisor: with a remainder, all of `x` is copied and `function` is compiled twice.
    candidates = range(max_batch_size, max_batch_size // 2, -1)
    batch_size = next((size for size in candidates if len(x) % size == 0), max_batch_size)
    return lax.map(function, x, batch_size=batch_size if batch_size > 1 else None)


def _get_half_slices(size: int) -> tuple[slice, slice]:
    """Returns slices for the two halves of an axis of length `size`.

    If `size` is odd, both halves include the middle index.
    """
    return slice(size - size // 2), slice(size // 2, size)


def pool_quadrants(
    images: jax.Array, projection: jax.Array, kernel: jax.Array, bias: jax.Array
) -> jax.Array:
    """Computes ReLU features of all patches of `images`, and sums them in each image quadrant.

    Each patch is centered and scaled to unit L2 norm, and then multiplied by `projection`.

    Args:
        images: Images (N, H, W, C).
        projection: Kernel (S, T, C, M) that maps an S x T patch to M dimensions.
        kernel: Kernel (M, K) that maps those to K features.
        bias: Bias (K,) of the features.

    Returns:
        An array (N, 4K).
    """
    *window, _, dimensions = projection.shape
    weights = jnp.concatenate([kernel, bias[None]])  # Folding in the bias saves a pass.

    def pool_image(image: jax.Array) -> jax.Array:
        patches, _ = normalize_vectors(extract_patches(image, window), center=True)
        signal = patches @ projection.reshape(-1, dimensions)
        signal = jnp.concatenate([signal, jnp.ones_like(signal[..., :1])], -1)
        quadrants = [
            signal[rows, columns].reshape(-1, len(weights))
            for rows in _get_half_slices(signal.shape[0])
            for columns in _get_half_slices(signal.shape[1])
        ]
        return jax.nn.relu(jnp.stack(quadrants) @ weights).sum(1).reshape(-1)

    return map_examples_in_batches(pool_image, images, projection, len(bias))

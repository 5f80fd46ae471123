"""Validation, sampling and normalization of the training inputs of `fit_mixture`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from hopejax.choices import MAX_COMPONENTS
from hopejax.core.patches import sample_patches, validate_dense_array, validate_finite
from hopejax.unsupervised.clusters import AffineLayer
from hopejax.unsupervised.patches import normalize_vectors

_MAX_INPUT_SIZE = 8192  # D
_MAX_VECTORS = 400_000
_MAX_TOTAL_VALUES = 2**27
_THRESHOLD_SAMPLE_SIZE = 2**21


class TrainingSample(NamedTuple):
    """Holds the normalized training vectors of `fit_mixture`.

    Attributes:
        vectors: Unit vectors (N, D). Zero vectors come last, so that N is the same for any seed.
        num_nonzero: Number of nonzero rows in `vectors`.
        median_norm: Median L2 norm of those rows before normalization.
        shape: Shape of a vector or patch before flattening.
    """

    vectors: jax.Array
    num_nonzero: int
    median_norm: jax.Array
    shape: tuple[int, ...]

    def compute_threshold(self, basis: jax.Array, layer: AffineLayer, active: float) -> jax.Array:
        """Estimates the activation threshold as the `1 - active` quantile of the layer outputs.

        Args:
            basis: The projection (D, M), which is applied to a sample of the training vectors.
            layer: Kernel and bias that are applied after the projection.
            active: Fraction of the outputs that must exceed the threshold.
        """
        _, bias = layer
        sample_count = min(len(self.vectors), _THRESHOLD_SAMPLE_SIZE // len(bias))
        indices = np.linspace(0, self.num_nonzero - 1, sample_count)
        outputs = _compute_layer_outputs(self.vectors, indices.astype(np.int32), basis, layer)
        return jnp.asarray(np.quantile(np.asarray(outputs), 1 - active), jnp.float32)


@jax.jit
def _compute_layer_outputs(
    vectors: jax.Array, indices: jax.Array, basis: jax.Array, layer: AffineLayer
) -> jax.Array:
    kernel, bias = layer
    return vectors[indices] @ basis @ kernel + bias


def _parse_patch_size(patch: Sequence[int] | None) -> tuple[int, ...]:
    """Validates the patch size `patch`, and returns it as (height, width), or () for None."""
    if patch is None:
        return ()
    window = tuple(np.ravel(patch).tolist())
    if len(window) != 2 or not all(type(size) is int and size > 0 for size in window):
        raise ValueError(
            f"patch must be a height and a width as positive integers, such as (6, 6), got {patch}."
        )
    return window


def sample_training_vectors(
    inputs: ArrayLike, patch: Sequence[int] | None, components: int, seed: int
) -> TrainingSample:
    """Samples up to 400,000 vectors or patches without replacement, and normalizes them.

    Args:
        inputs: Vectors (..., D) or, with `patch`, images (..., H, W, C).
        patch: Height and width of the patches, or None for vectors.
        components: Number of clusters, which is the minimum number of nonzero vectors.
        seed: Seed for the sampling.

    Raises:
        TypeError: If `inputs` is a sparse matrix.
        ValueError: If an argument is invalid, or the sample has too few nonzero vectors.
    """
    validate_dense_array("inputs", inputs)
    x = np.asarray(inputs)
    window = _parse_patch_size(patch)
    if x.ndim < 2 + len(window) or not x.size or np.any(np.less(x.shape[-3:-1], window or 0)):
        expected = "vectors (N, D)"
        if window:
            expected = f"images (N, H, W, C) of at least {window[0]} x {window[1]}"
        raise ValueError(f"inputs must be non-empty {expected}, got shape {x.shape}.")
    shape = (*window, x.shape[-1])
    input_size = math.prod(shape)
    if input_size > _MAX_INPUT_SIZE:
        raise ValueError(
            f"inputs must have at most {_MAX_INPUT_SIZE:,} values per vector or patch, got "
            f"{input_size:,}."
        )
    if not 1 <= components <= MAX_COMPONENTS:
        raise ValueError(f"components must be in [1, {MAX_COMPONENTS}], got {components}.")

    max_vectors = min(_MAX_VECTORS, _MAX_TOTAL_VALUES // input_size)
    x = validate_finite("inputs", x)
    patches = sample_patches(x, window, max_vectors, seed, padding="VALID")
    vectors, norms = jax.device_get(_normalize_vectors_jitted(patches, center=bool(window)))
    num_nonzero = int(np.count_nonzero(norms))
    if num_nonzero < components:
        description = "non-constant patches" if window else "nonzero vectors"
        raise ValueError(
            f"With components={components}, inputs must contain at least {components:,} "
            f"{description}, got {num_nonzero:,}."
        )
    return TrainingSample(
        vectors=jnp.asarray(vectors[np.argsort(norms == 0, kind="stable")]),
        num_nonzero=num_nonzero,
        median_norm=jnp.asarray(np.median(norms[norms > 0])),
        shape=shape,
    )


_normalize_vectors_jitted = jax.jit(normalize_vectors, static_argnames="center")

"""The fitted HOPE model: a von Mises-Fisher mixture on an orthogonal projection of the data."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from hopejax.core.arrays import as_matrix, matmul
from hopejax.core.masks import PROJECTION_KERNEL
from hopejax.core.patches import validate_dense_array
from hopejax.unsupervised.density import compute_log_normalizer
from hopejax.unsupervised.patches import (
    extract_patches,
    map_examples_in_batches,
    normalize_vectors,
    pool_quadrants,
)


class HopeMixture(NamedTuple):
    """Holds a von Mises-Fisher mixture on an orthogonal projection, as returned by `fit_mixture`.

    It is a pytree of arrays, and its methods work under `jax.jit` and `jax.grad`. A model fitted
    without `patch` takes vectors (..., D). A model fitted with `patch` takes images (..., H, W, C),
    and gives a result for each of their H' x W' unpadded patches. As in fitting, patches are
    centered, and each input x is scaled to unit L2 norm.

    Attributes:
        projection: U, as a kernel (D, M) for vectors or (S, T, C, M) for patches.
        means: μ, (M, K). The L2 norm of a column is the concentration κ of its component.
        log_weights: ln π, the log mixture weights (K,).
        noise_variance: σ², the variance in each of the D - M dimensions orthogonal to U.
        threshold: ε, which a component's weighted log density must exceed for a positive feature.
        typical_length: Median L2 norm of the training inputs before scaling.

    Examples:
        >>> import hopejax
        >>> import numpy as np
        >>> vectors = np.random.default_rng(0).normal(size=(200, 40))
        >>> model = hopejax.fit_mixture(vectors, 3, dimensions=34, learning_rate=0, steps=5)
        >>> arrays = model._asdict()  # for np.savez
        >>> print(f"{np.exp(hopejax.HopeMixture(**arrays).log_weights).sum():.2f}")
        1.00
    """

    projection: jax.Array
    means: jax.Array
    log_weights: jax.Array
    noise_variance: jax.Array
    threshold: jax.Array
    typical_length: jax.Array

    def log_likelihood(self, inputs: ArrayLike) -> jax.Array:
        """Computes the log density of each input's projection plus that of its residual.

        With the signal z = Uᵀx / ‖Uᵀx‖, the residual r = x - UUᵀx, and the von Mises-Fisher
        normalizer C:

            ln Σₖ πₖ C(κₖ) exp(μₖ · z) - ‖r‖² / (2 σ²) - (D - M) / 2 · ln(2π σ²)

        This is not a normalized density of x. Use it to compare inputs, or models with equal M.

        Args:
            inputs: Vectors (..., D), or images (..., H, W, C) if the model was fitted with `patch`.

        Returns:
            Scores (...) or (..., H', W'). A zero vector or a constant patch gives NaN.

        Raises:
            TypeError: If `inputs` is a sparse matrix.
            ValueError: If `inputs` is complex, or its shape does not match the model.

        Examples:
            >>> import hopejax
            >>> import numpy as np
            >>> vectors = np.random.default_rng(0).normal(size=(200, 40))
            >>> model = hopejax.fit_mixture(vectors, 3, dimensions=34, learning_rate=0, steps=5)
            >>> model.log_likelihood(vectors).shape
            (200,)
        """
        return _compute_log_likelihood(self, self._validate_inputs(inputs))

    def features(self, inputs: ArrayLike) -> jax.Array:
        """Computes a non-negative feature of each input x for each mixture component k.

        With the symbols of `HopeMixture` and the von Mises-Fisher normalizer C, the feature is:

            max(0, ln πₖ + ln C(κₖ) + μₖ · Uᵀx - ε)

        Args:
            inputs: Vectors (..., D), or images (..., H, W, C) if the model was fitted with `patch`.

        Returns:
            Features (..., K) or (..., H', W', K).

        Raises:
            TypeError: If `inputs` is a sparse matrix.
            ValueError: If `inputs` is complex, or its shape does not match the model.

        Examples:
            >>> import hopejax
            >>> import numpy as np
            >>> vectors = np.random.default_rng(0).normal(size=(200, 40))
            >>> model = hopejax.fit_mixture(vectors, 3, dimensions=34, learning_rate=0, steps=5)
            >>> model.features(vectors).shape
            (200, 3)
        """
        return _compute_features(self, self._validate_inputs(inputs))

    def pooled_features(self, images: ArrayLike) -> jax.Array:
        """Sums the `features` of the patches in each quadrant of each image.

        With an odd number of rows or columns of patches, both halves include the middle one.

        Args:
            images: Images (N, H, W, C).

        Returns:
            An array (N, 4K), with the quadrants in row-major order.

        Raises:
            TypeError: If `images` is a sparse matrix.
            ValueError: If the model was fitted without `patch`, or if `images` is complex or its
                shape does not match the model.

        Examples:
            >>> import hopejax
            >>> import numpy as np
            >>> images = np.random.default_rng(0).random((50, 5, 6, 2))
            >>> model = hopejax.fit_mixture(images, 3, 34, patch=(4, 5), learning_rate=0, steps=5)
            >>> model.pooled_features(images).shape
            (50, 12)
        """
        if self.projection.ndim == 2:
            raise ValueError(
                "pooled_features requires a model fitted with patch=(height, width), got one "
                f"fitted with patch=None (projection shape {self.projection.shape})."
            )
        images = self._validate_inputs(images, "images")
        if images.ndim != 4:
            raise ValueError(f"images must have shape (N, H, W, C), got {images.shape}.")
        return _compute_quadrant_sums(images, self.projection, self.means, self.bias)

    def layer_params(self, length: float | None = None) -> dict[str, Any]:
        """Converts the model to the parameters of a HOPE layer.

        A linear layer cannot normalize each input. Followed by a ReLU, this layer therefore equals
        `features` only for inputs whose L2 norm is `length`.

        Args:
            length: The input L2 norm at which the layer equals `features`, measured after centering
                for patches. Defaults to `typical_length`.

        Returns:
            The parameter tree of `HopeDense(K, M)` or, for a model fitted with `patch`, of
            `HopeConv(K, M, (S, T), model_kernel_size=(1, 1))`.

        Raises:
            ValueError: If `length` is not positive and finite.

        Examples:
            >>> import hopejax
            >>> import numpy as np
            >>> vectors = np.random.default_rng(0).normal(size=(200, 40))
            >>> model = hopejax.fit_mixture(vectors, 3, dimensions=34, learning_rate=0, steps=5)
            >>> hopejax.HopeDense(3, 34).apply({"params": model.layer_params()}, vectors).shape
            (200, 3)
        """
        if length is not None and not 0 < length < math.inf:
            raise ValueError(f"length must be positive and finite, got {length}.")
        projection = self.projection
        kernel = self.means / (self.typical_length if length is None else length)
        if projection.ndim > 2:
            # Centering the filters is equivalent to centering each patch.
            projection = projection - projection.mean((0, 1, 2))
            kernel = kernel[None, None]
        model = {"kernel": kernel, "bias": self.bias}
        return {"projection": {PROJECTION_KERNEL: projection}, "model": model}

    @property
    def bias(self) -> jax.Array:
        """Bias (K,) of the features: log mixture weight plus log normalizer minus `threshold`."""
        return _compute_bias(self)

    def _validate_inputs(self, inputs: ArrayLike, argument_name: str = "inputs") -> jax.Array:
        """Converts `inputs` to a JAX array, and validates its dtype and shape against the model.

        Error messages refer to the argument as `argument_name`.
        """
        validate_dense_array(argument_name, inputs)
        x = jnp.asarray(inputs)
        *window, num_channels, _ = self.projection.shape
        spatial_shape = x.shape[-1 - len(window) : -1]
        covers_window = len(spatial_shape) == len(window) and all(
            size >= window_size for size, window_size in zip(spatial_shape, window, strict=True)
        )
        if jnp.iscomplexobj(x) or x.shape[-1:] != (num_channels,) or not covers_window:
            expected = f"images of at least {window[0]} x {window[1]}" if window else "vectors"
            raise ValueError(
                f"{argument_name} must be real {expected} with a last axis of size {num_channels}, "
                f"got {x.dtype} of shape {x.shape}."
            )
        return x


_compute_quadrant_sums = jax.jit(pool_quadrants)


@jax.jit
def _compute_bias(model: HopeMixture) -> jax.Array:
    return model.log_weights + compute_log_normalizer(model.means) - model.threshold


def _map_normalized_vectors(
    model: HopeMixture, x: jax.Array, function: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Applies `function` to the normalized vectors or patches of `x`, in batches.

    The shape of `model.projection` determines whether `x` holds vectors or images.
    """
    window = model.projection.shape[:-2]
    example_ndim = len(window) + 1
    batch_shape = x.shape[:-example_ndim]

    def process_example(example: jax.Array) -> jax.Array:
        vectors = extract_patches(example, window) if window else example
        normalized, _ = normalize_vectors(vectors, center=bool(window))
        return function(normalized)

    examples = x.reshape(math.prod(batch_shape), *x.shape[-example_ndim:])
    results = map_examples_in_batches(
        process_example, examples, model.projection, len(model.log_weights)
    )
    return results.reshape(batch_shape + results.shape[1:])


@jax.jit
def _compute_features(model: HopeMixture, x: jax.Array) -> jax.Array:
    basis = as_matrix(model.projection)
    bias = model.bias

    def apply_layer(vectors: jax.Array) -> jax.Array:
        return jax.nn.relu(matmul(matmul(vectors, basis), model.means) + bias)

    return _map_normalized_vectors(model, x, apply_layer)


@jax.jit
def _compute_log_likelihood(model: HopeMixture, x: jax.Array) -> jax.Array:
    basis = as_matrix(model.projection)
    offsets = model.log_weights + compute_log_normalizer(model.means)
    noise_dimensions = len(basis) - len(model.means)
    variance = model.noise_variance

    def score_vectors(vectors: jax.Array) -> jax.Array:
        signal = matmul(vectors, basis)
        directions, _ = normalize_vectors(signal)
        score = jax.nn.logsumexp(matmul(directions, model.means) + offsets, -1)
        if noise_dimensions:
            noise = jnp.square(vectors - matmul(signal, basis.T)).sum(-1)
            score -= (noise / variance + noise_dimensions * jnp.log(math.tau * variance)) / 2
        return jnp.where(vectors.any(-1), score, jnp.nan)

    return _map_normalized_vectors(model, x, score_vectors)

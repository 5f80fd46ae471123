"""Fitting of the unsupervised HOPE model and of its baselines."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from hopejax.unsupervised import em
from hopejax.unsupervised.clusters import KMeans, Mixture
from hopejax.unsupervised.mixture import HopeMixture
from hopejax.unsupervised.samples import sample_training_vectors

_DEFAULT_LEARNING_RATE = 1e-3
_PUBLISHED_NOISE_VARIANCE = 0.1
_MAX_CONCENTRATION_PER_DIMENSION = 2.0  # Higher concentrations give worse features.


def fit_mixture(
    inputs: ArrayLike,
    components: int,
    dimensions: int,
    *,
    patch: Sequence[int] | None = None,
    noise_variance: float | None = None,
    max_concentration: float = math.inf,
    active: float = 0.05,
    learning_rate: float = _DEFAULT_LEARNING_RATE,
    beta: float = 0.1,
    steps: int = em.DEFAULT_STEPS,
    seed: int = 0,
) -> HopeMixture:
    """Fits an orthogonal projection and a von Mises-Fisher mixture jointly, without labels.

    This is the HOPE model of Zhang, Jiang and Dai (2015). It maximizes the mean of
    `HopeMixture.log_likelihood` over up to 400,000 random inputs: by stepwise EM for the mixture,
    and by Adam under `hope` for the projection U, which is initialized by PCA.

    Patches are centered, and all inputs are scaled to unit L2 norm. Zero vectors and constant
    patches are excluded.

    Args:
        inputs: Vectors (N, D) or, with `patch`, images (N, H, W, C). D, or the number of values in
            a patch, is at most 8,192.
        components: Number of mixture components, and so of features: K, from 1 to 16,384.
        dimensions: Output size of the projection: M, from 2 to D.
        patch: Height and width of the image patches to model. None models the vectors.
        noise_variance: Variance σ² of the residual. None estimates it. A larger value lets U
            deviate further from the principal axes.
        max_concentration: Upper bound on each component's concentration κ. A bound near 2M gives
            better features.
        active: Fraction of the features that are positive on `inputs`, in (0, 1]. It determines
            the threshold ε.
        learning_rate: Initial learning rate for U, which decays linearly to 0. With 0, U stays the
            PCA projection.
        beta: Coefficient of the orthogonality penalty, relative to the mean log likelihood.
        steps: Number of steps, each on a batch of 1,000 random inputs.
        seed: Seed for the sampling and the initialization.

    Returns:
        The fitted `HopeMixture`.

    Raises:
        TypeError: If `inputs` is a sparse matrix.
        ValueError: If an argument is out of range, or if `inputs` has the wrong shape, is complex
            or not finite, or has fewer than `components` nonzero vectors or non-constant patches.

    Examples:
        >>> import hopejax
        >>> import numpy as np
        >>> vectors = np.random.default_rng(0).normal(size=(200, 40))
        >>> model = hopejax.fit_mixture(vectors, 3, dimensions=34, learning_rate=0, steps=5)
        >>> model.projection.shape, model.means.shape
        ((40, 34), (34, 3))
    """
    if noise_variance is not None and not 0 < noise_variance < math.inf:
        raise ValueError(f"noise_variance must be positive and finite, got {noise_variance}.")
    if not max_concentration > 0:
        raise ValueError(f"max_concentration must be positive, got {max_concentration}.")
    if not 0 < active <= 1:
        raise ValueError(f"active must be in (0, 1], got {active}.")
    if not 0 <= learning_rate < math.inf:
        raise ValueError(f"learning_rate must be finite and at least 0, got {learning_rate}.")
    if not 0 <= beta < math.inf:
        raise ValueError(f"beta must be finite and at least 0, got {beta}.")
    if not steps >= 1:
        raise ValueError(f"steps must be at least 1, got {steps}.")
    sample = sample_training_vectors(inputs, patch, components, seed)
    input_size = math.prod(sample.shape)
    if dimensions < 2 or dimensions > input_size:
        raise ValueError(
            f"dimensions must be in [2, {input_size}] for inputs of size {input_size}, got "
            f"{dimensions}."
        )

    noise_dimensions = input_size - dimensions
    hyperparameters = None
    if learning_rate and noise_dimensions:
        hyperparameters = em.ProjectionHyperparameters(learning_rate, beta, noise_variance)
    mixture = Mixture(float(max_concentration))
    num_vectors = jnp.asarray(sample.num_nonzero)
    key = jax.random.key(seed)
    basis, moments = em.fit_clusters(
        key,
        sample.vectors,
        num_vectors,
        clustering=mixture,
        num_clusters=components,
        dimensions=dimensions,
        hyperparameters=hyperparameters,
        steps=steps,
    )

    if noise_variance is None:
        mean_noise = float(jax.jit(em.compute_mean_squared_residual)(sample.vectors, basis))
        noise_per_vector = mean_noise * len(sample.vectors) / sample.num_nonzero
        noise_variance = noise_per_vector / max(1, noise_dimensions) + em.MIN_NOISE_VARIANCE
    means, log_weights = jax.jit(mixture.estimate_parameters)(moments, num_vectors)
    layer = jax.jit(mixture.estimate_layer)(moments, num_vectors)
    return HopeMixture(
        projection=basis.reshape(*sample.shape, dimensions),
        means=means,
        log_weights=log_weights,
        noise_variance=jnp.asarray(noise_variance, jnp.float32),
        threshold=sample.compute_threshold(basis, layer, active),
        typical_length=sample.median_norm,
    )


def fit_patch_layer(
    method: str,
    images: ArrayLike,
    shape: tuple[int, int, int, int],
    components: int,
    active: float,
    seed: int,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Fits a projection and a ReLU feature layer to the patches of `images`, without labels.

    Args:
        method: The clustering algorithm, one of `hopejax.choices.FEATURE_METHODS`.
        images: Images (N, H, W, C).
        shape: Shape of the projection kernel: (patch height, patch width, C, output size M).
        components: Number of features, K.
        active: Target fraction of positive feature values on `images`, which determines the bias.
        seed: Random seed for the sampling and the initialization.

    Returns:
        The projection kernel, and the feature layer's kernel (M, K) and bias (K,).
    """
    patch = shape[:2]
    dimensions = shape[-1]
    if method.endswith("kmeans"):
        sample = sample_training_vectors(images, patch, components, seed)
        kmeans = KMeans(spherical=method != "kmeans")
        num_vectors = jnp.asarray(sample.num_nonzero)
        basis, moments = em.fit_clusters(
            jax.random.key(seed),
            sample.vectors,
            num_vectors,
            clustering=kmeans,
            num_clusters=components,
            dimensions=dimensions,
        )
        kernel, bias = kmeans.estimate_layer(moments, num_vectors)
        threshold = sample.compute_threshold(basis, (kernel, bias), active)
        return basis.reshape(shape), kernel, bias - threshold
    model = fit_mixture(
        images,
        components,
        dimensions,
        patch=patch,
        noise_variance=_PUBLISHED_NOISE_VARIANCE,
        max_concentration=_MAX_CONCENTRATION_PER_DIMENSION * dimensions,
        active=active,
        learning_rate=_DEFAULT_LEARNING_RATE if method == "hope" else 0.0,
        seed=seed,
    )
    return model.projection, model.means, model.bias

"""Stepwise EM for the clusters, interleaved with gradient steps on the projection."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from hopejax.core.arrays import matmul
from hopejax.core.fusion import allow_fusion
from hopejax.transforms import hope
from hopejax.unsupervised.clusters import AffineLayer, Clustering, Moments, initialize_moments
from hopejax.unsupervised.patches import normalize_vectors

DEFAULT_STEPS = 1000
MIN_NOISE_VARIANCE = 1e-9  # Keeps the noise variance positive for data of rank M or less.
_BATCH_SIZE = 1000
# Sample size for k-means++.
_INIT_SAMPLES_PER_CLUSTER = 16
_MIN_INIT_SAMPLES = 4096


class ProjectionHyperparameters(NamedTuple):
    """Holds the hyperparameters of the gradient steps on the projection.

    Attributes:
        learning_rate: Initial learning rate of Adam, which decays linearly to 0.
        beta: Coefficient of the orthogonality penalty.
        noise_variance: Variance of the residual outside the projection's span, or None for its
            maximum likelihood estimate at each step.
    """

    learning_rate: float
    beta: float
    noise_variance: float | None


def _compute_principal_axes(vectors: jax.Array, dimensions: int) -> jax.Array:
    """Computes the leading `dimensions` principal axes of `vectors` (N, D), as columns.

    The model has no mean, so the uncentered second moments replace the covariance.
    """
    _, eigenvectors = jnp.linalg.eigh(matmul(vectors.T, vectors))
    return eigenvectors[:, : -dimensions - 1 : -1]


def compute_mean_squared_residual(vectors: jax.Array, basis: jax.Array) -> jax.Array:
    """Computes the mean of ‖x - UUᵀx‖² over `vectors` (N, D), for the `basis` U (D, M)."""
    # The sum below has the race of `fusion.py`, so this barrier applies under `allow_fusion` too.
    signal = lax.optimization_barrier(matmul(matmul(vectors, basis), basis.T))
    # 1 - ‖Uᵀx‖² is equal only for an orthonormal U, and would reward violating that constraint.
    return jnp.square(vectors - signal).sum(1).mean()


def _compute_noise_loss(vectors: jax.Array, basis: jax.Array, variance: float | None) -> jax.Array:
    """Computes the Gaussian negative log likelihood of the residuals, up to a constant.

    Args:
        vectors: Unit vectors (N, D).
        basis: The projection (D, M). The residuals are the parts of `vectors` outside its span.
        variance: Noise variance, or None for its maximum likelihood estimate.
    """
    noise = compute_mean_squared_residual(vectors, basis)
    noise_dimensions = len(basis) - basis.shape[1]
    if variance is None:
        return noise_dimensions * jnp.log(noise + noise_dimensions * MIN_NOISE_VARIANCE) / 2
    return noise / variance / 2


@functools.partial(jax.jit, static_argnames=("clustering", "num_clusters", "dimensions", "steps"))
def fit_clusters(
    key: jax.Array,
    vectors: jax.Array,
    num_vectors: jax.Array,
    clustering: Clustering,
    num_clusters: int,
    dimensions: int,
    hyperparameters: ProjectionHyperparameters | None = None,
    steps: int = DEFAULT_STEPS,
) -> tuple[jax.Array, Moments]:
    """Fits a linear projection of `vectors`, and clusters the projected vectors by stepwise EM.

    Args:
        key: Random key for the initialization and the batches.
        vectors: An array (N, D) of `num_vectors` unit vectors, followed by zero padding.
        num_vectors: Number of nonzero rows in `vectors`.
        clustering: The clustering model.
        num_clusters: Number of clusters, K.
        dimensions: Output size of the projection, M.
        hyperparameters: Settings for training the projection. None keeps the PCA projection.
        steps: Number of EM steps, each on one random batch.

    Returns:
        The projection (D, M) and the sufficient statistics of the clusters.
    """

    def sample_batch(key: jax.Array, batch_size: int) -> jax.Array:
        return vectors[jax.random.randint(key, (batch_size,), 0, num_vectors)]

    def compute_objective(basis: jax.Array, layer: AffineLayer, batch: jax.Array) -> jax.Array:
        kernel, bias = layer
        signal, _ = normalize_vectors(matmul(batch, basis))
        score = clustering.reduce_logits(matmul(signal, kernel) + bias).mean()
        if hyperparameters is None:
            return score
        return score - _compute_noise_loss(batch, basis, hyperparameters.noise_variance)

    def run_step(carry: tuple, inputs: tuple) -> tuple[tuple, None]:
        basis, opt_state, moments = carry
        remaining_fraction, key = inputs
        layer = clustering.estimate_layer(moments, num_vectors)
        batch = sample_batch(key, _BATCH_SIZE)
        # The gradient with respect to the layer is the E step: it equals the batch's moments.
        basis_grad, layer_grad = jax.grad(compute_objective, (0, 1))(basis, layer, batch)
        if hyperparameters:
            update, opt_state = tx.update({"basis": -basis_grad}, opt_state, {"basis": basis})
            basis += update["basis"]
        # With more clusters, each has fewer vectors per batch and needs a longer average.
        step_size = min(0.5, 3 / num_clusters**0.5) * remaining_fraction + 0.5 / steps
        moments = optax.incremental_update(Moments(*layer_grad), moments, step_size)
        return (basis, opt_state, moments), None

    basis = _compute_principal_axes(vectors, dimensions)
    opt_state = None
    if hyperparameters:
        adam = optax.adam(lambda step: hyperparameters.learning_rate * (1 - step / steps))
        tx = hope(adam, hyperparameters.beta, mask="basis", normalize=True)
        opt_state = tx.init({"basis": basis})
    sample_key, init_key, key = jax.random.split(key, 3)
    sample_size = max(_INIT_SAMPLES_PER_CLUSTER * num_clusters, _MIN_INIT_SAMPLES)
    signal, _ = normalize_vectors(sample_batch(sample_key, sample_size) @ basis)
    moments = initialize_moments(init_key, signal, num_clusters)
    step_inputs = (1 - jnp.arange(steps) / steps, jax.random.split(key, steps))
    with allow_fusion():  # A barrier on every product would slow the loop.
        (basis, _, moments), _ = lax.scan(run_step, (basis, opt_state, moments), step_inputs)
    return basis, moments

"""Clustering models for stepwise EM: a von Mises-Fisher mixture, k-means and spherical k-means."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from hopejax.unsupervised.density import compute_log_normalizer, estimate_concentration

_EPSILON = 1e-12
_CANDIDATES_PER_CENTER = 4
_PSEUDO_COUNT = 0.01


class Moments(NamedTuple):
    """Holds the sufficient statistics of K clusters, averaged over the data.

    Attributes:
        sums: Mean of the vectors weighted by each cluster's responsibility (posterior probability),
            with shape (M, K) for vectors of size M.
        weights: Mean responsibility of each cluster, (K,).
    """

    sums: jax.Array
    weights: jax.Array

    def normalize_sums(self) -> tuple[jax.Array, jax.Array]:
        """Normalizes the columns of `sums`, and returns them with their original L2 norms."""
        norms = jnp.linalg.norm(self.sums, axis=0)
        return self.sums / jnp.maximum(norms, _EPSILON), norms


# A kernel (M, K) and a bias (K,), whose outputs are a vector's logits for the K clusters.
AffineLayer = tuple[jax.Array, jax.Array]


class Clustering(Protocol):
    """Defines a clustering model whose logits are an affine function of the input."""

    def estimate_layer(self, moments: Moments, num_vectors: jax.Array) -> AffineLayer:
        """Runs the M step of EM, and returns the kernel and bias that compute the cluster logits.

        `moments` holds the sufficient statistics of `num_vectors` training vectors.
        """

    def reduce_logits(self, logits: jax.Array) -> jax.Array:
        """Reduces the `logits` (N, K) of N vectors for K clusters to one score for each vector.

        The gradient of a score with respect to the logits is the vector's cluster responsibilities.
        """


@dataclass(frozen=True)
class Mixture:
    """Defines a von Mises-Fisher mixture whose concentrations are at most `max_concentration`."""

    max_concentration: float = math.inf

    def estimate_parameters(
        self, moments: Moments, num_vectors: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Estimates the mean vectors (M, K) and log mixture weights (K,) of the K components.

        The L2 norm of a mean vector is the concentration of its component.

        Args:
            moments: Sufficient statistics of the components.
            num_vectors: Number of training vectors, by which the smoothing pseudo-count is divided.
        """
        directions, norms = moments.normalize_sums()
        # The pseudo-count keeps the density finite for a cluster of identical vectors.
        weights = moments.weights + _PSEUDO_COUNT / num_vectors
        kappa = estimate_concentration(norms / weights, len(directions))
        log_weights = jnp.log(weights / weights.sum())
        return directions * jnp.minimum(kappa, self.max_concentration), log_weights

    def estimate_layer(self, moments: Moments, num_vectors: jax.Array) -> AffineLayer:
        """Estimates the kernel and bias that compute each component's weighted log density.

        `moments` and `num_vectors` are as in `estimate_parameters`.
        """
        means, log_weights = self.estimate_parameters(moments, num_vectors)
        return means, log_weights + compute_log_normalizer(means)

    def reduce_logits(self, logits: jax.Array) -> jax.Array:
        """Computes the mixture's log density from `logits` (N, K)."""
        return jax.nn.logsumexp(logits, 1)


@dataclass(frozen=True)
class KMeans:
    """Defines a k-means model, whose centers have unit L2 norm if `spherical` is true."""

    spherical: bool

    def estimate_layer(self, moments: Moments, num_vectors: jax.Array) -> AffineLayer:
        """Estimates the cluster centers from `moments`, and returns them as a kernel and a bias.

        For an input x and a center c, the layer computes x · c - ‖c‖² / 2, which decreases with
        their distance. `num_vectors` is unused.
        """
        means = moments.sums / jnp.maximum(moments.weights, _EPSILON)
        centers = moments.normalize_sums()[0] if self.spherical else means
        return centers, -jnp.square(centers).sum(0) / 2

    def reduce_logits(self, logits: jax.Array) -> jax.Array:
        """Selects the logit of the nearest center from `logits` (N, K)."""
        return logits.max(1)


def initialize_moments(key: jax.Array, vectors: jax.Array, num_clusters: int) -> Moments:
    """Initializes the sufficient statistics of `num_clusters` clusters by greedy k-means++.

    Args:
        key: PRNG key for sampling the candidate centers.
        vectors: Unit vectors (N, M).
        num_clusters: Number of clusters.
    """

    def add_center(distances: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        weights = distances + _EPSILON
        candidates = jax.random.choice(key, vectors, (_CANDIDATES_PER_CENTER,), p=weights)
        new_distances = jnp.clip(1 - candidates @ vectors.T, 0, distances)
        best_index = new_distances.sum(1).argmin()
        return new_distances[best_index], candidates[best_index]

    max_distances = jnp.full(len(vectors), 2.0)
    _, centers = lax.scan(add_center, max_distances, jax.random.split(key, num_clusters))
    assignments = lax.map(lambda vector: (centers @ vector).argmax(), vectors, batch_size=256)
    # Each center counts as a member, so that a duplicate with no vectors still has a direction.
    sums = centers.at[assignments].add(vectors)
    counts = jnp.bincount(assignments, length=num_clusters) + 1
    return Moments(sums.T / counts.sum(), counts / counts.sum())

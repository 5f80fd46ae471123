"""The von Mises-Fisher density of unit vectors in M dimensions: C(κ) exp(μ · z), with κ = |μ|."""

import math

import jax
import jax.numpy as jnp

_MIN_DEBYE_ORDER = 16  # From this order, the expansion is accurate to float32 precision.
# The polynomials u_k(t) / t^k of Debye's expansion (DLMF 10.41.10), in powers of t².
_DEBYE_COEFFICIENTS = (
    (1,),
    (3 / 24, -5 / 24),
    (81 / 1152, -462 / 1152, 385 / 1152),
    (30375 / 414720, -369603 / 414720, 765765 / 414720, -425425 / 414720),
)


def _compute_log_scaled_bessel(order: float, kappa: jax.Array) -> jax.Array:
    """Computes ln(I(κ) / (κ^order exp κ)) at κ = `kappa` by Debye's expansion.

    I is the modified Bessel function of the first kind, whose `order` must be at least
    `_MIN_DEBYE_ORDER`. The result is finite for every κ.
    """
    radius = jnp.hypot(order, kappa)
    series = sum(
        coefficient * (order / radius) ** (2 * power) * (1 / radius) ** term
        for term, polynomial in enumerate(_DEBYE_COEFFICIENTS)
        for power, coefficient in enumerate(polynomial)
    )
    excess = order**2 / (radius + kappa)  # radius - κ, without the cancellation
    return excess - order * jnp.log(order + radius) + jnp.log(series / jnp.sqrt(math.tau * radius))


def compute_log_mode_density(kappa: jax.Array, dimensions: int) -> jax.Array:
    """Computes the von Mises-Fisher log density at its mode, ln C(κ) + κ.

    C(κ) is the normalizing constant of the density.

    Args:
        kappa: Concentrations κ.
        dimensions: Dimension of the unit vectors.
    """
    order = dimensions / 2 - 1
    num_steps = max(0, math.ceil(_MIN_DEBYE_ORDER - order))
    log_bessel = _compute_log_scaled_bessel(order + num_steps, kappa)
    ratio = jnp.exp(log_bessel - _compute_log_scaled_bessel(order + num_steps + 1, kappa))
    for offset in range(num_steps, 0, -1):  # The backward recurrence is numerically stable.
        ratio = 2 * (order + offset) + kappa * (kappa / ratio)
        log_bessel += jnp.log(ratio)
    return -log_bessel - dimensions / 2 * math.log(math.tau)


def compute_log_normalizer(means: jax.Array) -> jax.Array:
    """Computes the von Mises-Fisher log normalizer for each column of `means` (M, K).

    The L2 norm of a column is its concentration.
    """
    kappa = jnp.linalg.norm(means, axis=0)
    return compute_log_mode_density(kappa, len(means)) - kappa


def estimate_concentration(resultant: jax.Array, dimensions: int) -> jax.Array:
    """Estimates the von Mises-Fisher concentration, as in Banerjee et al. (2005).

    Args:
        resultant: Mean resultant length, the L2 norm of the mean of the unit vectors.
        dimensions: Dimension of the unit vectors.
    """
    return resultant * (dimensions - resultant**2) / jnp.maximum(1 - resultant**2, 1e-6)

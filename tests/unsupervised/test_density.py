import jax
import numpy as np
import pytest
from scipy import integrate, special

from hopejax.unsupervised.density import compute_log_mode_density

pytestmark = pytest.mark.slow


KAPPAS = np.array([0, 1e-3, 0.1, 1, 7, 30, 200, 1e3, 1e4, 1e6])


@pytest.mark.parametrize("dimensions", [2, 3, 20, 33, 34, 35, 200, 4096])
def test_log_mode_density_matches_numerical_integration(dimensions):
    """Integrates over the angle, because SciPy's Bessel function underflows at a large M."""

    def integrate_density(kappa):
        def compute_log_integrand(angle):
            return -2 * kappa * np.sin(angle / 2) ** 2 + special.xlogy(
                dimensions - 2, np.sin(angle)
            )

        angles = np.geomspace(1e-6, np.pi, 2000)
        mode = angles[compute_log_integrand(angles).argmax()]
        points = np.unique(np.clip(mode * np.array([0.8, 1, 1.2, 3, 10, 1e3, 1e4]), 0, 3))
        area, _ = integrate.quad(
            lambda x: np.exp(compute_log_integrand(x) - compute_log_integrand(mode)),
            0,
            np.pi,
            points=points,
            limit=200,
        )
        half_dimensions = (dimensions - 1) / 2
        return (
            special.gammaln(half_dimensions)
            - np.log(2 * area)
            - half_dimensions * np.log(np.pi)
            - compute_log_integrand(mode)
        )

    actual = jax.jit(compute_log_mode_density, static_argnums=1)(KAPPAS, dimensions)
    np.testing.assert_allclose(actual, list(map(integrate_density, KAPPAS)), rtol=1e-6, atol=5e-5)

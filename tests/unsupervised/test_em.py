import jax
import numpy as np
import pytest

from hopejax.unsupervised.em import compute_mean_squared_residual
from tests.helpers.arrays import sample_normal

pytestmark = pytest.mark.slow


def test_mean_squared_residual_over_repeated_calls_includes_all_rows():
    """At this size, XLA's fused sum lost half of the rows in about one call of five."""
    x = sample_normal(5000, 24)
    basis = np.linalg.qr(sample_normal(24, 6, seed=1))[0]
    expected = np.square(x - x.astype(np.float64) @ basis @ basis.T).sum(1).mean()
    residual_fn = jax.jit(compute_mean_squared_residual)
    arrays = jax.device_put((x, basis))
    np.testing.assert_allclose(
        [float(residual_fn(*arrays)) for _ in range(500)], expected, rtol=1e-5
    )

import numpy as np
import pytest

from hopejax.conversion.components import estimate_losses
from hopejax.core.factorization import PrincipalComponents
from tests.helpers.arrays import sample_normal


class LinearTeacher:
    """Sums the outputs of two layers, after scaling those of the second by 10."""

    def __init__(self, kernel):
        layer = {"kernel": kernel, "bias": np.zeros(kernel.shape[-1], np.float32)}
        self.params = {"weak": layer, "strong": layer}

    def sample_batch(self):
        return np.eye(len(self.params["weak"]["kernel"]), dtype=np.float32)

    def compute_pooled_features(self, params, images):
        return images @ (params["weak"]["kernel"] + 10 * params["strong"]["kernel"])


@pytest.mark.parametrize("probe_rank", [1, 3])
def test_estimate_losses_for_linear_network_matches_truncated_svd(probe_rank):
    kernel = sample_normal(6, 4)
    components = dict.fromkeys(["weak", "strong"], PrincipalComponents(kernel))
    probe_ranks = dict.fromkeys(components, probe_rank)
    losses = estimate_losses(LinearTeacher(kernel), components, probe_ranks)
    squared_values = np.linalg.svd(kernel, compute_uv=False) ** 2
    expected = np.array([squared_values[rank:].sum() for rank in range(5)]) / kernel.size
    np.testing.assert_allclose(losses["weak"], expected, rtol=1e-3, atol=1e-9)
    np.testing.assert_allclose(losses["strong"], 100 * expected, rtol=1e-3, atol=1e-9)


def test_estimate_losses_for_pruned_layer_keeps_lower_ranks_costly():
    kernel = np.diag(np.float32([2, 1, 0, 0]))
    losses = estimate_losses(
        LinearTeacher(kernel), {"weak": PrincipalComponents(kernel)}, {"weak": 3}
    )
    mean_square = np.square(11 * kernel).mean()
    np.testing.assert_allclose(losses["weak"] / mean_square, [1, 0.2, 0, 0, 0], atol=1e-3)

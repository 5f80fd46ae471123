import jax
import numpy as np
import optax
import pytest

from hopejax import KernelAxes, ops
from hopejax.transforms import scale_by_muon

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("rank", [0, 1, 7, 64])
def test_scale_by_muon_on_cpu_matches_optax_for_any_gradient_rank(rank):
    random = np.random.default_rng(rank)

    def sample_gradient(*shape):
        left = random.normal(size=(*shape[:-1], rank)) * np.geomspace(1, 1e-4, rank)
        return np.float32(left @ random.normal(size=(rank, shape[-1])))

    grads = {"tall": sample_gradient(3, 3, 32, 64), "wide": sample_gradient(3, 3, 3, 64)}
    updates_by_platform = []
    for platform in ("cpu", "gpu"):
        with ops.use_target_platform(platform):
            muon = scale_by_muon(0.9)
        updates_by_platform.append(jax.jit(muon.update)(grads, muon.init(grads))[0])
    for name in grads:
        actual, expected = (np.asarray(updates[name]) for updates in updates_by_platform)
        assert np.linalg.norm(actual - expected) <= 5e-3 * np.linalg.norm(expected)


def test_scale_by_muon_with_wide_kernel_applies_optax_shape_factor():
    kernels = {"wide": np.random.default_rng(0).standard_normal((4, 16), "float32")}
    optimizers = scale_by_muon(0.95), optax.contrib.muon(1.0)
    actual, expected = (tx.update(kernels, tx.init(kernels), kernels)[0] for tx in optimizers)
    np.testing.assert_allclose(actual["wide"], -expected["wide"], atol=1e-3)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_scale_by_muon_with_axes_matches_optax_on_each_matrix(platform):
    random = np.random.default_rng(0)
    axes = KernelAxes(filters=(-2, -1), stack=0, groups=2)

    def split_matrices(kernel):
        return [matrix for layer in np.asarray(kernel) for matrix in layer.swapaxes(0, 1)]

    with ops.use_target_platform(platform):
        tx, reference = scale_by_muon(0.95, axes={"w": axes}), optax.contrib.muon(1.0)
    kernel = np.zeros((2, 3, 2, 5), np.float32)
    state, reference_state = tx.init({"w": kernel}), reference.init(split_matrices(kernel))
    update, reference_update = jax.jit(tx.update), jax.jit(reference.update)
    for _ in range(2):
        gradient = random.standard_normal(kernel.shape, np.float32)
        actual, state = update({"w": gradient}, state)
        matrices = split_matrices(gradient)
        expected, reference_state = reference_update(matrices, reference_state, matrices)
        np.testing.assert_allclose(split_matrices(actual["w"]), -np.array(expected), atol=1e-3)
    assert state.mu["w"].shape == kernel.shape

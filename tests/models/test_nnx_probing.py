import jax
import numpy as np
from flax import nnx
from numpy.testing import assert_allclose

from hopejax.models.custom import create_custom_adapter
from hopejax.models.probing import LayerInputProbe

ONES = nnx.initializers.ones_init()


class TransformedNet(nnx.Module):
    def __init__(self, classes, *, rngs):
        self.conv = nnx.Conv(3, 3, (1, 1), strides=2, kernel_init=ONES, rngs=rngs)
        self.dilated = nnx.Conv(3, 3, (2, 2), kernel_dilation=2, kernel_init=ONES, rngs=rngs)
        self.looped = nnx.Linear(3, 3, kernel_init=ONES, rngs=rngs)
        self.head = nnx.Linear(3, classes, kernel_init=ONES, rngs=rngs)

    def __call__(self, x):
        x = nnx.remat(lambda layer, x: layer(x))(self.conv, 2 * x)
        x = jax.checkpoint(lambda x: self.dilated(x))(x).mean((1, 2))
        y = jax.lax.fori_loop(0, 2, lambda _, x: self.looped(x), x)
        return jax.checkpoint(lambda: self.head(np.float32(3) + 0 * x))() + self.head(y)


def test_compute_inputs_inside_transformations_returns_first_calls_and_zeros_for_loops():
    adapter = create_custom_adapter(TransformedNet, 2, (4, 4, 3))
    paths = [f"{name}/kernel" for name in ("conv", "dilated", "looped", "head")]
    probe = LayerInputProbe(adapter, paths)
    images = np.random.default_rng(0).normal(size=(5, 4, 4, 3)).astype(np.float32)
    inputs = jax.jit(probe.compute_inputs)(adapter.init_variables(0), images)
    assert set(inputs) == {"conv/kernel", "looped/kernel", "head/kernel"}
    assert_allclose(inputs["conv/kernel"], 2 * images)
    assert_allclose(inputs["head/kernel"], np.full((5, 3), 3))
    assert not inputs["looped/kernel"].any()
    assert probe.get_geometries()["conv/kernel"].strides == (2, 2)

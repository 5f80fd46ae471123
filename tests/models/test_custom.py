import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from hopejax.errors import HopejaxError
from hopejax.factory import resolve_network
from hopejax.models.custom import create_custom_adapter
from hopejax.training import train_and_evaluate
from tests.helpers.networks import BatchNormNet, IrregularNet, PlainNet
from tests.helpers.runs import create_tiny_array_dataset, create_tiny_config

pytestmark = pytest.mark.slow


class DeterministicFlagNet(PlainNet):
    @nn.compact
    def __call__(self, x, deterministic=True):
        return nn.Dense(self.classes)(x.mean((1, 2)))


class UnpooledNet(PlainNet):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(self.classes)(x)


class InvalidReshapeNet(PlainNet):
    @nn.compact
    def __call__(self, x, train):
        return x.reshape(7, 7)


class InferenceOnlyNet(PlainNet):
    @nn.compact
    def __call__(self, x, train):
        if train and not self.is_initializing():
            raise NotImplementedError("no training mode")
        return nn.Dense(self.classes)(x.mean((1, 2)))


class WhileLoopNet(PlainNet):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(self.classes)(x.reshape(x.shape[0], -1))
        return jax.lax.while_loop(lambda y: jnp.abs(y).max() > 1, lambda y: y / 2, x)


@pytest.mark.parametrize(
    ("network", "overrides", "message"),
    [
        (PlainNet, {}, r"no projection to constrain.*Dense_0/kernel, Dense_1/kernel\.$"),
        (PlainNet, {"mask": "Conv"}, "config.mask must match at least one kernel path, got 'Conv'"),
        (PlainNet, {"mask": "("}, r"must be a regular expression, got '\('"),
        (PlainNet, {"dtype": "bfloat16"}, "dtype must be 'auto' for a custom network"),
        (IrregularNet, {"mask": "key"}, "the attribute kernel_axes"),
        (BatchNormNet, {"accumulation": 8}, "must be >= 2 for batch normalization"),
        (PlainNet(3), {}, "got an instance of PlainNet"),
        (int, {}, "must return a Flax Linen module, got <class 'int'>"),
        (DeterministicFlagNet, {}, "unexpected keyword argument 'train'"),
        (UnpooledNet, {}, r"logits of shape \(3, 3\).* got \(3, 4, 4, 3\)"),
        (InvalidReshapeNet, {}, r"test_custom.py, line \d+\): TypeError: cannot reshape"),
        (InferenceOnlyNet, {"mask": "Dense"}, "in training mode .*: no training mode"),
        (WhileLoopNet, {"mask": "Dense"}, "Cannot compute the gradient of WhileLoopNet"),
        ("missing.py:Net", {}, "missing.py does not exist"),
        (f"{__file__}:Net", {}, "defines no class or function Net. .* are: .*UnpooledNet"),
    ],
)
def test_train_with_invalid_network_raises_before_writing(tmp_path, network, overrides, message):
    config = create_tiny_config(**overrides)
    with pytest.raises(HopejaxError, match=message):
        train_and_evaluate(config, tmp_path / "run", create_tiny_array_dataset(), network=network)
    assert not (tmp_path / "run").exists()


def test_create_custom_adapter_for_inference_does_not_trace_training():
    adapter = create_custom_adapter(InferenceOnlyNet, 3, (4, 4, 1))
    images = jax.ShapeDtypeStruct((5, 4, 4, 1), jnp.float32)
    assert jax.eval_shape(adapter.predict, adapter.shapes, images).shape == (5, 3)


def test_resolve_network_from_file_imports_sibling_module(tmp_path):
    (tmp_path / "sibling.py").write_text("from tests.helpers.networks import PlainNet")
    (tmp_path / "net.py").write_text("from sibling import PlainNet as Net", "utf-8-sig")
    _, network = resolve_network(create_tiny_config(network=f"{tmp_path}/net.py:Net"), None)
    assert network is PlainNet

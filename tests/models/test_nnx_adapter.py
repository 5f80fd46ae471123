import functools
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from hopejax.errors import HopejaxError
from hopejax.models.custom import create_custom_adapter
from tests.helpers.paths import REPOSITORY_ROOT

SHAPE = (4, 4, 3)
IMAGES = np.random.default_rng(0).normal(size=(5, *SHAPE)).astype(np.float32)


class DropoutNet(nnx.Module):
    """Returns ones, with dropout in training mode."""

    def __init__(self, classes, *, rngs):
        self.ones = nnx.Param(np.ones(classes, np.float32))
        self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.ones + 0 * x[:, 0, 0, :1])


class TrainFlagNet(DropoutNet):
    def __call__(self, x, is_training=False, return_features=False):
        return self.dropout(self.ones + 0 * x[:, 0, 0, :1], deterministic=not is_training)


class CallRngsNet(DropoutNet):
    def __call__(self, x, rngs, deterministic=True):
        ones = self.ones + 0 * x[:, 0, 0, :1]
        return nnx.Dropout(0.5)(ones, deterministic=deterministic, rngs=rngs)


class FrozenNet(DropoutNet):
    def __call__(self, x, train):
        return super().__call__(x)


class UnknownFlagNet(DropoutNet):
    def __call__(self, x, inference=True):
        return super().__call__(x)


class LazyParameterNet(DropoutNet):
    def __call__(self, x):
        self.gain = nnx.Param(1.0)
        return super().__call__(x) * self.gain


class VariablesNet(DropoutNet):
    def __init__(self, classes, variable_type=nnx.Intermediate, *, rngs):
        super().__init__(classes, rngs=rngs)
        self.features = variable_type(0.0)
        self.pair = nnx.Cache((1, 2))
        self.key = jax.random.key(7)

    def __call__(self, x):
        self.features.set_value(x)
        self.pair.set_value(self.pair.get_value()[::-1])
        return super().__call__(x) * jax.random.uniform(self.key)


def call_in_train_mode(network, seed=0):
    adapter = create_custom_adapter(network, 16, SHAPE)
    return adapter.train(adapter.init_variables(0), IMAGES, jax.random.key(seed), 0)


@pytest.mark.parametrize("network", [DropoutNet, TrainFlagNet, CallRngsNet])
def test_dropout_follows_key_in_training_and_is_off_in_evaluation(network):
    logits, updates = call_in_train_mode(network)
    assert set(np.unique(logits)) == {0, 2} and updates == {}
    assert (logits == call_in_train_mode(network)[0]).all()
    assert (logits != call_in_train_mode(network, seed=1)[0]).any()
    adapter = create_custom_adapter(network, 16, SHAPE)
    assert (adapter.predict(adapter.init_variables(0), IMAGES) == 1).all()


def test_train_with_mode_parameter_keeps_layers_frozen_by_constructor():
    assert (call_in_train_mode(FrozenNet)[0] == 1).all()


def test_train_updates_pytree_variables_and_keeps_intermediates_and_keys():
    logits, updates = call_in_train_mode(VariablesNet)
    assert updates["intermediates"] == {"features": 0}
    assert updates["state"]["pair"] == {"0": 2, "1": 1}
    assert_allclose(logits.max(), 2 * jax.random.uniform(jax.random.key(7)))


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (DropoutNet(3, rngs=nnx.Rngs(0)), "got an instance of DropoutNet"),
        (lambda classes: DropoutNet(classes, rngs=nnx.Rngs(0)), "a parameter named rngs"),
        (lambda classes, rngs: classes, "must return an NNX module, got <class 'int'>"),
        (nnx.Linear, r"Cannot create the network Linear\(3, rngs=rngs\).*out_features"),
        (UnknownFlagNet, "must have a parameter named train .* got inference"),
        (LazyParameterNet, "params/gain must be created in __init__"),
        (functools.partial(VariablesNet, variable_type=nnx.Cache), "features must keep the shape"),
    ],
)
def test_signature_of_invalid_network_raises(network, message):
    with pytest.raises(HopejaxError, match=message):
        _ = create_custom_adapter(network, 3, SHAPE).signature


@pytest.mark.slow
def test_linen_network_is_adapted_and_probed_without_importing_nnx():
    code = """
import sys, hopejax.training, hopejax.inference.model
from hopejax.models.custom import create_custom_adapter
from hopejax.models.probing import LayerInputProbe
from tests.helpers.networks import PlainNet
adapter = create_custom_adapter(PlainNet, 3, (4, 4, 3))
assert LayerInputProbe(adapter, ["Dense_0/kernel"]).get_geometries()
assert "flax.nnx" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=REPOSITORY_ROOT, check=True)

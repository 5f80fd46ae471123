"""Tests the config fields that select the trainer's orthogonality constraint."""

import jax
import numpy as np
import pytest

from hopejax.config import validate_config
from hopejax.core.axes import KernelAxes
from hopejax.errors import HopejaxError
from hopejax.models.custom import create_custom_adapter
from hopejax.runs.directory import RunDirectory
from hopejax.training.initialization import create_train_state
from hopejax.training.optimizer import get_penalty_kwargs
from tests.helpers.runs import (
    STEPS_PER_EPOCH,
    create_tiny_config,
    create_tiny_setup,
    train_monitored_run,
)
from tests.helpers.strided_network import StridedNet

pytestmark = pytest.mark.slow


def test_operator_penalty_custom_network_uses_strides_and_rejects_dilation():
    adapter = create_custom_adapter(StridedNet, 3, (4, 4, 3))
    kernels = {f"{name}/kernel": KernelAxes() for name in ("strided", "grouped", "dilated")}
    config = create_tiny_config(penalty="operator")
    with pytest.raises(HopejaxError, match="declared in kernel_axes, got grouped/kernel"):
        get_penalty_kwargs(config, 1, adapter, kernels)
    kernels["grouped/kernel"] = KernelAxes(groups=2)
    with pytest.raises(HopejaxError, match=r"without dilation .* got dilated/kernel"):
        get_penalty_kwargs(config, 1, adapter, kernels)
    del kernels["dilated/kernel"]
    penalties = get_penalty_kwargs(config, 1, adapter, kernels)["penalty"].values()
    assert [penalty.strides for penalty in penalties] == [(2, 1), (1, 1)]


def test_beta_by_layer_one_layer_changes_only_its_update():
    setup = create_tiny_setup(beta=0.0, beta_by_layer="projection_2:1e+2")
    params = create_train_state(setup).params
    gradients = jax.tree.map(np.zeros_like, params)

    def compute_updates(optimizer):
        return jax.jit(optimizer.update)(gradients, optimizer.init(params), params)[0]

    is_changed = jax.tree.map(
        lambda update, baseline: not np.allclose(update, baseline, atol=1e-6),
        compute_updates(setup.optimizer),
        compute_updates(create_tiny_setup(beta=0.0).optimizer),
    )
    assert [layer for layer in is_changed if any(is_changed[layer].values())] == ["projection_2"]


def test_beta_by_layer_unknown_layer_suggests_name():
    with pytest.raises(HopejaxError, match="Did you mean projection_"):
        create_tiny_setup(beta=0.0, beta_by_layer="projection_9:1")


@pytest.mark.parametrize("value", ["projection_1", "projection_1:-1", "a:1+a:2", "a:nan"])
def test_beta_by_layer_malformed_value_raises(value):
    with pytest.raises(HopejaxError, match="LAYER:BETA pairs with distinct layers"):
        validate_config({"beta_by_layer": value})


def test_stiefel_constraint_at_every_step_keeps_kernels_orthonormal(tmp_path):
    history = train_monitored_run(
        tmp_path, constraint="stiefel", optimizer="muon", dynamics_every=1
    )
    singular_values = [
        record[f"{bound}_singular_value/projection_1"]
        for record in RunDirectory(tmp_path).dynamics.read_records()
        for bound in ("min", "max")
    ]
    np.testing.assert_allclose(singular_values, np.ones(4 * STEPS_PER_EPOCH), atol=3e-6)
    assert history[-1]["beta"] == 0
    assert history[-1]["train_loss"] < history[0]["train_loss"]

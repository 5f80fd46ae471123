import itertools

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from hopejax import KernelAxes, recipes
from hopejax.core.masks import flatten_with_paths
from hopejax.data import ArraySplit, Dataset
from hopejax.errors import HopejaxError
from hopejax.models.adapter import ModelAdapter
from hopejax.training.distributed import DeviceMesh
from hopejax.training.initialization import create_train_state
from hopejax.training.optimizer import create_optimizer
from hopejax.training.setup import TrainingSetup

pytestmark = pytest.mark.slow


def compute_equation_5_gradient(u):
    gradient = np.zeros_like(u)
    for i, j in itertools.permutations(range(u.shape[1]), 2):
        a, b = u[:, i], u[:, j]
        cosine = abs(a @ b) / np.linalg.norm(a) / np.linalg.norm(b)
        gradient[:, i] += cosine * (b / (a @ b) - a / (a @ a))
    return gradient


@pytest.mark.parametrize("variant", ["single_hope_block", "single_lin_block"])
def test_sgd_across_schedule_decays_matches_paper_update_rule(variant):
    # The batch size is not the paper's, which must not change beta's strength.
    config = recipes.cifar(variant=variant, beta=15.0, halving_epochs=4, beta_decay_epochs=3)
    config.batch_size = 32
    random = np.random.default_rng(0)
    shapes = {"projection_kernel": (12, 5), "kernel": (5, 4), "bias": (4,)}
    weights = {name: random.normal(size=shape) for name, shape in shapes.items()}
    velocity = dict.fromkeys(shapes, 0.0)
    optimizer = create_optimizer(config, 1, None, {"projection_kernel": KernelAxes()})
    params = jax.tree.map(np.float32, weights)
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for step in range(10):
        grads = {name: random.normal(size=shape) for name, shape in shapes.items()}
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
        for name, w in weights.items():
            constrained = name == "projection_kernel" and variant == "single_hope_block"
            gradient = grads[name] + (0 if name == "bias" else 0.0005 * w)
            if constrained:
                gradient = gradient + 15 / 1.75 ** (step // 3) / 100 * compute_equation_5_gradient(
                    w
                )
            velocity[name] = 0.9 * velocity[name] - 0.065 / 2 ** (step // 4) * gradient
            w = w + velocity[name]
            weights[name] = w / np.linalg.norm(w, axis=0) if constrained else w
    for name, w in weights.items():
        np.testing.assert_allclose(params[name], w, atol=1e-5)


def test_muon_first_step_equals_polar_factor_of_gradient():
    rates = {"learning_rate": 0.3, "muon_learning_rate": 0.02, "momentum": 0.9}
    decays = {"weight_decay": 0.1, "muon_weight_decay": 0.5}
    config = recipes.cifar(variant="lin_input", width=0.1, optimizer="muon", **rates, **decays)
    random = np.random.default_rng(0)
    split = ArraySplit(random.integers(0, 256, (100, 8, 8, 3), np.uint8), np.zeros(100, np.int32))
    setup = TrainingSetup.create(
        config, Dataset(split, split, ("a", "b"), (8, 8, 3), (), ""), DeviceMesh()
    )
    state = create_train_state(setup)
    grads = jax.tree.map(lambda p: random.standard_normal(p.shape, np.float32), state.params)
    updates, _ = jax.jit(setup.optimizer.update)(grads, state.optimizer, state.params)
    for path, update in flatten_with_paths(updates).items():
        weights, gradient = (flatten_with_paths(tree)[path] for tree in (state.params, grads))
        if weights.ndim == 1 or path.startswith("model_15/"):
            decayed = gradient + (weights.ndim > 1) * 0.1 * weights
            # Nesterov's first step is (1 + momentum) times the gradient.
            np.testing.assert_allclose(update, -0.3 * 1.9 * decayed, atol=1e-5)
            continue
        step = (np.asarray(update) / -0.02 - 0.5 * weights).reshape(-1, weights.shape[-1])
        left, _, right = np.linalg.svd(gradient.reshape(step.shape), full_matrices=False)
        gains = left.T @ step @ right.T / max(1, step.shape[1] / step.shape[0]) ** 0.5
        np.testing.assert_allclose(gains, np.diag(np.diag(gains)), atol=1e-3)
        assert np.diag(gains).min() > 0.6 and np.diag(gains).max() < 1.25, path


class MultiHead(nn.Module):
    use_bias: bool
    kernel_axes: dict | None = None

    @nn.compact
    def __call__(self, x):
        x = x.reshape(len(x), -1)
        return nn.DenseGeneral((2, 3), use_bias=self.use_bias, name="query")(x)


@pytest.mark.parametrize(
    "module", [MultiHead(False, {"query": KernelAxes(filters=(-2, -1))}), MultiHead(True)]
)
def test_muon_on_unconstrained_kernel_follows_stated_axes_or_bias(module):
    config = recipes.cifar(variant="lin", optimizer="muon", muon_learning_rate=1.0)
    adapter = ModelAdapter("net", module, (4, 4, 1))
    params = optax.tree.zeros_like(adapter.shapes["params"])
    gradient = np.random.default_rng(0).standard_normal((16, 2, 3), np.float32)
    gradient[:, 1] /= 10
    grads = {"query": params["query"] | {"kernel": gradient}}
    tx = create_optimizer(config, 1, adapter, {})
    updates, _ = jax.jit(tx.update)(grads, tx.init(params), params)
    singular_values = np.linalg.svdvals(updates["query"]["kernel"].reshape(16, 6))
    assert 0.6 < singular_values.min() < singular_values.max() < 1.25


def test_muon_with_ambiguous_kernel_raises():
    adapter = ModelAdapter("net", MultiHead(True), (2, 1, 1))  # a kernel (2, 2, 3)
    with pytest.raises(HopejaxError, match=r"kernel_axes.*filters=\(-2, -1\).* or .*stack=0"):
        create_optimizer(recipes.cifar(variant="lin", optimizer="muon"), 1, adapter, {})

"""No compiled CPU program may contain the fusion that races (see `hopejax/core/fusion.py`)."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import hopejax
from hopejax import ops, recipes
from hopejax.core.fusion import allow_fusion
from hopejax.data import ArraySplit, Dataset
from hopejax.models import Network, layer_table
from hopejax.models.builtin import BuiltinModelAdapter
from hopejax.nnx import HopeDense
from hopejax.training.distributed import DeviceMesh
from hopejax.training.setup import TrainingSetup
from hopejax.training.train_step import TrainStep
from hopejax.unsupervised import clusters, em

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="inspects CPU programs"),
]

INPUTS = np.ones((4000, 36), np.float32)


def count_racing_reductions(compiled):
    """Counts the reductions that follow two chained products within one library fusion."""
    program = compiled.as_text()
    count = 0
    for name in re.findall(r"calls=(%[\w.-]+).*__ynn_fusion", program):
        body = re.search(re.escape(name) + r" \(.*?\n}", program, re.DOTALL)[0]
        chain_lengths = {}
        for result, opcode, operands in re.findall(r"(%\S+) = \S+ ([\w-]+)\((.*?)\)", body):
            lengths = [chain_lengths[operand] for operand in re.findall(r"%[\w.-]+", operands)]
            chain_lengths[result] = max(lengths, default=0) + (opcode in ("dot", "convolution"))
            count += opcode.startswith("reduce") and chain_lengths[result] > 1
    return count


def compile_loss(function, weights, x):
    """Compiles a caller's loss, which adds another matrix product and a reduction."""

    def compute_loss(weights, x):
        y = function(weights, x)
        return jnp.square(y @ np.tri(y.shape[-1], 32, dtype=np.float32) - 1).mean()

    return jax.jit(compute_loss).lower(weights, x).compile()


def create_linen_case(module, x):
    return module.apply, jax.eval_shape(module.init, jax.random.key(0), x), x


def create_nnx_case():
    graph, state = nnx.split(nnx.eval_shape(lambda: HopeDense(36, 32, 20, rngs=nnx.Rngs(0))))
    return lambda state, x: nnx.merge(graph, state)(x), state, INPUTS


def create_gradient_case():
    apply_fn, variables, x = create_linen_case(hopejax.HopeDense(32, 20), INPUTS)
    return jax.grad(lambda variables, x: jnp.sin(apply_fn(variables, x)).sum(), 1), variables, x


def create_mixture_case():
    arrays = (np.ones(shape, np.float32) for shape in [(36, 20), (20, 32), 32, (), (), ()])
    return hopejax.HopeMixture.features, hopejax.HopeMixture(*arrays), INPUTS


def create_transform_case():
    tx = hopejax.add_orthogonal_penalty(0.1, True)
    return lambda kernel, grads: tx.update(grads, tx.init(kernel), kernel)[0], INPUTS, INPUTS


NETWORK = Network(layer_table("mlp1", "hope_input", classes=32, width=0.03))
CASES = {
    "linen": lambda: create_linen_case(hopejax.HopeDense(32, 20), INPUTS),
    "nnx": create_nnx_case,
    "gradient": create_gradient_case,
    "conv": lambda: (
        lambda kernel, x: ops.conv(x, kernel),
        INPUTS[None, None, :36],
        INPUTS[:, None, None],
    ),
    "collapse": lambda: (lambda kernel, x: ops.collapse_kernels(x, kernel), INPUTS[:36], INPUTS),
    "network": lambda: create_linen_case(NETWORK, INPUTS.reshape(-1, 6, 6, 1)),
    "mixture": create_mixture_case,
    "transform": create_transform_case,
}


@pytest.mark.parametrize("name", CASES)
def test_public_function_under_callers_loss_has_no_racing_fusion(name):
    case = CASES[name]()
    assert count_racing_reductions(compile_loss(*case)) == 0
    with allow_fusion():
        if not count_racing_reductions(compile_loss(*case)):
            pytest.skip("this XLA does not form the fusion even without the barriers")


def test_builtin_prediction_under_callers_loss_has_no_racing_fusion():
    adapter = BuiltinModelAdapter("mlp1", NETWORK, (6, 6, 1))
    compiled = compile_loss(adapter.predict, adapter.shapes, INPUTS.reshape(-1, 6, 6, 1))
    assert count_racing_reductions(compiled) == 0


def test_builtin_training_step_without_barriers_has_no_racing_fusion():
    config = recipes.cifar(network="mlp1", variant="hope_input", width=0.1, batch_size=4000)
    split = ArraySplit(np.zeros((4000, 6, 6, 1), np.uint8), np.zeros(4000, np.int32))
    dataset = Dataset(split, split, tuple("abcdefghij"), (6, 6, 1), (), "")
    setup = TrainingSetup.create(config, dataset, DeviceMesh(jax.devices()[:1]))
    lowered = TrainStep(setup).lower(1)
    assert "optimization_barrier" not in lowered.as_text()
    assert count_racing_reductions(lowered.compile()) == 0


def test_mixture_fit_without_barriers_has_no_racing_fusion():
    hyperparameters = em.ProjectionHyperparameters(
        learning_rate=1e-3, beta=0.1, noise_variance=None
    )
    arguments = jax.random.key(0), INPUTS, len(INPUTS), clusters.Mixture(), 128, 20, hyperparameters
    assert count_racing_reductions(em.fit_clusters.lower(*arguments).compile()) == 0


@pytest.mark.parametrize(("platform", "has_barrier"), [("cpu", True), ("cuda", False)])
def test_barriers_on_each_platform_are_limited_to_the_cpu(platform, has_barrier):
    apply_fn, variables, x = create_linen_case(hopejax.HopeDense(32, 20), INPUTS)
    tx = hopejax.hope(optax.sgd(0.1), 0.1)

    def compute_updates(variables):
        grads = jax.grad(lambda variables: apply_fn(variables, x).var())(variables)
        return tx.update(grads, tx.init(variables), variables)[0]

    with ops.use_target_platform("cpu" if platform == "cpu" else "gpu"):
        lowered = jax.jit(compute_updates).trace(variables).lower(lowering_platforms=(platform,))
    assert ("optimization_barrier" in lowered.as_text()) == has_barrier

import itertools

import jax
import numpy as np
import optax
import pytest

from hopejax import ops
from hopejax.core.masks import flatten_with_paths
from hopejax.models import Network, layer_table, specs
from hopejax.models.builtin import BuiltinModelAdapter
from tests.helpers.plain_flax import PlainNetwork, convert_to_plain_variables

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "variant", "platforms"),
    [
        ("cifar", "single_hope_block", ["cpu", "gpu"]),
        ("resnet", "single_hope_block", ["cpu"]),
        ("mlp", "multi_hope_blocks", ["cpu"]),
        ("resnet18", "hope", ["cpu"]),
    ],
)
def test_network_in_training_mode_matches_plain_flax_logits_and_gradients(name, variant, platforms):
    layers = layer_table(name, variant, 7, width=1 / 16, dropout=0)
    if name == "cifar":  # Omit repeated layers, which only add compilation time.
        layers = tuple(layer for layer, _ in itertools.groupby(layers))
    elif name == "resnet":  # Keep one identity block and two strided blocks.
        layers = (*layers[:3], layers[4], layers[6], *layers[-2:])
    elif name == "resnet18":  # Keep one identity block and one strided block, and split layers.
        layers = specs.apply_ranks((*layers[:3], layers[4], *layers[-2:]), {2: 3, 4: 5, 6: 2})
    images = np.random.default_rng(0).standard_normal((12, 13, 10, 3), np.float32)
    labels = np.arange(12) % 7
    network = Network(layers)
    variables = BuiltinModelAdapter(name, network, images.shape[1:]).init_variables(0)

    def compute_gradients_and_logits(module, create_variables):
        def compute_loss(params, images):
            all_variables = create_variables(params=params, batch_stats=variables["batch_stats"])
            logits, _ = module.apply(all_variables, images, True, mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits

        grad_fn = jax.jit(jax.grad(compute_loss, has_aux=True))
        return flatten_with_paths(jax.device_get(grad_fn(variables["params"], images)))

    expected = compute_gradients_and_logits(PlainNetwork(layers), convert_to_plain_variables)
    for platform in platforms:
        with ops.use_target_platform(platform):
            actual = compute_gradients_and_logits(network, dict)
        for path, value in expected.items():
            assert np.abs(actual[path] - value).max() < 2e-3 * np.abs(value).max() + 1e-8, path

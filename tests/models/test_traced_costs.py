from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import hopejax
from hopejax.models.adapter import ModelAdapter
from hopejax.models.traced_costs import count_network_multiply_adds

IMAGE_SHAPE = (8, 8, 4)
PRODUCT_COST = 8 * 8 * 4 * 4


class SingleLayer(nn.Module):
    layer: nn.Module

    def __call__(self, x):
        return self.layer(x)


def multiply_channels(x):
    return x @ jnp.eye(4)


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.Conv(6, (3, 3), strides=2, feature_group_count=2), 4 * 4 * 6 * (3 * 3 * 2)),
        (nn.ConvTranspose(5, (2, 2), strides=(2, 2)), 8 * 8 * 4 * (2 * 2 * 5)),
        (hopejax.HopeConv(16, 8), 8 * 8 * (8 * 3 * 3 * 4 + 16 * 3 * 3 * 8)),
        # Four projections, and two products within each of 8 rows of 8 positions.
        (nn.MultiHeadAttention(2), 4 * PRODUCT_COST + 2 * 8 * (8 * 8 * 4)),
    ],
    ids=["grouped", "transposed", "hope", "attention"],
)
def test_count_network_multiply_adds_for_layer_matches_formula(layer, expected):
    adapter = ModelAdapter("test", SingleLayer(layer), IMAGE_SHAPE)
    assert count_network_multiply_adds(adapter) == expected


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (jax.jit(jax.checkpoint(multiply_channels)), PRODUCT_COST),
        (lambda x: jax.lax.fori_loop(0, 3, lambda _, x: multiply_channels(x), x), 3 * PRODUCT_COST),
        (lambda x: jax.lax.cond(x.sum() > 0, multiply_channels, jnp.negative, x), PRODUCT_COST),
        (lambda x: jax.lax.while_loop(lambda x: x.sum() > 1, jnp.sin, x), 0),
        (lambda x: jax.lax.while_loop(lambda x: x.sum() > 1, multiply_channels, x), None),
    ],
    ids=["nested", "scan", "cond", "while_without_products", "while"],
)
def test_count_network_multiply_adds_with_control_flow_counts_executions(function, expected):
    adapter = SimpleNamespace(
        multiply_adds=None,
        image_shape=IMAGE_SHAPE,
        shapes={},
        apply_in_eval_mode=lambda _, images: function(images),
    )
    assert count_network_multiply_adds(adapter) == expected

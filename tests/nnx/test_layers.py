import jax
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import hopejax
from hopejax.core.masks import flatten_with_paths, map_with_paths
from tests.helpers.arrays import sample_normal


@pytest.mark.parametrize(
    "name, options",
    [
        ("Projection", {"features": 2, "kernel_size": (3,), "strides": 2, "padding": "VALID"}),
        ("HopeDense", {"features": 4, "projection_features": 2, "use_bias": False}),
        ("HopeConv", {"features": 4, "projection_features": 2, "model_strides": (1, 2)}),
        (
            "HopeConv",
            {
                "features": 6,
                "projection_features": 3,
                "kernel_size": 3,
                "padding": 2,
                "input_dilation": 2,
                "kernel_dilation": 3,
                "feature_group_count": 3,
                "model_padding": [(0, 1)],
                "model_input_dilation": 3,
                "model_kernel_dilation": 2,
            },
        ),
    ],
)
def test_nnx_layers_with_linen_parameters_match_linen(name, options):
    layer = getattr(hopejax.nnx, name)(3, **options, rngs=nnx.Rngs(0))
    x = sample_normal(2, 5, 6, 3)
    nnx.update(
        layer, jax.tree.map(lambda leaf: sample_normal(*leaf.shape, seed=1), nnx.state(layer))
    )
    linen_layer = getattr(hopejax, name)(**options)
    nnx_params = flatten_with_paths(nnx.state(layer))
    shapes = jax.eval_shape(linen_layer.init, jax.random.key(0), x)["params"]
    assert flatten_with_paths(shapes).keys() == nnx_params.keys()
    params = map_with_paths(lambda path, _: nnx_params[path], shapes)
    assert_allclose(layer(x), linen_layer.apply({"params": params}, x), rtol=1e-5, atol=1e-5)
    with pytest.raises(ValueError, match="x must have 3 channels"):
        layer(x[..., :2])


def test_hope_dense_uses_nnx_linear_arguments():
    layer = hopejax.nnx.HopeDense(
        in_features=3,
        out_features=4,
        projection_features=2,
        precision="highest",
        bias_init=nnx.initializers.normal(1),
        kernel_metadata={"tag": "kernel"},
        bias_metadata={"tag": "bias"},
        rngs=nnx.Rngs(0),
    )
    assert (layer.in_features, layer.out_features) == (3, 4)
    assert layer.projection.projection_kernel.tag == layer.model.kernel.tag == "kernel"
    assert layer.model.bias.tag == "bias"
    assert np.unique(layer.model.bias[...]).size == 4
    program = str(jax.make_jaxpr(lambda x: layer(x))(np.ones(3)))
    assert program.count("(Precision.HIGHEST, Precision.HIGHEST)") == 2


def test_hope_dense_with_default_bias_draws_one_key_per_kernel():
    """A third key would change the weights of later layers for the same seed."""
    rngs = nnx.Rngs(params=0)
    hopejax.nnx.HopeDense(3, 4, 2, rngs=rngs)
    assert rngs.params.count[...] == 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"projection_features": 2}, TypeError, "Exactly one of features and out_features"),
        ({"features": 4, "out_features": 4}, TypeError, "got features=4 and out_features=4"),
        ({"out_features": 4}, ValueError, "projection_features must be a positive integer"),
        ({"mask": np.ones(3)}, TypeError, "mask"),
    ],
)
def test_hope_conv_with_invalid_argument_names_it(options, error, message):
    with pytest.raises(error, match=message):
        hopejax.nnx.HopeConv(3, **options, rngs=nnx.Rngs(0))


@nnx.jit
def train_step(layer, optimizer, x):
    optimizer.update(layer, nnx.grad(lambda layer: layer(x).sum())(layer))


def test_default_mask_in_nnx_optimizer_selects_projections():
    layer = hopejax.nnx.HopeDense(6, 4, 3, rngs=nnx.Rngs(0))
    x = sample_normal(5, 6)
    nnx.update(layer, hopejax.orthonormalize(nnx.state(layer)))
    tx = optax.chain(hopejax.record_dynamics(every=1), hopejax.stiefel(optax.adam(0.1)))
    optimizer = nnx.Optimizer(layer, tx, wrt=nnx.Param)
    for _ in range(2):
        train_step(layer, optimizer, x)
    records = hopejax.recorded_dynamics(optimizer.opt_state)
    min_singular_values = [
        record["min_singular_value/projection/projection_kernel"] for record in records
    ]
    assert_allclose(min_singular_values, np.ones(2), rtol=1e-5)


def test_stiefel_on_nnx_lora_keeps_first_factor_orthonormal():
    layer = nnx.LoRA(8, 3, 5, rngs=nnx.Rngs(0))
    x = sample_normal(4, 8)
    nnx.update(layer, hopejax.orthonormalize(nnx.state(layer), "lora_a"))
    initial_kernel = np.array(layer.lora_a[...])
    optimizer = nnx.Optimizer(layer, hopejax.stiefel(optax.adam(0.1), "lora_a"), wrt=nnx.LoRAParam)
    for _ in range(2):
        train_step(layer, optimizer, x)
    assert hopejax.soft_orthogonality(layer.lora_a[...]) < 1e-10
    assert np.abs(layer.lora_a[...] - initial_kernel).max() > 0.01

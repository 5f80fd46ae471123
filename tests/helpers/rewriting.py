"""Seeded random networks of `jax.lax` operations, and checks of `optimize_for_cpu` on them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import subjaxprs

import hopejax
from tests.helpers.arrays import sample_normal
from tests.helpers.convolutions import assert_matches_reference


def list_primitive_names(function, *arguments):
    """Returns the names of the primitives in the jaxpr of `function`, including nested ones."""

    def iterate_names(jaxpr):
        yield from (equation.primitive.name for equation in jaxpr.eqns)
        for inner_jaxpr in subjaxprs(jaxpr):
            yield from iterate_names(inner_jaxpr)

    return list(iterate_names(jax.make_jaxpr(function)(*arguments)))


def assert_rewritten_correctly(function, *arguments):
    """Asserts that no convolution or pooling remains, and compares with float64."""
    optimized_fn = hopejax.optimize_for_cpu(function)
    names = list_primitive_names(optimized_fn, *arguments)
    assert not [name for name in names if name.startswith(("conv_general", "reduce_window"))]
    assert_matches_reference(optimized_fn, function, *arguments)


def sample_network(seed, layer_count=4):
    """Returns a function of images and a weight vector, and random values for both."""
    layout = ("NHWC", "NCHW", "CWNH")[seed % 3]
    channel_axis = layout.index("C")
    other_axes = tuple(axis for axis in range(4) if axis != channel_axis)

    def apply_network(x, weights):
        rng = np.random.default_rng(seed)

        def get_weights(*shape):
            indices = rng.integers(len(weights), size=shape)
            return weights[indices] / np.prod(shape[:-1]) ** 0.5

        def arrange_axes(height, width, default):
            return tuple({"H": height, "W": width}.get(name, default) for name in layout)

        def sample_axis(length, size, dilation=1):
            low, high = rng.integers(0, size, 2).tolist()
            return low, max(high, (size - 1) * dilation + 1 - length - low)

        def apply_conv(x):
            channels = x.shape[channel_axis]
            groups = int(rng.choice([1, 1, 1, 2, channels]))
            features = channels if groups > 1 else 2 * int(rng.integers(2, 7))
            is_3x3 = rng.random() < 0.4
            sizes = [3, 3] if is_3x3 else rng.integers(1, 5, 2).tolist()
            strides, dilations = rng.integers(1, 2 if is_3x3 else 3, (2, 2)).tolist()
            lengths = (x.shape[layout.index(name)] for name in "HW")
            return lax.conv_general_dilated(
                x,
                get_weights(*sizes, channels // groups, features),
                strides,
                list(map(sample_axis, lengths, sizes, [1, 1] if min(x.shape) < 2 else dilations)),
                rhs_dilation=[1, 1] if min(x.shape) < 2 else dilations,
                dimension_numbers=(layout, "HWIO", layout),
                feature_group_count=groups,
            )

        def apply_pool(x):
            sizes = rng.integers(2, 4, 2).tolist()
            lengths = (x.shape[layout.index(name)] for name in "HW")
            padding = arrange_axes(*map(sample_axis, lengths, sizes), (0, 0))
            strides = arrange_axes(*rng.integers(1, 3, 2).tolist(), 1)
            initial, reducer = [(-np.inf, lax.max), (0.0, lax.add)][rng.integers(2)]
            return lax.reduce_window(x, initial, reducer, arrange_axes(*sizes, 1), strides, padding)

        def apply_norm(x):
            centered = x - x.mean(other_axes, keepdims=True)
            variance = x.var(other_axes, keepdims=True) + 0.1
            bias = get_weights(x.shape[channel_axis]).reshape(variance.shape)
            if rng.integers(2):
                return centered / jnp.sqrt(variance) + bias
            return centered * lax.rsqrt(variance) + bias

        def apply_gate(x):
            gate = x.max((layout.index("H"), layout.index("W")))
            return x * jax.nn.sigmoid(jnp.expand_dims(gate, sorted(map(layout.index, "HW"))))

        def apply_branches(x):
            y = jnp.concatenate([x, jax.nn.gelu(x)], channel_axis)
            y = jnp.pad(y, arrange_axes((1, 0), (0, 2), (0, 0)), constant_values=0.5)
            return lax.slice_in_dim(y, 1, None, axis=layout.index("W"))

        for _ in range(layer_count):
            x = apply_conv(x)
            layers = [apply_pool, apply_norm, apply_gate, apply_branches]
            x = layers[rng.integers(len(layers))](x)
            x = x + jax.nn.relu(x)
        return x

    shape = [{"N": 3, "H": 13, "W": 10, "C": 8}[name] for name in layout]
    return apply_network, sample_normal(*shape, seed=seed), sample_normal(499, seed=seed)

"""Example NNX networks. Tests import them, or pass this file to the command line."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import hopejax
import hopejax.nnx


class ConvNet(nnx.Module):
    """A network with a strided projection, batch norm and dropout, and no `train` parameter."""

    def __init__(self, classes, rate=0.2, *, rngs):
        self.dropout = nnx.Dropout(rate, rngs=rngs)
        self.first = hopejax.nnx.HopeConv(3, 6, 4, strides=2, rngs=rngs)
        self.norm = nnx.BatchNorm(6, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(6, 5, rngs=rngs), nnx.Linear(5, classes, rngs=rngs)])

    def __call__(self, images):
        x = nnx.relu(self.norm(self.first(self.dropout(images)))).mean((1, 2))
        return self.layers[1](nnx.tanh(self.layers[0](x)))


class Counter(nnx.Variable):
    """A custom Variable type."""


class _Block(nnx.Module):
    """A residual block with dropout, as the body of `nnx.scan`."""

    def __init__(self, rngs):
        self.linear = nnx.Linear(8, 8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)


class IrregularNet(nnx.Module):
    """A network with `nnx.scan`, shared and annotated bfloat16 weights, arrays and a counter."""

    kernel_axes = {"blocks": hopejax.KernelAxes(stack=0)}  # noqa: RUF012

    def __init__(self, classes, *, rngs):
        annotated_init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
        self.embed = nnx.Linear(
            48, 8, kernel_init=annotated_init, param_dtype=jnp.bfloat16, rngs=rngs
        )
        self.blocks = nnx.vmap(_Block)(rngs.split(2))
        self.shared = self.tied = nnx.Linear(8, 8, rngs=rngs)
        self.head = nnx.Linear(8, classes, rngs=rngs)
        self.calls = Counter(0)
        self.offsets = jax.random.normal(rngs(), (8,))
        self.order = np.arange(8)[::-1]
        self.gain = float(jnp.linspace(0, 1, 3)[1])

    def __call__(self, images, train):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        def apply_blocks(x, block):
            return x + block.dropout(block.linear(x), deterministic=not train)

        x = self.embed(images.reshape(images.shape[0], 48)) * self.gain + self.offsets
        x = apply_blocks(x, self.blocks)[:, self.order]
        x = nnx.remat(lambda layer, x: layer(x))(self.shared, x)
        if train:
            self.calls[...] += 1
        return self.head(self.tied(nnx.tanh(x)))

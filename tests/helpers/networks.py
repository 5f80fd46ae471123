"""Example custom networks. Tests import them, or pass this file to the command line."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import hopejax


class PlainNet(nn.Module):
    """An MLP without batch norm, dropout, projections or a `train` parameter."""

    classes: int

    @nn.compact
    def __call__(self, x):
        x = nn.tanh(nn.Dense(6)(x.reshape(x.shape[0], -1)))
        return nn.Dense(self.classes)(x)


class BatchNormNet(nn.Module):
    """An MLP with dropout, a projection and batch norm. Stored fixtures depend on its code."""

    classes: int
    activation: str = "relu"
    rate: float = 0.2

    @nn.compact
    def __call__(self, x, *, train):
        x = nn.Dropout(self.rate, deterministic=not train)(x.reshape(x.shape[0], -1))
        x = hopejax.HopeDense(8, 4, name="first")(x)
        x = getattr(nn, self.activation)(nn.BatchNorm(not train)(x))
        return nn.Dense(self.classes, name="head")(x)


class _AttentionBlock(nn.Module):
    """A residual attention block with stochastic depth, as the body of `nn.scan`."""

    training: bool

    @nn.compact
    def __call__(self, x, _):
        y = nn.MultiHeadAttention(2, name="attention")(x)
        if self.training:
            y *= jax.random.bernoulli(self.make_rng("drop_path"), 0.9, (len(x), 1, 1))
        return x + y, None


class IrregularNet(nn.Module):
    """A network with `nn.scan`, boxed bfloat16 weights, and custom collections and RNG streams."""

    classes: int
    kernel_axes = {  # noqa: RUF012
        "query": hopejax.KernelAxes(filters=(-2, -1), stack=0),
        "out": hopejax.KernelAxes(stack=0),
    }

    def setup(self):
        boxed_init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
        self.embed = nn.Dense(8, kernel_init=boxed_init, param_dtype=jnp.bfloat16)
        self.calls = self.variable("counters", "calls", jnp.zeros, (), jnp.int32)
        self.gain = self.variable("constants", "gain", jnp.ones, (), jnp.bfloat16)
        self.head = nn.Dense(self.classes, dtype=jnp.bfloat16)

    @nn.compact
    def __call__(self, x, training=False):
        x = self.embed(x.reshape(x.shape[0], x.shape[1], -1)) * self.gain.value
        split_rngs = {"params": True, "drop_path": True}
        stack = nn.scan(nn.remat(_AttentionBlock), {"params": 0}, split_rngs=split_rngs, length=2)
        x, _ = stack(training, name="layers")(x, None)
        self.sow("losses", "size", x.mean())
        if training and not self.is_initializing():
            self.calls.value += 1
        return self.head(x.mean(1))

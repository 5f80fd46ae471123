"""Networks of Flax's own layers, as a user would write them. torch_networks.py has their twins."""

import functools

import flax.linen as nn
import jax


def apply_conv_and_norm(
    x: jax.Array, train: bool, features: int, size: int = 3, stride: int = 1, groups: int = 1
) -> jax.Array:
    conv = nn.Conv(
        features, (size, size), stride, size // 2, feature_group_count=groups, use_bias=False
    )
    return nn.BatchNorm(not train)(conv(x))


class Vgg(nn.Module):
    classes: int
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for features in self.widths:
            x = nn.relu(apply_conv_and_norm(x, train, features))
            x = nn.relu(apply_conv_and_norm(x, train, features))
            x = nn.max_pool(x, (2, 2), (2, 2))
        return nn.Dense(self.classes)(x.mean((1, 2)))


class ResNet(nn.Module):
    classes: int
    widths: tuple[int, ...]
    depth: int
    has_imagenet_stem: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        apply_layer = functools.partial(apply_conv_and_norm, train=train)
        if self.has_imagenet_stem:
            x = nn.relu(apply_layer(x, features=self.widths[0], size=7, stride=2))
            x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        else:
            x = nn.relu(apply_layer(x, features=self.widths[0]))
        for features in self.widths:
            for _ in range(self.depth):
                stride = 1 if x.shape[-1] == features else 2
                y = nn.relu(apply_layer(x, features=features, stride=stride))
                y = apply_layer(y, features=features)
                if stride == 2:
                    x = apply_layer(x, features=features, size=1, stride=2)
                x = nn.relu(x + y)
        return nn.Dense(self.classes)(x.mean((1, 2)))


class MobileNet(nn.Module):
    classes: int
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.relu(apply_conv_and_norm(x, train, self.widths[0]))
        for features in self.widths[1:]:
            channels = x.shape[-1]
            stride = 2 if features > channels > self.widths[0] else 1
            x = nn.relu(apply_conv_and_norm(x, train, channels, stride=stride, groups=channels))
            x = nn.relu(apply_conv_and_norm(x, train, features, size=1))
        return nn.Dense(self.classes)(x.mean((1, 2)))


class Transformer(nn.Module):
    classes: int
    size: int
    depth: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.Conv(self.size, (4, 4), 4)(x).reshape(x.shape[0], -1, self.size)
        for _ in range(self.depth):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x))
            x += nn.Dense(self.size)(nn.relu(nn.Dense(4 * self.size)(nn.LayerNorm()(x))))
        return nn.Dense(self.classes)(x.mean(1))

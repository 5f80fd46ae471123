"""A vision transformer of ordinary Flax layers, which covers ViT, DeiT and DINOv2."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype

from hopejax.config.transformer import TransformerConfig
from hopejax.layers import HopeDense
from hopejax.models.resizing import compute_bicubic_matrix

MODULE_NAME = "transformer"  # Its name inside a `Network`.
INIT_STDDEV = 0.02

_initializer = nn.initializers.normal(INIT_STDDEV)


class _LayerScale(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return x * self.param("scale", nn.initializers.ones, x.shape[-1:])


def _apply_layer_norm(x: jax.Array, epsilon: float, name: str) -> jax.Array:
    # The one-pass variance is inaccurate for the outlier channels of pretrained networks.
    return nn.LayerNorm(epsilon, use_fast_variance=False, name=name)(x)


class _Block(nn.Module):
    """A pre-norm transformer block, with the attributes of `VisionTransformer`."""

    config: TransformerConfig
    ranks: tuple[tuple[str, int], ...]
    dtype: Dtype

    @nn.compact
    def __call__(self, x: jax.Array, num_outputs: int | None) -> jax.Array:
        """Computes the first `num_outputs` tokens after the block, or all if that is None."""
        config = self.config
        y = self._apply_dense(_apply_layer_norm(x, config.epsilon, "attention_norm"), "qkv")
        head_shape = (*x.shape[:2], config.heads, config.features // config.heads)
        query, key, value = (part.reshape(head_shape) for part in jnp.split(y, 3, -1))
        x = x[:, :num_outputs]
        y = nn.dot_product_attention(query[:, :num_outputs], key, value).reshape(x.shape)
        y = self._apply_dense(y, "attention_output")
        x += _LayerScale(name="attention_scale")(y) if config.layer_scale else y

        y = self._apply_dense(_apply_layer_norm(x, config.epsilon, "mlp_norm"), "mlp_hidden")
        if config.activation == "swiglu":
            gate, y = jnp.split(y, 2, -1)
            y *= nn.silu(gate)
        else:
            y = nn.gelu(y, approximate=config.activation == "gelu_tanh")
        y = self._apply_dense(y, "mlp_output")
        return x + (_LayerScale(name="mlp_scale")(y) if config.layer_scale else y)

    @nn.nowrap
    def _apply_dense(self, x: jax.Array, name: str) -> jax.Array:
        path = f"{self.name}/{name}"
        _, features = self.config.kernel_shapes[path]
        rank = dict(self.ranks).get(path)
        if rank:
            return HopeDense(features, rank, dtype=self.dtype, name=name)(x)
        return nn.Dense(features, dtype=self.dtype, kernel_init=_initializer, name=name)(x)


class VisionTransformer(nn.Module):
    """A Linen module that maps normalized images (N, H, W, C) to pooled float32 features.

    It accepts any image size from `config.patch_size`, and ignores incomplete patches.

    Attributes:
        config: The architecture.
        ranks: Pairs of the path and the rank of each factorized dense layer. With the `ranks` of a
            result of `factorize_model`, this module accepts that result's variables.
        dtype: Dtype of the matrix products. The residual stream is always float32.

    Examples:
        >>> config = TransformerConfig(patch_size=4, features=8, depth=1, heads=2, mlp_features=16)
        >>> images = jnp.ones((4, 8, 8, 3))
        >>> init_fn = VisionTransformer(config).init_with_output
        >>> features, variables = jax.eval_shape(init_fn, jax.random.key(0), images)
        >>> features.shape, variables["params"]["block_0"]["qkv"]["kernel"].shape
        ((4, 8), (8, 24))
    """

    config: TransformerConfig
    ranks: tuple[tuple[str, int], ...] = ()
    dtype: Dtype = jnp.float32

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        """Computes the features (N, `config.output_features`) of `images`."""
        config = self.config
        x = self._embed_images(images)
        for index in range(config.depth):
            num_outputs = config.num_pooled_tokens if index == config.depth - 1 else None
            x = _Block(config, self.ranks, self.dtype, name=f"block_{index}")(x, num_outputs)
        if config.pooling == "mean":  # timm normalizes after the pooling.
            return _apply_layer_norm(x[:, config.tokens :].mean(1), config.epsilon, "norm")
        x = _apply_layer_norm(x, config.epsilon, "norm")
        if config.pooling == "token":
            return x[:, 0]
        second = x[:, 1] if config.pooling == "two_tokens" else x[:, config.tokens :].mean(1)
        return jnp.concatenate([x[:, 0], second], -1)

    @nn.nowrap
    def _embed_images(self, images: jax.Array) -> jax.Array:
        """Returns the learned tokens, followed by one token for each patch of `images`."""
        config = self.config
        window = (config.patch_size, config.patch_size)
        patches = nn.Conv(
            config.features,
            kernel_size=window,
            strides=window,
            padding="VALID",
            dtype=self.dtype,
            kernel_init=_initializer,
            name="patch_embedding",
        )(images)
        batch_size, rows, columns, features = patches.shape
        grid_shape = (config.grid_size, config.grid_size)
        positions = self.param("position_embedding", _initializer, (*grid_shape, features))
        if (rows, columns) != grid_shape:
            row_matrix = compute_bicubic_matrix(config.grid_size, rows, config.antialias)
            column_matrix = compute_bicubic_matrix(config.grid_size, columns, config.antialias)
            positions = jnp.einsum("ri,ijd->rjd", row_matrix, positions)
            positions = jnp.einsum("cj,rjd->rcd", column_matrix, positions)
        x = (patches + positions).reshape(batch_size, rows * columns, features)
        tokens = self.param("tokens", _initializer, (config.tokens, features))
        return jnp.concatenate([jnp.broadcast_to(tokens, (batch_size, *tokens.shape)), x], 1)

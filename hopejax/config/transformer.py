"""The architecture of a vision transformer, and its string form in `config.transformer`."""

from typing import Any, NamedTuple

from hopejax.errors import HopejaxError
from hopejax.variants import split_entries

# The dense layers of each block, in execution order.
_DENSE_LAYERS = ("qkv", "attention_output", "mlp_hidden", "mlp_output")
_CHOICES = {
    "activation": ("gelu", "gelu_tanh", "swiglu"),
    "pooling": ("token", "mean", "two_tokens", "token_and_mean"),
    "layer_scale": ("true", "false"),
    "antialias": ("true", "false"),
}
_MAX_SIZE = 16384
_MAX_VALUES = {"depth": 128, "epsilon": 1}


class TransformerConfig(NamedTuple):
    """Describes a vision transformer. The defaults are ViT-B/16.

    Attributes:
        patch_size: Height and width of a patch, in pixels.
        features: Number of channels of each token.
        depth: Number of blocks.
        heads: Number of attention heads.
        mlp_features: Number of hidden units of each block's MLP.
        activation: "gelu", its approximation "gelu_tanh", or the gated "swiglu".
        layer_scale: Whether each residual branch ends in a learned per-channel scale.
        epsilon: Epsilon of the layer norms.
        tokens: Number of learned tokens: the class token, then distillation or register tokens.
        grid_size: Height and width of the position embedding, in patches.
        antialias: Whether to antialias when the position embedding is resized for the input.
        pooling: The output is the class "token", the "mean" of the patches, or the concatenation
            of the first "two_tokens" or of the "token_and_mean".
    """

    patch_size: int = 16
    features: int = 768
    depth: int = 12
    heads: int = 12
    mlp_features: int = 3072
    activation: str = "gelu"
    layer_scale: bool = False
    epsilon: float = 1e-6
    tokens: int = 1
    grid_size: int = 14
    antialias: bool = True
    pooling: str = "token"

    @property
    def output_features(self) -> int:
        """The number of pooled features of an image."""
        return self.features if self.pooling in ("token", "mean") else 2 * self.features

    @property
    def num_pooled_tokens(self) -> int | None:
        """The number of leading tokens that the pooling reads, or None if it reads the patches."""
        return {"token": 1, "two_tokens": 2}.get(self.pooling)

    @property
    def kernel_shapes(self) -> dict[str, tuple[int, int]]:
        """The kernel shape of each dense layer of the blocks, by path, in execution order."""
        gate_factor = 2 if self.activation == "swiglu" else 1
        shapes = [
            (self.features, 3 * self.features),
            (self.features, self.features),
            (self.features, gate_factor * self.mlp_features),
            (self.mlp_features, self.features),
        ]
        return {
            f"block_{index}/{name}": shape
            for index in range(self.depth)
            for name, shape in zip(_DENSE_LAYERS, shapes, strict=True)
        }


def parse_transformer(text: str) -> TransformerConfig:
    """Parses `text`, such as "features:384+heads:6". Omitted keys have their defaults.

    Raises:
        HopejaxError: If a key is unknown or repeated, or a value is invalid.
    """
    values: dict[str, Any] = {}
    for entry in split_entries(text):
        key, _, value = entry.partition(":")
        if key not in TransformerConfig._fields or key in values:
            raise HopejaxError(
                "config.transformer must be KEY:VALUE pairs with distinct keys among "
                f"{', '.join(TransformerConfig._fields)}, got {entry!r} in {text!r}."
            )
        values[key] = _parse_value(key, value)
    config = TransformerConfig(**values)
    if config.features % config.heads:
        raise _create_value_error("heads", f"a divisor of features={config.features}", config.heads)
    if config.pooling == "two_tokens" and config.tokens < 2:
        raise _create_value_error("tokens", ">= 2 for pooling:two_tokens", config.tokens)
    return config


def format_transformer(config: TransformerConfig) -> str:
    """Formats the non-default values of `config` as KEY:VALUE pairs, for `parse_transformer`."""
    defaults = TransformerConfig._field_defaults
    items = config._asdict().items()
    return "+".join(f"{key}:{value}" for key, value in items if value != defaults[key]).lower()


def _parse_value(key: str, text: str) -> Any:
    value_type = type(TransformerConfig._field_defaults[key])
    if key in _CHOICES:
        if text not in _CHOICES[key]:
            raise _create_value_error(key, f"one of {', '.join(_CHOICES[key])}", text)
        return text == "true" if value_type is bool else text
    maximum = _MAX_VALUES.get(key, _MAX_SIZE)
    try:
        value = value_type(text)
    except ValueError:
        value = 0
    if not 0 < value <= maximum:
        noun = "an integer" if value_type is int else "a number"
        raise _create_value_error(key, f"{noun} in (0, {maximum}]", text)
    return value


def _create_value_error(key: str, expected: str, value: Any) -> HopejaxError:
    return HopejaxError(f"{key} in config.transformer must be {expected}, got {value!r}.")

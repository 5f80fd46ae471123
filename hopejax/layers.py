"""HOPE's layers for Flax Linen."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer, PaddingLike, PrecisionLike

from hopejax.core.geometry import (
    AxisSizes,
    get_layer_geometry,
    normalize_kernel_size,
    resolve_model_options,
    validate_channel_count,
)
from hopejax.core.masks import PROJECTION_KERNEL
from hopejax.ops.linear import (
    apply_layer_kernel,
    compute_kernel_shape,
    get_input_channels,
    validate_no_bias,
)


class _ConvBase(nn.Module):
    """Implements the convolution of `Projection` and `ModelLayer`."""

    features: int
    kernel_size: int | Sequence[int] = (3, 3)
    strides: AxisSizes = 1
    padding: PaddingLike = "SAME"
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    kernel_init: Initializer = nn.initializers.lecun_normal()
    input_dilation: AxisSizes = 1
    kernel_dilation: AxisSizes = 1
    feature_group_count: int = 1
    precision: PrecisionLike = None

    @nn.nowrap
    def _create_kernel(self, name: str, input_shape: Sequence[int]) -> jax.Array:
        window = normalize_kernel_size(self.kernel_size)
        in_features = get_input_channels(input_shape, window)
        shape = compute_kernel_shape(window, in_features, self.features, self.feature_group_count)
        return self.param(name, self.kernel_init, shape, self.param_dtype)

    @nn.nowrap
    def _apply_kernel(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return apply_layer_kernel(self, x, kernel)


class Projection(_ConvBase):
    """Applies a bias-free convolution or dense layer, whose kernel `hope` selects by default.

    Maps (batch..., spatial..., C) to (batch..., spatial..., features). Its only parameter,
    `projection_kernel`, has shape (*kernel_size, C / feature_group_count, features). The layer does
    not constrain the kernel itself; `hope` or `stiefel` does.

    Attributes:
        features: Number of filters, M.
        kernel_size: Window size, with one entry for each spatial axis. As in Flax, an integer gives
            a 1-D convolution. `()` gives a dense layer.
        strides: An integer, or one for each spatial axis.
        padding: "SAME", "VALID", "CIRCULAR", "REFLECT", "CAUSAL", an integer, or an integer or a
            (low, high) pair for each spatial axis.
        dtype: Dtype of the computation. By default, inferred from the input and the parameters.
        param_dtype: Dtype of the parameters.
        kernel_init: Initializer of the kernel.
        input_dilation: Dilation of the input: an integer, or one for each spatial axis.
        kernel_dilation: Dilation of the kernel, in the same form.
        feature_group_count: Number of groups, G. It is not visible in this layer's parameters, so
            pass `axes=KernelAxes(groups=G)` to `hope` or `stiefel`.
        precision: Precision of the products, as in `jax.lax`.
        use_bias: Must be False.

    Raises:
        ValueError: When called, if an argument is invalid or does not match the input's shape.

    Examples:
        >>> import hopejax
        >>> import jax
        >>> import jax.numpy as jnp
        >>> layer = hopejax.Projection(features=4, strides=2)
        >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((1, 16, 16, 3)))
        >>> y.shape
        (1, 8, 8, 4)
        >>> variables["params"]["projection_kernel"].shape
        (3, 3, 3, 4)
    """

    use_bias: bool = False

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps `x` (batch..., spatial..., C) to (batch..., spatial..., features)."""
        return self._apply_kernel(x, self.get_kernel(x.shape))

    @nn.compact
    def get_kernel(self, input_shape: Sequence[int]) -> jax.Array:
        """Returns `projection_kernel` for inputs of `input_shape`, creating it during `init`."""
        validate_no_bias(self.use_bias)
        return self._create_kernel(PROJECTION_KERNEL, input_shape)


class ModelLayer(_ConvBase):
    """Applies the convolution after a `Projection`, with the parameters `kernel` and `bias`."""

    use_bias: bool = True
    bias_init: Initializer = nn.initializers.zeros

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps `x` (batch..., spatial..., M) to (batch..., spatial..., features)."""
        y = self._apply_kernel(x, self._create_kernel("kernel", x.shape))
        return y + self._create_bias().astype(y.dtype) if self.use_bias else y

    @nn.nowrap
    def _create_bias(self) -> jax.Array:
        return self.param("bias", self.bias_init, (self.features,), self.param_dtype)


class HopeConv(nn.Module):
    """Applies a convolution factored into a bias-free `Projection` and a second convolution.

    With the projection's kernel U, and the kernel W and bias b of the second (model) layer:

        y = conv(conv(x, U), W) + b

    The projection has the geometry that Flax's `Conv` has with the same arguments, and by default
    the model layer preserves the spatial shape, so the output shape equals that of `Conv`. No
    normalization or activation is applied. The parameters are `projection/projection_kernel`,
    `model/kernel` and `model/bias`.

    Attributes:
        features: Number of output channels.
        projection_features: Number of channels that the projection outputs, M.
        kernel_size: Window size of the projection, with one entry for each spatial axis. As in
            Flax, an integer gives a 1-D convolution.
        strides: Strides of the projection: an integer, or one for each spatial axis.
        use_bias: Whether the model layer adds a bias.
        dtype: Dtype of the computation. By default, inferred from the input and the parameters.
        param_dtype: Dtype of the parameters.
        kernel_init: Initializer of both kernels.
        model_kernel_size: Window size of the model layer. Defaults to `kernel_size`.
        model_strides: Strides of the model layer.
        padding: Padding of the projection, in any form that `Projection` accepts.
        input_dilation: Dilation of the projection's input.
        kernel_dilation: Dilation of the projection's kernel.
        feature_group_count: Number of groups of both layers. It must divide their channel counts.
        precision: Precision of the products, as in `jax.lax`.
        bias_init: Initializer of the bias.
        model_padding: Padding of the model layer. Defaults to `padding` if that is "CIRCULAR",
            "REFLECT" or "CAUSAL", and otherwise to "SAME".
        model_input_dilation: Dilation of the model layer's input.
        model_kernel_dilation: Dilation of the model layer's kernel.

    Raises:
        ValueError: When called, if an argument is invalid or does not match the input's shape.

    Examples:
        >>> import hopejax
        >>> import jax
        >>> import jax.numpy as jnp
        >>> layer = hopejax.HopeConv(features=8, projection_features=4, model_kernel_size=(1, 1))
        >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((1, 16, 16, 3)))
        >>> y.shape
        (1, 16, 16, 8)
        >>> variables["params"]["model"]["kernel"].shape
        (1, 1, 4, 8)
    """

    features: int
    projection_features: int
    kernel_size: int | Sequence[int] = (3, 3)
    strides: AxisSizes = 1
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    kernel_init: Initializer = nn.initializers.lecun_normal()
    model_kernel_size: int | Sequence[int] | None = None
    model_strides: AxisSizes = 1
    padding: PaddingLike = "SAME"
    input_dilation: AxisSizes = 1
    kernel_dilation: AxisSizes = 1
    feature_group_count: int = 1
    precision: PrecisionLike = None
    bias_init: Initializer = nn.initializers.zeros
    model_padding: PaddingLike | None = None
    model_input_dilation: AxisSizes = 1
    model_kernel_dilation: AxisSizes = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps `x` (batch..., spatial..., C) to (batch..., spatial..., features)."""
        projection_options = {
            "kernel_size": self.kernel_size,
            **get_layer_geometry(self)._asdict(),
        }
        model_options = get_model_options(self)
        return _apply_hope_layer(self, x, projection_options, model_options)


class HopeDense(nn.Module):
    """Applies a dense layer factored into a bias-free `Projection` and a second dense layer.

    With the projection's kernel U, and the kernel W and bias b of the second (model) layer:

        y = x U W + b

    Maps (..., C) to (..., features), without an activation. The parameters are
    `projection/projection_kernel`, `model/kernel` and `model/bias`.

    Attributes:
        features: Number of output features.
        projection_features: Number of features that the projection outputs, M.
        use_bias: Whether the model layer adds a bias.
        dtype: Dtype of the computation. By default, inferred from the input and the parameters.
        param_dtype: Dtype of the parameters.
        kernel_init: Initializer of both kernels.
        precision: Precision of the products, as in `jax.lax`.
        bias_init: Initializer of the bias.

    Raises:
        ValueError: When called, if the input is a scalar.

    Examples:
        >>> import hopejax
        >>> import jax
        >>> import jax.numpy as jnp
        >>> layer = hopejax.HopeDense(features=10, projection_features=4)
        >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((2, 16)))
        >>> y.shape
        (2, 10)
    """

    features: int
    projection_features: int
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    kernel_init: Initializer = nn.initializers.lecun_normal()
    precision: PrecisionLike = None
    bias_init: Initializer = nn.initializers.zeros

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps `x` (..., C) to (..., features)."""
        return _apply_hope_layer(self, x, {"kernel_size": ()}, {"kernel_size": ()})


def get_model_options(layer: HopeConv) -> dict[str, Any]:
    """Returns the `kernel_size` and the geometry of the model layer of `layer`, by keyword."""
    return resolve_model_options(
        layer.kernel_size,
        layer.padding,
        layer.feature_group_count,
        model_kernel_size=layer.model_kernel_size,
        model_strides=layer.model_strides,
        model_padding=layer.model_padding,
        model_input_dilation=layer.model_input_dilation,
        model_kernel_dilation=layer.model_kernel_dilation,
    )


def _apply_hope_layer(
    layer: HopeConv | HopeDense,
    x: jax.Array,
    projection_options: dict[str, Any],
    model_options: dict[str, Any],
) -> jax.Array:
    """Creates the `projection` and `model` submodules of `layer`, and applies them to `x`.

    `projection_options` and `model_options` hold the `kernel_size` and geometry of each submodule.
    """
    group_count = projection_options.get("feature_group_count", 1)
    validate_channel_count("projection_features", layer.projection_features, group_count)
    options: dict[str, Any] = {
        "dtype": layer.dtype,
        "param_dtype": layer.param_dtype,
        "kernel_init": layer.kernel_init,
        "precision": layer.precision,
    }
    projection = Projection(
        layer.projection_features, name="projection", **projection_options, **options
    )
    model = ModelLayer(
        layer.features,
        use_bias=layer.use_bias,
        bias_init=layer.bias_init,
        name="model",
        **model_options,
        **options,
    )
    return model(projection(x))

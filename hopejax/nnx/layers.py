"""HOPE's layers for Flax NNX, with the same parameter paths and shapes as the Linen layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer, PaddingLike, PrecisionLike

from hopejax.core.geometry import (
    AxisSizes,
    ConvGeometry,
    create_geometry,
    normalize_kernel_size,
    resolve_model_options,
    validate_channel_count,
)
from hopejax.ops.linear import apply_layer_kernel, compute_kernel_shape, validate_no_bias

__all__ = ["HopeConv", "HopeDense", "ModelLayer", "Projection"]

_KERNEL_INIT = nnx.initializers.lecun_normal()


def _resolve_out_features(features: int | None, out_features: int | None) -> int:
    if features is None and out_features is not None:
        return out_features
    if out_features is None and features is not None:
        return features
    raise TypeError(
        f"Exactly one of features and out_features must be given, got features={features!r} and "
        f"out_features={out_features!r}."
    )


class _ConvBase(nnx.Module):
    """Stores the options of `Projection` and `ModelLayer` under `nnx.Conv`'s attribute names."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        window: tuple[int, ...],
        geometry: ConvGeometry,
        dtype: Dtype | None,
        param_dtype: Dtype,
        precision: PrecisionLike,
    ) -> None:
        self.in_features = in_features
        self.out_features = out_features
        self.kernel_size = window
        self.kernel_shape = compute_kernel_shape(
            window, in_features, out_features, geometry.feature_group_count
        )
        self.strides = geometry.strides
        self.padding = geometry.padding
        self.input_dilation = geometry.input_dilation
        self.kernel_dilation = geometry.kernel_dilation
        self.feature_group_count = geometry.feature_group_count
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.precision = precision

    def _create_kernel(
        self, kernel_init: Initializer, metadata: Mapping[str, Any] | None, rngs: nnx.Rngs
    ) -> nnx.Param:
        kernel = kernel_init(rngs.params(), self.kernel_shape, self.param_dtype)
        return nnx.Param(kernel, **(metadata or {}))


class Projection(_ConvBase):
    """Applies a bias-free convolution or dense layer, whose kernel `hope` selects by default.

    Maps (batch..., spatial..., in_features) to (batch..., spatial..., features). Its only
    parameter, `projection_kernel`, has shape (*kernel_size, in_features / feature_group_count,
    features). The layer does not constrain the kernel itself; `hopejax.hope` or `hopejax.stiefel`
    does.

    Args:
        in_features: Number of input channels.
        features: Number of filters, M.
        kernel_size: Window size, with one entry for each spatial axis. As in Flax, an integer gives
            a 1-D convolution. `()` gives a dense layer.
        strides: An integer, or one for each spatial axis.
        padding: "SAME", "VALID", "CIRCULAR", "REFLECT", "CAUSAL", an integer, or an integer or a
            (low, high) pair for each spatial axis.
        out_features: NNX's name for `features`. Pass exactly one of the two.
        dtype: Dtype of the computation. By default, inferred from the input and the parameters.
        param_dtype: Dtype of the parameters.
        kernel_init: Initializer of the kernel.
        kernel_metadata: Metadata of the kernel, such as the sharding.
        input_dilation: Dilation of the input: an integer, or one for each spatial axis.
        kernel_dilation: Dilation of the kernel, in the same form.
        feature_group_count: Number of groups, G. It is not visible in this layer's parameters, so
            pass `axes=KernelAxes(groups=G)` to `hope` or `stiefel`.
        precision: Precision of the products, as in `jax.lax`.
        use_bias: Must be False.
        rngs: Random number streams, of which `params` initializes the kernel.

    Raises:
        TypeError: Unless exactly one of `features` and `out_features` is given.
        ValueError: If an argument is invalid. When called, if the input has too few axes or the
            wrong number of channels.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from hopejax.nnx import Projection
        >>> layer = Projection(3, 4, strides=2, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 16, 16, 3))).shape
        (1, 8, 8, 4)
    """

    def __init__(
        self,
        in_features: int,
        features: int | None = None,
        kernel_size: int | Sequence[int] = (3, 3),
        strides: AxisSizes = 1,
        padding: PaddingLike = "SAME",
        *,
        out_features: int | None = None,
        input_dilation: AxisSizes = 1,
        kernel_dilation: AxisSizes = 1,
        feature_group_count: int = 1,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Initializer = _KERNEL_INIT,
        kernel_metadata: Mapping[str, Any] | None = None,
        use_bias: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        validate_no_bias(use_bias)
        out_features = _resolve_out_features(features, out_features)
        window = normalize_kernel_size(kernel_size)
        geometry = create_geometry(
            len(window), strides, padding, input_dilation, kernel_dilation, feature_group_count
        )
        super().__init__(in_features, out_features, window, geometry, dtype, param_dtype, precision)
        self.projection_kernel = self._create_kernel(kernel_init, kernel_metadata, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps `x` (batch..., spatial..., in_features) to (batch..., spatial..., features)."""
        return apply_layer_kernel(self, x, self.projection_kernel[...])


class ModelLayer(_ConvBase):
    """Applies the convolution or dense layer after a `Projection`.

    It is equivalent to `nnx.Conv`, and has the same parameters, `kernel` and `bias`.

    Args:
        in_features: Number of input channels, M.
        out_features: Number of output channels.
        kernel_size: Window size, with one entry for each spatial axis. As in Flax, an integer gives
            a 1-D convolution. `()` gives a dense layer.
        strides: An integer, or one for each spatial axis.
        padding: Padding, in any form that `Projection` accepts.
        input_dilation: Dilation of the input: an integer, or one for each spatial axis.
        kernel_dilation: Dilation of the kernel, in the same form.
        feature_group_count: Number of groups.
        dtype: Dtype of the computation. By default, inferred from the input and the parameters.
        param_dtype: Dtype of the parameters.
        precision: Precision of the products, as in `jax.lax`.
        kernel_init: Initializer of the kernel.
        kernel_metadata: Metadata of the kernel, such as the sharding.
        use_bias: Whether to add a bias.
        bias_init: Initializer of the bias.
        bias_metadata: Metadata of the bias.
        rngs: Random number streams, of which `params` initializes the parameters.

    Raises:
        ValueError: If an argument is invalid. When called, if the input has too few axes or the
            wrong number of channels.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from hopejax.nnx import ModelLayer
        >>> layer = ModelLayer(4, 8, kernel_size=(), rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 4))).shape
        (2, 8)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int] = (3, 3),
        strides: AxisSizes = 1,
        padding: PaddingLike = "SAME",
        *,
        input_dilation: AxisSizes = 1,
        kernel_dilation: AxisSizes = 1,
        feature_group_count: int = 1,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Initializer = _KERNEL_INIT,
        kernel_metadata: Mapping[str, Any] | None = None,
        use_bias: bool = True,
        bias_init: Initializer = nnx.initializers.zeros,
        bias_metadata: Mapping[str, Any] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        window = normalize_kernel_size(kernel_size)
        geometry = create_geometry(
            len(window), strides, padding, input_dilation, kernel_dilation, feature_group_count
        )
        super().__init__(in_features, out_features, window, geometry, dtype, param_dtype, precision)
        self.kernel = self._create_kernel(kernel_init, kernel_metadata, rngs)
        self.use_bias = use_bias
        self.bias: nnx.Param | None = nnx.data(None)
        if use_bias:
            # A zero bias draws no key, so that it does not change the later layers' weights.
            key: Any = None if bias_init is nnx.initializers.zeros else rngs.params()
            bias = bias_init(key, (out_features,), param_dtype)
            self.bias = nnx.Param(bias, **(bias_metadata or {}))

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps `x` (batch..., spatial..., in_features) to (batch..., spatial..., out_features)."""
        y = apply_layer_kernel(self, x, self.kernel[...])
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class HopeConv(nnx.Module):
    """Applies a convolution factored into a bias-free `Projection` and a second convolution.

    With the projection's kernel U, and the kernel W and bias b of the second (model) layer:

        y = conv(conv(x, U), W) + b

    The projection has the geometry that Flax's `Conv` has with the same arguments, and by default
    the model layer preserves the spatial shape, so the output shape equals that of `Conv`. No
    normalization or activation is applied. The parameters are `projection/projection_kernel`,
    `model/kernel` and `model/bias`.

    Args:
        in_features: Number of input channels.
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
        out_features: NNX's name for `features`. Pass exactly one of the two.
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
        kernel_metadata: Metadata of both kernels, such as the sharding.
        bias_metadata: Metadata of the bias.
        rngs: Random number streams, of which `params` initializes the kernels.

    Raises:
        TypeError: Unless exactly one of `features` and `out_features` is given.
        ValueError: If an argument is invalid. When called, if the input has too few axes or the
            wrong number of channels.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from hopejax.nnx import HopeConv
        >>> layer = HopeConv(3, 8, 4, model_kernel_size=(1, 1), rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 16, 16, 3))).shape
        (1, 16, 16, 8)
    """

    def __init__(
        self,
        in_features: int,
        features: int | None = None,
        projection_features: int | None = None,
        kernel_size: int | Sequence[int] = (3, 3),
        strides: AxisSizes = 1,
        *,
        out_features: int | None = None,
        padding: PaddingLike = "SAME",
        input_dilation: AxisSizes = 1,
        kernel_dilation: AxisSizes = 1,
        feature_group_count: int = 1,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Initializer = _KERNEL_INIT,
        kernel_metadata: Mapping[str, Any] | None = None,
        use_bias: bool = True,
        bias_init: Initializer = nnx.initializers.zeros,
        bias_metadata: Mapping[str, Any] | None = None,
        model_kernel_size: int | Sequence[int] | None = None,
        model_strides: AxisSizes = 1,
        model_padding: PaddingLike | None = None,
        model_input_dilation: AxisSizes = 1,
        model_kernel_dilation: AxisSizes = 1,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features = in_features
        self.out_features = _resolve_out_features(features, out_features)
        self.projection_features = validate_channel_count(
            "projection_features", projection_features, feature_group_count
        )
        model_options = resolve_model_options(
            kernel_size,
            padding,
            feature_group_count,
            model_kernel_size=model_kernel_size,
            model_strides=model_strides,
            model_padding=model_padding,
            model_input_dilation=model_input_dilation,
            model_kernel_dilation=model_kernel_dilation,
        )
        options: dict[str, Any] = {
            "dtype": dtype,
            "param_dtype": param_dtype,
            "precision": precision,
            "kernel_init": kernel_init,
            "kernel_metadata": kernel_metadata,
            "rngs": rngs,
        }
        self.projection = Projection(
            in_features,
            self.projection_features,
            kernel_size,
            strides,
            padding,
            input_dilation=input_dilation,
            kernel_dilation=kernel_dilation,
            feature_group_count=feature_group_count,
            **options,
        )
        self.model = ModelLayer(
            self.projection_features,
            self.out_features,
            use_bias=use_bias,
            bias_init=bias_init,
            bias_metadata=bias_metadata,
            **model_options,
            **options,
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps `x` (batch..., spatial..., in_features) to (batch..., spatial..., features)."""
        return self.model(self.projection(x))


class HopeDense(HopeConv):
    """Applies a dense layer factored into a bias-free `Projection` and a second dense layer.

    With the projection's kernel U, and the kernel W and bias b of the second (model) layer:

        y = x U W + b

    Maps (..., in_features) to (..., features), without an activation. The parameters are
    `projection/projection_kernel`, `model/kernel` and `model/bias`.

    Args:
        in_features: Number of input features.
        features: Number of output features.
        projection_features: Number of features that the projection outputs, M.
        use_bias: Whether the model layer adds a bias.
        dtype: Dtype of the computation. By default, inferred from the input and the parameters.
        param_dtype: Dtype of the parameters.
        kernel_init: Initializer of both kernels.
        out_features: NNX's name for `features`. Pass exactly one of the two.
        precision: Precision of the products, as in `jax.lax`.
        bias_init: Initializer of the bias.
        kernel_metadata: Metadata of both kernels, such as the sharding.
        bias_metadata: Metadata of the bias.
        rngs: Random number streams, of which `params` initializes the kernels.

    Raises:
        TypeError: Unless exactly one of `features` and `out_features` is given.
        ValueError: If an argument is invalid. When called, if the input has too few axes or the
            wrong number of channels.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from hopejax.nnx import HopeDense
        >>> layer = HopeDense(16, 10, projection_features=4, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 16))).shape
        (2, 10)
    """

    def __init__(
        self,
        in_features: int,
        features: int | None = None,
        projection_features: int | None = None,
        *,
        out_features: int | None = None,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Initializer = _KERNEL_INIT,
        kernel_metadata: Mapping[str, Any] | None = None,
        use_bias: bool = True,
        bias_init: Initializer = nnx.initializers.zeros,
        bias_metadata: Mapping[str, Any] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            in_features,
            features,
            projection_features,
            kernel_size=(),
            out_features=out_features,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=precision,
            kernel_init=kernel_init,
            kernel_metadata=kernel_metadata,
            use_bias=use_bias,
            bias_init=bias_init,
            bias_metadata=bias_metadata,
            rngs=rngs,
        )

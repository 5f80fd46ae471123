"""The shapes of a layer's kernel and of its two factors, and the conversions between them."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from hopejax.core.biases import Shape, format_projection_name

SEPARABLE = "separable"
_AXIS_LABELS = "abcdefhijlnopqrstuvwxyz"  # `g` labels the groups, and `m` the rank.

# A rank, or the pair `(rank, "separable")`.
type Rank = int | Sequence[int | str]


class UnsupportedLayerError(Exception):
    """Raised for a layer that cannot be factorized. The message is the reason."""


@dataclasses.dataclass(frozen=True)
class KernelLayout:
    """Describes a kernel of shape (*stack_shape, *input_shape, *output_shape).

    Attributes:
        stack_shape: Axes that index separate layers, as added by `scan` and `vmap`.
        input_shape: Axes of one filter, which include a convolution's window.
        output_shape: Axes that index the filters.
        groups: The `feature_group_count` of a convolution.
        is_separable: Whether it is the kernel of an ungrouped convolution with two spatial axes.
    """

    stack_shape: Shape
    input_shape: Shape
    output_shape: Shape
    groups: int = 1
    is_separable: bool = False

    @property
    def layer_shape(self) -> Shape:
        """Shape of the kernel of one layer of the stack."""
        return self.input_shape + self.output_shape

    @property
    def layer_count(self) -> int:
        """Number of layers in the stack."""
        return math.prod(self.stack_shape)

    def add_stack_axes(self, kernel_shape: Shape) -> "KernelLayout":
        """Returns a copy whose `stack_shape` is the part of `kernel_shape` before `layer_shape`.

        Raises:
            UnsupportedLayerError: If `kernel_shape` does not end in `layer_shape`.
        """
        layer_ndim = len(self.layer_shape)
        if kernel_shape[-layer_ndim:] != self.layer_shape:
            raise UnsupportedLayerError(
                f"its kernel shape must end in the single-layer shape {self.layer_shape}, got "
                f"{kernel_shape}"
            )
        return dataclasses.replace(self, stack_shape=kernel_shape[:-layer_ndim])


@dataclasses.dataclass(frozen=True)
class Factorization:
    """Describes how a kernel is split into a projection and a model layer.

    The projection's kernel is (*stack, [groups], *inputs, rank), and the model layer's is
    (*stack, 1..., rank, *outputs). For a single ungrouped convolution or dense layer, these are the
    shapes of a `HopeConv` or `HopeDense`.

    Attributes:
        layout: Layout of the original kernel.
        rank: Number of filters of the projection, in each group of each layer.
        separable: Whether an S x T window is split into S x 1 and 1 x T.
    """

    layout: KernelLayout
    rank: int = 1
    separable: bool = False

    @property
    def rank_spec(self) -> Rank:
        """The value of the `rank` argument that reproduces this factorization."""
        return (self.rank, SEPARABLE) if self.separable else self.rank

    @property
    def projection_name(self) -> str:
        """Module name of the projection: "projection_stackN" with N stack or group axes.

        It is "projection" if there are none. `hope` parses N from this name.
        """
        return format_projection_name(len(self.layout.stack_shape) + (self.layout.groups > 1))

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """Shape of the matrix that is factorized for each group of each layer."""
        num_columns = self.layout.input_shape[1] if self.separable else 1
        input_size = math.prod(self.layout.input_shape) // num_columns
        return input_size, num_columns * math.prod(self.layout.output_shape) // self.layout.groups

    @property
    def full_rank(self) -> int:
        """The smallest rank at which the factorization is exact for any kernel."""
        return min(self.matrix_shape)

    def _arrange_axes(
        self, values: Sequence[Any], stack_ndim: int, new_values: tuple[Any, Any, Any]
    ) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Maps the per-axis `values` of a kernel, such as sizes, to the axes of its factors.

        The first `stack_ndim` values belong to stack axes. `new_values` holds the values for the
        axes that only the factors have: a window axis of size 1, the group axis and the rank axis.
        Returns one tuple for the projection and one for the model layer.
        """
        unit, group, rank = new_values
        output_start = stack_ndim + len(self.layout.input_shape)
        stack = values[:stack_ndim]
        inputs = list(values[stack_ndim:output_start])
        window = [unit] * (len(inputs) - 1)
        if self.separable:
            window[1] = inputs[1]
            inputs[1] = unit
        groups = [group] if self.layout.groups > 1 else []
        return (*stack, *groups, *inputs, rank), (*stack, *window, rank, *values[output_start:])

    def compute_factor_shapes(self) -> tuple[Shape, Shape]:
        """Computes the kernel shapes of the projection and the model layer."""
        layout = self.layout
        shape = layout.stack_shape + layout.layer_shape
        return self._arrange_axes(shape, len(layout.stack_shape), (1, layout.groups, self.rank))

    def split_axis_names(self, names: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Converts the kernel's partition spec `names` to the specs of its two factors.

        The rank axis is not sharded.
        """
        stack_ndim = len(self.layout.stack_shape)
        layer_ndim = len(self.layout.layer_shape)
        if len(names) == layer_ndim:  # NNX's `vmap` adds no name for the stack by default.
            stack_ndim = 0
        names = [*names, *[None] * (stack_ndim + layer_ndim - len(names))]
        return self._arrange_axes(names, stack_ndim, (None, None, None))

    def merge_axis_names(
        self, projection_names: Sequence[Any], model_names: Sequence[Any]
    ) -> tuple[Any, ...]:
        """Returns the kernel's partition spec, given the specs of its two factors.

        `projection_names` and `model_names` hold the mesh axis names of each axis of the projection
        and the model layer. This is the inverse of `split_axis_names`.
        """
        input_ndim = len(self.layout.input_shape)
        output_ndim = len(self.layout.output_shape)
        stack_ndim = len(model_names) - input_ndim - output_ndim
        inputs = list(projection_names[-input_ndim - 1 : -1])
        if self.separable:
            inputs[1] = model_names[stack_ndim + 1]
        return (*model_names[:stack_ndim], *inputs, *model_names[-output_ndim:])

    def split_matrices(self, kernel: Any) -> Any:
        """Reshapes `kernel` to (layers, groups, *matrix_shape)."""
        if self.separable:
            kernel = kernel.swapaxes(-3, -2)
        input_size, output_size = self.matrix_shape
        return kernel.reshape(-1, input_size, self.layout.groups, output_size).swapaxes(1, 2)

    def reshape_factors(self, projections: Any, models: Any) -> tuple[Any, Any]:
        """Reshapes batches of factor matrices to the kernels of the projection and model layer.

        With `matrix_shape` (D, K), `projections` has shape (layers, groups, D, rank) and `models`
        has shape (layers, groups, rank, K).
        """
        projection_shape, model_shape = self.compute_factor_shapes()
        if self.separable:
            models = models.reshape(len(models), self.rank, self.layout.input_shape[1], -1)
        return projections.reshape(projection_shape), models.swapaxes(1, 2).reshape(model_shape)

    def multiply_factors(self, projection: Any, model: Any, einsum_fn: Callable[..., Any]) -> Any:
        """Multiplies the factor kernels `projection` and `model` into the unfactorized kernel.

        The factors may have leading stack axes. `einsum_fn` is `np.einsum` or `jnp.einsum`.
        """
        if self.separable:
            return einsum_fn(
                "...scm,...tmk->...stck", projection[..., 0, :, :], model[..., 0, :, :, :]
            )
        input_ndim = len(self.layout.input_shape)
        output_ndim = len(self.layout.output_shape)
        inputs = _AXIS_LABELS[:input_ndim]
        outputs = _AXIS_LABELS[-output_ndim:]
        stack_ndim = model.ndim - input_ndim - output_ndim
        model = model.squeeze(tuple(range(stack_ndim, stack_ndim + input_ndim - 1)))
        if self.layout.groups == 1:
            return einsum_fn(f"...{inputs}m,...m{outputs}->...{inputs}{outputs}", projection, model)
        model = model.reshape(*model.shape[:-1], self.layout.groups, -1)
        kernel = einsum_fn(f"...g{inputs}m,...mgk->...{inputs}gk", projection, model)
        return kernel.reshape(*kernel.shape[:-2], -1)

"""Winograd's 3 x 3 convolution for the CPU, which needs a quarter of the multiplications.

Sliding 3 taps over 6 pixels gives 4 outputs for 12 multiplications. Winograd's algorithm needs 6:
treat the pixels and the taps as polynomials, evaluate both at 6 points, multiply the values, and
interpolate. With a constant matrix for each of the three linear steps,

    outputs = output_matrix.T @ ((kernel_matrix @ kernel) * (input_matrix @ pixels))

Applied along both axes, a 4 x 4 tile costs 36 multiplications instead of 144. Summing over the
input channels turns each of the 36 into one large matrix product, which a CPU runs efficiently.

All images in this module have the CPU's fast layout, (H, W, N, C).
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hopejax.ops.derivatives import define_custom_conv
from hopejax.ops.fixed_weights import TransformCache
from hopejax.ops.isolation import isolate_products
from hopejax.ops.windows import estimate_batch_size, gather_pixels

TILE_SIZE = 4
_SMALL_TILE_SIZE = 2
_MAX_SMALL_TILE_PIXELS = 64  # Summed over all images of a batch.
# Any distinct points are exact in real arithmetic. These keep the float32 error near 1e-6.
_INTERPOLATION_POINTS = (0.0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
_VALUES_PER_BLOCK = 16_000  # Tiles x images x channels. Once transformed, they take about 2 MB.


class _AxisTransform(NamedTuple):
    """Holds the Winograd transform matrices for one spatial axis.

    Each matrix has one row for each elementwise product in the transformed domain.

    Attributes:
        input_matrix: Transforms the input pixels of a tile.
        kernel_matrix: Transforms the kernel's three weights along the axis.
        output_matrix: Its transpose maps the products to the output pixels of a tile.
    """

    input_matrix: np.ndarray
    kernel_matrix: np.ndarray
    output_matrix: np.ndarray

    @property
    def tile_size(self) -> int:
        """The number of output pixels of a Winograd tile along this axis."""
        return self.output_matrix.shape[1]

    def flip_kernel(self) -> "_AxisTransform":
        """Returns the matrices that compute the convolution with the reversed kernel."""
        return self._replace(
            input_matrix=self.input_matrix[:, ::-1], output_matrix=self.output_matrix[:, ::-1]
        )


@functools.cache
def _build_axis_transform(length: int, tile_size: int = TILE_SIZE) -> _AxisTransform:
    """Builds the Winograd matrices for an axis of `length` pixels and tiles of `tile_size`."""
    if length == 1:  # Only the center tap reads a pixel.
        return _AxisTransform(np.ones((1, 1)), np.array([[0, 1, 0]]), np.ones((1, 1)))
    if length == 2:  # Both outputs contain center * (x0 + x1), and need one more product each.
        sums = np.array([[1, 1], [0, 1], [1, 0]])
        return _AxisTransform(sums, np.array([[0, 1, 0], [0, -1, 1], [1, -1, 0]]), sums[:, ::-1])

    def build_vandermonde(num_coefficients: int) -> np.ndarray:
        points = _INTERPOLATION_POINTS[: tile_size + 1]
        infinity_row = np.eye(num_coefficients)[-1]
        return np.vstack([np.vander(points, num_coefficients, increasing=True), infinity_row])

    input_matrix = np.linalg.inv(build_vandermonde(tile_size + 2)).T
    output_matrix = build_vandermonde(tile_size)
    if length <= tile_size:  # There is one tile, and its outer pixels are always padding.
        input_matrix = input_matrix[:, 1 : length + 1]
        output_matrix = output_matrix[:, :length]
    return _AxisTransform(input_matrix, build_vandermonde(3), output_matrix)


def _apply_separable_transform(
    row_matrix: np.ndarray, column_matrix: np.ndarray, values: jax.Array
) -> jax.Array:
    """Applies `row_matrix` along the height of `values`, and `column_matrix` along the width.

    In `values` and in the result, the height and the width are flattened into the first axis.
    """
    trailing_shape = values.shape[1:]  # Not flattened, because the batch axis may be sharded.
    values = values.reshape(row_matrix.shape[1], column_matrix.shape[1], *trailing_shape)
    values = jnp.tensordot(row_matrix.astype(np.float32), values, 1)
    # A batched product, because XLA would transpose the data to compute a single one.
    column_matrices = jnp.broadcast_to(
        column_matrix.astype(np.float32), (len(row_matrix), *column_matrix.shape)
    )
    values = lax.dot_general(column_matrices, values, (((2,), (1,)), ((0,), (0,))))
    return values.reshape(len(row_matrix) * len(column_matrix), *trailing_shape)


def _compute_window_indices(
    transform: _AxisTransform, first_tile: jax.Array, num_tiles: int
) -> jax.Array:
    """Computes the input pixel indices that consecutive tiles read along one axis.

    Args:
        transform: The Winograd matrices of the axis.
        first_tile: Index of the first tile.
        num_tiles: Number of tiles.

    Returns:
        An array (window size, `num_tiles`). Out-of-range indices refer to the padding.
    """
    tile_size = transform.tile_size
    window_size = transform.input_matrix.shape[1]
    pixel_offsets = np.arange(window_size)[:, None] - (window_size - tile_size) // 2
    return first_tile * tile_size + (pixel_offsets + np.arange(num_tiles) * tile_size)


def _gather_windows(x: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Gathers the overlapping windows of `x` (H, W, N, C) at the indices `rows` and `columns`.

    Both index arrays are results of `_compute_window_indices`. The result has the axes (pixel,
    tile, image, channel). Out-of-range indices give zeros.
    """
    height, width, batch_size, num_channels = x.shape
    # XLA's copy loop is faster with a longer last axis, and without a fused reshape.
    pixels = x.reshape(height, width, batch_size * num_channels)
    windows = gather_pixels(pixels, rows[:, None, :, None], columns[:, None, :])
    windows = lax.optimization_barrier(windows)
    tile_count = rows.shape[1] * columns.shape[1]
    return windows.reshape(len(rows) * len(columns), tile_count, batch_size, num_channels)


def _choose_block_shape(
    grid_rows: int, grid_columns: int, batch_size: int, num_channels: int
) -> tuple[int, int]:
    """Returns the number of rows and columns of Winograd tiles to process per loop iteration.

    Args:
        grid_rows: Number of tile rows in an image.
        grid_columns: Number of tile columns in an image.
        batch_size: Number of images.
        num_channels: The larger of the input and output channel counts.
    """
    # A block should fit in the cache, but also amortize reading all the weights once.
    target_tiles = max(_VALUES_PER_BLOCK / num_channels, num_channels) / batch_size
    shapes = [(1, columns) for columns in _list_divisors(grid_columns)]
    shapes += [(rows, grid_columns) for rows in _list_divisors(grid_rows)]
    return min(shapes, key=lambda shape: abs(math.log(math.prod(shape) / target_tiles)))


def _list_divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _should_swap_operands(num_windows: int, num_filters: int) -> bool:
    return not jax.export.is_symbolic_dim(num_windows) and 2 * num_windows <= num_filters


def _convolve_tiles(
    x: jax.Array,
    weights: jax.Array,
    forward_input: jax.Array | None = None,
    *,
    filters_first: bool = False,
    tile_size: int = TILE_SIZE,
) -> tuple[jax.Array, jax.Array]:
    """Computes the Winograd convolution of `x` with `weights`, in a loop over blocks of tiles.

    Args:
        x: Images (H, W, N, C), or the output's cotangent if `forward_input` is given.
        weights: The Winograd transform (P, C, K) of the kernel, with P multiplications per tile.
        forward_input: None in the forward pass. In the backward pass, the input of the forward
            pass; the function then computes the transposed convolution and the gradient of
            `weights`.
        filters_first: Whether `weights` has shape (P, K, C) instead.
        tile_size: Height and width of an output tile.

    Returns:
        The outputs (H, W, N, K), and the gradient of `weights`, which is a scalar zero in the
        forward pass.
    """
    height, width, batch_size, num_channels = x.shape
    # Otherwise XLA computes `x` inside the gather, once for each window that contains a pixel.
    x = lax.optimization_barrier(x)
    is_backward = forward_input is not None
    vertical = _build_axis_transform(height, tile_size)
    horizontal = _build_axis_transform(width, tile_size)
    if is_backward:
        vertical = vertical.flip_kernel()
        horizontal = horizontal.flip_kernel()
    tile_height = vertical.tile_size
    tile_width = horizontal.tile_size
    grid_rows = (height + tile_height - 1) // tile_height
    grid_columns = (width + tile_width - 1) // tile_width
    block_rows, block_columns = _choose_block_shape(
        grid_rows, grid_columns, estimate_batch_size(x), max(weights.shape[1:])
    )
    tiles_per_block = block_rows * block_columns
    num_filters = weights.shape[1 if filters_first else 2]
    padded_shape = (grid_rows * tile_height, grid_columns * tile_width, batch_size, num_filters)
    tiled_shape = (grid_rows, tile_height, grid_columns, tile_width, batch_size, num_filters)
    block_shape = (block_rows, tile_height, block_columns, tile_width, batch_size, num_filters)

    def compute_output_tiles(windows: jax.Array) -> jax.Array:
        matrices = (vertical.output_matrix.T, horizontal.output_matrix.T)
        if filters_first and _should_swap_operands(tiles_per_block * batch_size, num_filters):
            # XLA repacks a product's right operand on every call, so it should be the smaller one.
            products = weights @ windows.reshape(len(windows), -1, num_channels).mT
            return jnp.moveaxis(_apply_separable_transform(*matrices, products), 1, -1)
        weight_labels = "pkc" if filters_first else "pck"
        products = jnp.einsum(f"ptnc,{weight_labels}->ptnk", windows, weights)
        return _apply_separable_transform(*matrices, products)

    def compute_weights_grad(inputs: jax.Array, windows: jax.Array) -> jax.Array:
        # Transpose the channel axis before the transform, which enlarges the array.
        inputs = inputs.transpose(1, 3, 5, 0, 2, 4)
        inputs = inputs.reshape(tile_height * tile_width, num_filters, tiles_per_block, batch_size)
        inputs = _apply_separable_transform(
            vertical.output_matrix, horizontal.output_matrix, inputs
        )
        return lax.dot_general(inputs, windows, (((2, 3), (1, 2)), ((0,), (0,))))

    def process_block(
        block_index: Any, carry: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        y, weights_grad = carry
        block_row, first_column = divmod(block_index * block_columns, grid_columns)
        first_row = block_row * block_rows
        start_indices = (first_row, 0, first_column, 0, 0, 0)
        if grid_rows == grid_columns == 1:
            windows = x.reshape(height * width, 1, batch_size, num_channels)
        else:
            rows = _compute_window_indices(vertical, first_row, block_rows)
            columns = _compute_window_indices(horizontal, first_column, block_columns)
            windows = _gather_windows(x, rows, columns)
        windows = _apply_separable_transform(
            vertical.input_matrix, horizontal.input_matrix, windows
        )
        tiles = compute_output_tiles(windows).reshape(
            tile_height, tile_width, block_rows, block_columns, batch_size, num_filters
        )
        if is_backward:
            inputs = lax.dynamic_slice(y, start_indices, block_shape)
            weights_grad += compute_weights_grad(inputs, windows)
        y = lax.dynamic_update_slice(y, tiles.transpose(2, 0, 3, 1, 4, 5), start_indices)
        return y, weights_grad

    if forward_input is None:
        # All values are overwritten. XLA would share a constant among the layers, and copy it.
        y = jnp.full(tiled_shape, weights[0, 0, 0])
    else:
        # Each block of the input's gradient overwrites that block of the input.
        padding = ((0, padded_shape[0] - height), (0, padded_shape[1] - width), (0, 0), (0, 0))
        y = jnp.pad(forward_input, padding).reshape(tiled_shape)
    weights_grad = jnp.zeros(weights.shape if is_backward else (), x.dtype)
    num_blocks = grid_rows * grid_columns // tiles_per_block
    if num_blocks == 1:
        y, weights_grad = process_block(0, (y, weights_grad))
        y = lax.optimization_barrier(y)  # Otherwise each consumer repeats the last transposition.
    else:
        y, weights_grad = lax.fori_loop(0, num_blocks, process_block, (y, weights_grad))
    return y.reshape(padded_shape)[:height, :width], weights_grad


def _get_kernel_matrices(x: jax.Array, tile_size: int = TILE_SIZE) -> list[np.ndarray]:
    """Returns the Winograd kernel matrices for the height and width of `x`, at `tile_size`."""
    return [_build_axis_transform(length, tile_size).kernel_matrix for length in x.shape[:2]]


@jax.jit
def _compute_forward_pass(
    x: jax.Array, kernel: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    weights = kernel.reshape(3, 3, -1)
    for axis, matrix in enumerate(_get_kernel_matrices(x)):
        # A sum of three terms is faster as a fused loop than as a matrix product.
        taps = jnp.split(weights, 3, axis)
        factors = matrix.T.astype(np.float32).reshape(3, -1, *(1,) * (2 - axis))
        weights = taps[0] * factors[0] + taps[1] * factors[1] + taps[2] * factors[2]
        weights = lax.optimization_barrier(weights)
    weights = weights.reshape(-1, *kernel.shape[2:])
    y, _ = _convolve_tiles(x, weights)
    return y, (x, weights)


@jax.jit
def _compute_backward_pass(
    residuals: tuple[jax.Array, jax.Array], dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, weights = residuals
    dx, weights_grad = _convolve_tiles(dy, weights, x, filters_first=True)
    row_matrix, column_matrix = _get_kernel_matrices(x)
    taps_grad = _apply_separable_transform(row_matrix.T, column_matrix.T, weights_grad)
    # Without the barrier, XLA fuses the optimizer into this product, and materializes each of its
    # scalars at the kernel's size.
    return dx, lax.optimization_barrier(taps_grad.reshape(3, 3, *weights.shape[1:]))


def _compute_reference_conv(x: jax.Array, kernel: jax.Array) -> jax.Array:
    layouts = ("HWNC", "HWIO", "HWNC")
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layouts)


# Maps a float32 x (H, W, N, C) and kernel (3, 3, C, K) to (H, W, N, K), with zero padding.
winograd_conv = isolate_products(
    define_custom_conv(_compute_forward_pass, _compute_backward_pass, _compute_reference_conv)
)


@isolate_products
def convolve_fixed_kernel(x: jax.Array, kernel: jax.Array, cache: TransformCache) -> jax.Array:
    """Computes `winograd_conv(x, kernel)` for a constant `kernel`, which is transformed only once.

    Args:
        x: Float32 images (H, W, N, C).
        kernel: A kernel (3, 3, C, K) that is not a tracer.
        cache: The Winograd transforms of `kernel`. A missing transform is computed and inserted.

    Returns:
        The outputs (H, W, N, K).
    """
    height, width, batch_size, _ = x.shape
    # With few pixels, reading the weights dominates the time, and small tiles have fewer weights.
    has_few_pixels = batch_size * height * width <= _MAX_SMALL_TILE_PIXELS
    tile_size = _SMALL_TILE_SIZE if has_few_pixels else TILE_SIZE
    matrix = np.kron(*_get_kernel_matrices(x, tile_size)).astype(np.float32)
    cache_key = matrix.tobytes()
    if cache_key not in cache:
        taps = np.asarray(kernel, np.float32).reshape(9, *kernel.shape[2:])
        with jax.ensure_compile_time_eval():
            cache[cache_key] = jax.device_put(np.tensordot(matrix, taps.swapaxes(1, 2), 1))
    y, _ = _convolve_tiles(x, cache[cache_key], filters_first=True, tile_size=tile_size)
    return y

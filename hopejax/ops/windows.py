"""Index tables for sliding windows over images in the CPU's fast layout, (H, W, N, C).

In that layout a pixel is one contiguous block, so gathering pixels is as fast as a copy, and XLA
fuses the gather into its consumer. The inverse tables make the backward pass a gather too, instead
of a scatter or a dilated convolution, which are slow on a CPU.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

MAX_GATHERED_TAPS = 49  # `gather_taps` traces operations for each tap.
_ASSUMED_BATCH_SIZE = 32


class AxisWindows(NamedTuple):
    """Describes the sliding windows along one spatial axis.

    Attributes:
        length: Number of input pixels.
        size: Number of taps in a window.
        stride: Distance between consecutive windows.
        padding: Number of (low, high) padding pixels. Negative values crop.
        dilation: Distance between consecutive taps.
    """

    length: int
    size: int
    stride: int
    padding: tuple[int, int]
    dilation: int = 1

    def compute_input_indices(self) -> np.ndarray:
        """Returns the pixel that each (output, tap) reads. Out-of-range indices are padding."""
        low, high = self.padding
        taps = np.arange(self.size) * self.dilation
        return np.arange(-low, self.length + high - taps[-1], self.stride)[:, None] + taps

    def is_pointwise(self) -> bool:
        """Returns whether each output reads exactly the input pixel with the same index."""
        return (self.size, self.stride, self.padding) == (1, 1, (0, 0))

    def reads_pixels(self) -> bool:
        """Returns whether any window reads a pixel that is not padding."""
        indices = self.compute_input_indices()
        return bool(np.any((indices >= 0) & (indices < self.length)))

    def compute_readers(self) -> tuple[np.ndarray, np.ndarray]:
        """Inverts `compute_input_indices`.

        Returns:
            The outputs that read each input pixel, and their taps, both with the axes (reader,
            pixel). The output index is -1 where a pixel has fewer readers than others.
        """
        readers: list[list[tuple[int, ...]]] = [[] for _ in range(self.length)]
        for output_and_tap, pixel in np.ndenumerate(self.compute_input_indices()):
            if 0 <= pixel < self.length:
                readers[pixel].append(output_and_tap)
        table = np.array(list(itertools.zip_longest(*readers, fillvalue=(-1, 0))))
        return table[..., 0], table[..., 1]


# The windows along the height and the width.
type Windows = tuple[AxisWindows, AxisWindows]


def estimate_batch_size(x: jax.Array) -> int:
    """Returns the batch size of `x` (H, W, N, C), or a typical one if it is symbolic."""
    return _ASSUMED_BATCH_SIZE if jax.export.is_symbolic_dim(x.shape[2]) else x.shape[2]


def gather_pixels(x: jax.Array, rows: Any, columns: Any, fill_value: float = 0) -> jax.Array:
    """Gathers the pixels of `x` (H, W, ...) at the broadcast index arrays `rows` and `columns`.

    Out-of-range indices, including negative ones, give `fill_value`.
    """
    height, width, *pixel_shape = x.shape
    rows = jnp.asarray(rows)
    columns = jnp.asarray(columns)
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    indices = jnp.where(is_inside, rows * width + columns, 0)
    pixels = x.reshape(height * width, *pixel_shape).at[indices]
    values = pixels.get(mode="promise_in_bounds", wrap_negative_indices=False)
    return jnp.where(
        is_inside.reshape(*indices.shape, *(1,) * len(pixel_shape)), values, fill_value
    )


def gather_taps(x: jax.Array, windows: Windows, fill_value: float = 0) -> Iterator[jax.Array]:
    """Yields an array (H', W', ...) for each tap of `windows` over `x`, in row-major order."""
    rows, columns = (axis.compute_input_indices() for axis in windows)
    for tap_rows, tap_columns in itertools.product(rows.T, columns.T):
        yield gather_pixels(x, tap_rows[:, None], tap_columns, fill_value)


def iterate_readers(windows: Windows) -> Iterator[tuple[np.ndarray, np.ndarray, jax.Array]]:
    """Yields the rows, columns and row-major taps of the windows that read each input pixel.

    The three arrays broadcast to (H, W). Each result has at most one window for each pixel, and a
    row or column of -1 where it has none.
    """
    vertical, horizontal = (zip(*axis.compute_readers(), strict=True) for axis in windows)
    for (rows, row_taps), (columns, column_taps) in itertools.product(vertical, horizontal):
        yield rows[:, None], columns, jnp.add(row_taps[:, None] * windows[1].size, column_taps)

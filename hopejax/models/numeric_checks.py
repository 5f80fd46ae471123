"""Checksums of a network's values on a fixed input, comparable across libraries and devices.

Rounding errors differ between environments, so each checksum includes a tolerance. To measure it,
the network runs again with its inputs and weights perturbed by more than their rounding error.
"""

import base64
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hopejax.core.masks import flatten_with_paths

INITIAL_WEIGHTS = "initial weights"

# For each array: the L2 norm, two projections on vectors of random signs, and their tolerance.
_COLUMN_COUNT = 4
_FLOAT32_PERTURBATION = 2.0**-15
_HALF_PRECISION_PERTURBATION = 2.0**-8
_SAFETY_FACTOR = 4
# For gradients that are zero up to rounding, as a fraction of the largest norm in their group.
_ABSOLUTE_TOLERANCE = 1e-6
_LARGE_NORM_FRACTION = 0.01
_WEIGHT_NOISE_STDDEV = 0.1
_PIXELS_PER_BATCH = 2**16
_MIN_BATCH_SIZE = 2
_MAX_BATCH_SIZE = 16

Variables = dict[str, Any]
# Maps variables and images to the arrays to check, keyed by the name of their group.
EvaluateFn = Callable[[Variables, jax.Array], dict[str, Any]]


def compute_checksums(
    evaluate_fn: EvaluateFn,
    variables: Variables,
    image_shape: tuple[int, ...],
    uses_half_precision: bool,
    is_continuous: bool = False,
) -> dict[str, str]:
    """Computes numerical checksums of a network's `variables`, outputs and gradients.

    `evaluate_fn` runs on fixed random images, with fixed noise added to the parameters.

    Args:
        evaluate_fn: Maps variables and images to a dict of pytrees, with keys such as "gradients".
        variables: The network's initial variables. Their checksum has the key "initial weights".
        image_shape: (H, W, C) of the network's input.
        uses_half_precision: Whether the network uses bfloat16 or float16, which increases the
            tolerances.
        is_continuous: Whether the values have no jumps, unlike the gradient of a ReLU. One
            perturbed run then measures the tolerances, instead of four.

    Returns:
        For each key, a base64 string for `are_checksums_close`.
    """
    perturbation = _HALF_PRECISION_PERTURBATION if uses_half_precision else _FLOAT32_PERTURBATION
    batch_size = _PIXELS_PER_BATCH // math.prod(image_shape[:2])
    batch_size = min(max(batch_size, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
    noise = _NoiseTable()
    # Zero-initialized layers would hide every edit of the layers before them.
    params = jax.tree.map(lambda x: _add_weight_noise(x, noise), variables["params"])
    inputs = (params, noise.sample_array((batch_size, *image_shape)))
    jitted_fn = jax.jit(evaluate_fn)

    def summarize_outputs(params: Any, images: np.ndarray) -> dict[str, np.ndarray]:
        with jax.default_matmul_precision("highest"):
            groups = jitted_fn(variables | {"params": params}, images)
        return {name: _summarize_tree(tree, noise) for name, tree in groups.items()}

    summaries = summarize_outputs(*inputs)
    max_changes = {name: np.zeros(len(rows)) for name, rows in summaries.items()}
    # Perturb in both directions, so that a ReLU with a near-zero input switches in one of them.
    trials = [(1, 1)] if is_continuous else [(1, 1), (1, -1), (2, 1), (2, -1)]
    for seed, sign in trials:
        perturbed = summarize_outputs(*_perturb_tree(inputs, sign * perturbation, noise, seed))
        for name, rows in perturbed.items():
            change = np.abs(rows - summaries[name]).max(axis=1)
            max_changes[name] = np.maximum(max_changes[name], change)

    summaries[INITIAL_WEIGHTS] = _summarize_tree(variables, noise)
    checksums = {}
    for name, rows in summaries.items():
        norms = rows[:, 0]
        sensitivity = np.maximum(max_changes.get(name, 0), perturbation * norms)
        tolerances = _SAFETY_FACTOR * sensitivity + _ABSOLUTE_TOLERANCE * norms.max(initial=0)
        table = np.column_stack([rows, tolerances]).astype("<f4")
        checksums[name] = base64.b64encode(table.tobytes()).decode()
    return checksums


def are_checksums_close(first: str, second: str) -> bool:
    """Returns whether the `compute_checksums` strings `first` and `second` match.

    Each string encodes values and their tolerances. The larger of the two tolerances applies.
    """
    first_table = _decode_table(first)
    second_table = _decode_table(second)
    if first_table.shape != second_table.shape:
        return False
    # A deep bfloat16 network's gradients are so noisy that their tolerance can exceed their norm,
    # but rounding never takes a large array to exactly zero, as freezing a layer does.
    norms = np.stack([first_table[:, 0], second_table[:, 0]])
    is_large = norms.max(axis=0) > _LARGE_NORM_FRACTION * norms.max(initial=0)
    if (is_large & (norms.min(axis=0) == 0)).any():
        return False
    tolerances = np.maximum(first_table[:, -1:], second_table[:, -1:])
    return bool((np.abs(first_table[:, :-1] - second_table[:, :-1]) <= tolerances).all())


def _decode_table(checksum: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(checksum), "<f4").reshape(-1, _COLUMN_COUNT)


class _NoiseTable:
    """A table of fixed standard normal values, which is tiled to fill an array of any size."""

    _LENGTH = 65_537  # A prime, so that the repetition does not align with an array's axes.
    _SEED_OFFSET = 10_007

    def __init__(self) -> None:
        # RandomState's stream, unlike JAX's and Generator's, is the same in every version.
        self._values = np.random.RandomState(0).standard_normal(self._LENGTH).astype(np.float32)

    def sample_array(self, shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
        """Fills an array of `shape` with the table's values, cyclically shifted based on `seed`."""
        return np.resize(np.roll(self._values, seed * self._SEED_OFFSET), shape)


def _add_weight_noise(weights: np.ndarray, noise: _NoiseTable) -> np.ndarray:
    fan_in = max(1, math.prod(weights.shape[:-1]))
    return weights + np.float32(_WEIGHT_NOISE_STDDEV / fan_in**0.5) * noise.sample_array(
        weights.shape, 3
    )


def _perturb_tree(tree: Any, step: float, noise: _NoiseTable, seed: int) -> Any:
    return jax.tree.map(
        lambda x: x * (1 + np.float32(step) * noise.sample_array(x.shape, seed)), tree
    )


def _summarize_tree(tree: Any, noise: _NoiseTable) -> np.ndarray:
    """Computes the L2 norm and two random projections of each numeric leaf of `tree`.

    The projections use random signs from `noise`. The result has one row for each leaf.
    """
    rows = []
    for leaf in flatten_with_paths(tree).values():
        if jnp.issubdtype(leaf.dtype, jnp.number):
            values = np.nan_to_num(np.asarray(leaf, np.float64), posinf=0, neginf=0).ravel()
            projections = [
                values @ np.sign(noise.sample_array(values.shape, seed)) for seed in (4, 5)
            ]
            rows.append([np.linalg.norm(values), *projections])
    return np.reshape(rows, (-1, _COLUMN_COUNT - 1))

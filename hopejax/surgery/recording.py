"""Runs a model on sample inputs, to record its layers' inputs and to verify a factorization."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hopejax.core.biases import Shape
from hopejax.core.geometry import ConvGeometry, get_layer_geometry
from hopejax.core.patches import MAX_SAMPLES, sample_patches
from hopejax.surgery.arrays import is_abstract
from hopejax.surgery.flax_layers import get_contracted_axes, is_convolution, restrict_geometry
from hopejax.surgery.layouts import Factorization, KernelLayout, UnsupportedLayerError

_FINGERPRINT_SIZE = 64
_MIN_EXAMPLES = 32  # Patches of fewer images would be too correlated.
# Maximum relative error of the outputs. Structural errors are near 1, far above any rounding error.
_TOLERANCE = 0.01
_HALF_PRECISION_TOLERANCE = 0.25

# Part of jit's cache key, so that a model's own `jit` neither skips nor retains a recording.
_recording_id = jax.make_user_context(0)
_recording_ids = itertools.count(1)


class LayerCall(NamedTuple):
    """Holds one call of a layer.

    Attributes:
        inputs: A sample (N, positions..., C) of the inputs. Those of a dense layer are (N, D).
        output_shape: Shape of the layer's outputs.
        geometry: Geometry of a convolution, or None for a dense layer.
        fingerprint: Some entries of the kernel, which identify the layer within a stack.
    """

    inputs: np.ndarray
    output_shape: Shape
    geometry: ConvGeometry | None
    fingerprint: bytes


class SampleInputs:
    """Holds the arguments of a sample call of a model, and records the calls of its layers.

    Args:
        inputs: The positional argument, or a tuple of several.
        call_kwargs: The keyword arguments.
    """

    def __init__(self, inputs: Any, call_kwargs: Mapping[str, Any] | None) -> None:
        args = inputs if isinstance(inputs, tuple) else (inputs,)
        self._leaves, self._treedef = jax.tree.flatten((args, dict(call_kwargs or {})))
        self._arrays = {
            index: leaf for index, leaf in enumerate(self._leaves) if hasattr(leaf, "shape")
        }
        if not any(math.prod(array.shape) for array in self._arrays.values()):
            raise ValueError(f"inputs must contain at least one non-empty array, got {inputs!r}.")
        self._calls: dict[str, list[LayerCall]] = {}
        self._tolerance = _TOLERANCE

    def run_model(self, apply_fn: Callable[..., Any], state: Any) -> Any:
        """Runs `apply_fn(state, args, kwargs)` on the sample arguments, and returns its arrays.

        If the model's `state` is abstract, the call is only traced, and the output shapes are
        returned.
        """

        def call_model(state: Any, arrays: dict[int, Any]) -> Any:
            leaves = [arrays.get(index, leaf) for index, leaf in enumerate(self._leaves)]
            outputs = apply_fn(state, *jax.tree.unflatten(self._treedef, leaves))
            return [leaf for leaf in jax.tree.leaves(outputs) if isinstance(leaf, jax.Array)]

        with _recording_id(next(_recording_ids)), jax.default_matmul_precision("highest"):
            if is_abstract(state):
                return jax.eval_shape(call_model, state, self._arrays)
            if is_abstract(self._arrays):
                raise ValueError(
                    "inputs must be concrete arrays if the parameters are concrete, got "
                    f"{[type(array).__name__ for array in self._arrays.values()]}."
                )
            return jax.block_until_ready(jax.jit(call_model)(state, self._arrays))

    def record_call(self, path: str, layer: Any, kernel: Any, x: Any, y: jax.Array) -> jax.Array:
        """Records the call of `layer` at `path` with `kernel`, inputs `x` and outputs `y`.

        Returns `y` with a data dependency on the recording callback. The caller must use this
        result, or the callback is eliminated as dead code.
        """
        if min(y.dtype.itemsize, kernel.dtype.itemsize) < 4:
            self._tolerance = _HALF_PRECISION_TOLERANCE
        x = jnp.asarray(x)
        geometry = get_layer_geometry(layer) if is_convolution(layer) else None
        axes = get_contracted_axes(layer, x.ndim)
        output_shape = y.shape
        output_dtype = y.dtype

        def append_call(x: Any, kernel: Any) -> np.ndarray:
            inputs = np.asarray(x, np.float32)
            if geometry is None:
                inputs = np.moveaxis(inputs, axes, range(-len(axes), 0))
                inputs = inputs.reshape(-1, math.prod(inputs.shape[-len(axes) :]))
            else:
                inputs = inputs.reshape(-1, *inputs.shape[-len(geometry.strides) - 1 :])
            inputs = _sample_examples(inputs)
            call = LayerCall(inputs, output_shape, geometry, _compute_fingerprint(kernel))
            self._calls.setdefault(path, []).append(call)
            return np.zeros((), output_dtype)

        # A callback also receives the values inside `scan`, `vmap`, `remat` and `jit`. Linen's
        # `scan` rejects side effects, so it is a pure one on which the outputs depend.
        zero = jax.ShapeDtypeStruct((), output_dtype)
        operands = jax.lax.stop_gradient((x, kernel))
        return y + jax.pure_callback(append_call, zero, *operands, vmap_method="sequential")

    def get_calls(self, path: str, kernel: Any, layout: KernelLayout) -> list[list[LayerCall]]:
        """Returns the recorded calls at `path`, as one list for each layer of the stack.

        Calls are matched to layers by the values of the stacked `kernel`, which has the given
        `layout`.

        Raises:
            UnsupportedLayerError: If a call used a kernel that is not one of those in `kernel`.
            ValueError: If the inputs of a call are not finite.
        """
        calls = self._calls.get(path, [])
        if not calls:
            return [[]] * layout.layer_count
        if not all(np.isfinite(call.inputs).all() for call in calls):
            raise ValueError(f"inputs must give finite activations, got NaN or infinity at {path}.")
        rows = np.asarray(kernel).reshape(layout.layer_count, -1)
        fingerprints = [_compute_fingerprint(row) for row in rows]
        if any(call.fingerprint not in fingerprints for call in calls):
            raise UnsupportedLayerError(
                "the kernel in each call must equal the stored kernel or a slice along its leading "
                f"stack axes {layout.stack_shape}, got other values"
            )
        # Layers with equal kernels divide their calls among them.
        calls_by_layer = []
        for index, fingerprint in enumerate(fingerprints):
            matches = [call for call in calls if call.fingerprint == fingerprint]
            start = fingerprints[:index].count(fingerprint)
            calls_by_layer.append(matches[start :: fingerprints.count(fingerprint)])
        return calls_by_layer

    def verify_outputs(self, actual: list[Any], expected: list[Any]) -> None:
        """Compares a factorized model's outputs `actual` with its collapsed form's, `expected`.

        Raises:
            ValueError: If they differ by more than rounding errors.
        """
        for actual_output, expected_output in zip(actual, expected, strict=True):
            if not jnp.issubdtype(expected_output.dtype, jnp.floating):
                continue
            reference = np.asarray(expected_output, np.float64)
            is_finite = np.isfinite(reference)
            reference = reference[is_finite]
            error = np.linalg.norm(np.asarray(actual_output, np.float64)[is_finite] - reference)
            norm = np.linalg.norm(reference)
            if not error <= self._tolerance * norm + np.finfo(np.float32).resolution:
                raise ValueError(
                    "The factorized model must compute the same outputs on inputs as the original "
                    f"layers with the factors' products, got an error of {error:.2g} in an output "
                    f"of norm {norm:.2g}. The model may read a layer's parameters outside its "
                    "call. Exclude that layer with mask."
                )


def _sample_examples(inputs: np.ndarray) -> np.ndarray:
    """Samples enough examples of `inputs` (N, positions..., C) for `MAX_SAMPLES` patches.

    It returns at least `_MIN_EXAMPLES` examples, or all if there are fewer.
    """
    position_count = math.prod(inputs.shape[1:-1])
    example_count = max(_MIN_EXAMPLES, math.ceil(MAX_SAMPLES / position_count))
    return inputs[np.random.default_rng(0).permutation(len(inputs))[:example_count]]


def _compute_fingerprint(kernel: Any) -> bytes:
    """Returns some entries of `kernel` in float32, to which `jit` rounds a float64 NumPy array."""
    entries = np.asarray(kernel).ravel()
    return entries[_sample_fingerprint_indices(entries.size)].astype(np.float32).tobytes()


@functools.cache
def _sample_fingerprint_indices(size: int) -> np.ndarray:
    return np.random.default_rng(0).integers(size, size=_FINGERPRINT_SIZE)


def count_multiply_adds(calls: list[LayerCall], factorization: Factorization) -> tuple[int, int]:
    """Returns the multiply-adds of `calls`: unfactorized, and per rank of `factorization`."""
    layout = factorization.layout
    input_size, output_size = factorization.matrix_shape
    full_cost = 0
    cost_per_rank = 0
    for call in calls:
        positions = math.prod(call.output_shape) // math.prod(layout.output_shape)
        projected_positions = positions
        if factorization.separable:  # The projection preserves the width of its inputs.
            projected_positions = positions * call.inputs.shape[-2] // call.output_shape[-2]
        full_cost += positions * math.prod(layout.layer_shape)
        cost_per_rank += layout.groups * (
            projected_positions * input_size + positions * output_size
        )
    return full_cost, cost_per_rank


def sample_projection_inputs(calls: list[LayerCall], factorization: Factorization) -> np.ndarray:
    """Samples input vectors for the projection of `factorization` from the recorded `calls`.

    The result has shape (groups, sample count, size of one projection filter).
    """
    layout = factorization.layout
    max_patches = math.ceil(MAX_SAMPLES / len(calls))
    samples = []
    for seed, call in enumerate(calls):
        geometry = call.geometry
        if geometry is None:
            samples.append(sample_patches(call.inputs, (), max_patches, seed))
            continue
        window = layout.input_shape[:-1]
        if factorization.separable:
            window = (window[0], 1)
            geometry = restrict_geometry(geometry, 0)
        inputs = call.inputs
        strides: Any = geometry.strides
        padding = geometry.padding
        if max(geometry.input_dilation + geometry.kernel_dilation, default=1) > 1:
            # Dilated patches are the contiguous patches of a subsampled grid.
            inputs = _dilate_inputs(inputs, geometry.input_dilation)
            inputs = inputs[_create_grid_index(geometry.kernel_dilation)]
            strides = 1
            padding = "SAME"
        samples.append(
            sample_patches(inputs, window, max_patches, seed, strides=strides, padding=padding)
        )
    patches = np.concatenate(samples)
    patches = patches.reshape(len(patches), -1, layout.groups, layout.input_shape[-1])
    return np.moveaxis(patches, 2, 0).reshape(layout.groups, len(patches), -1)


def _create_grid_index(steps: tuple[int, ...]) -> tuple[slice, ...]:
    """Returns the index that slices the spatial axes of an array (N, spatial..., C) by `steps`."""
    return tuple(slice(None, None, step) for step in (1, *steps))


def _dilate_inputs(inputs: np.ndarray, dilations: tuple[int, ...]) -> np.ndarray:
    """Inserts `dilations[i] - 1` zeros after each position of spatial axis i of `inputs`."""
    shape = np.array(inputs.shape)
    shape[-len(dilations) - 1 : -1] *= dilations
    dilated = np.zeros(shape, inputs.dtype)
    dilated[_create_grid_index(dilations)] = inputs
    return dilated

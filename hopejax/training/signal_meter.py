"""Computes the signal statistics of a network's constrained kernels on real images."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from hopejax.core.axes import KernelAxes
from hopejax.core.masks import flatten_with_paths
from hopejax.core.patches import MAX_SAMPLES, sample_patches
from hopejax.core.signal_statistics import SignalStats, compute_patch_stats
from hopejax.data import Split
from hopejax.models.adapter import ModelAdapter
from hopejax.models.kernels import AxesByPath, get_kernel_names
from hopejax.models.probing import LayerInputProbe
from hopejax.runs.train_state import InferenceState
from hopejax.training.input_pipeline import create_padded_indices

# Images beyond the minimum are read only while some kernel has fewer than MAX_SAMPLES patches.
_MIN_IMAGES = 256
_MAX_IMAGES = 2048
_PIXELS_PER_BATCH = 2**19
_MAX_BATCH_SIZE = 64
_MAX_KERNELS = 24


class SignalMeter:
    """Computes `SignalStats` for each kernel from sampled patches of its layer's input.

    Args:
        adapter: The network.
        kernels: The kernels' axes by tree path. Only kernels whose axes equal `KernelAxes()` are
            measured, up to `_MAX_KERNELS` of them.
        jit_fn: Compiles the forward pass that captures the layers' inputs.
    """

    def __init__(
        self, adapter: ModelAdapter, kernels: AxesByPath, jit_fn: Callable[..., Any] = jax.jit
    ) -> None:
        paths = [path for path, axes in kernels.items() if axes == KernelAxes()]
        self._kernel_names = get_kernel_names(kernels)
        self._probe = LayerInputProbe(adapter, paths[:_MAX_KERNELS])
        self._capture_fn = jit_fn(self._capture_kernels_and_inputs)
        batch_size = _PIXELS_PER_BATCH // math.prod(adapter.image_shape[:2])
        self._batch_size = int(np.clip(batch_size, 1, _MAX_BATCH_SIZE))

    def __call__(self, predictor: InferenceState, split: Split) -> dict[str, SignalStats]:
        """Computes the statistics of the kernels in `predictor` on a fixed sample of `split`.

        Returns:
            The statistics by kernel name. A kernel is omitted if its inputs cannot be captured or
            are constant.
        """
        sample_indices = np.random.RandomState(0).permutation(len(split))[:_MAX_IMAGES]
        positions = create_padded_indices(len(sample_indices), self._batch_size)
        indices = np.where(positions < 0, -1, sample_indices[positions])
        patches_per_image = math.ceil(MAX_SAMPLES / min(len(split), _MIN_IMAGES))
        captured: dict[str, Any] = {}
        patches = defaultdict[str, list[np.ndarray]](list)
        with contextlib.closing(split.batches(indices, training=False, workers=0)) as batches:
            for batch_index, batch in enumerate(batches):
                incomplete_paths = [
                    path for path in captured if sum(map(len, patches[path])) < MAX_SAMPLES
                ]
                if batch_index > 0 and not incomplete_paths:
                    break
                captured = jax.device_get(self._capture_fn(predictor, batch.images))
                patch_count = patches_per_image * int(batch.valid.sum())
                for path in incomplete_paths or captured:
                    kernel, inputs = captured[path]
                    geometry = self._probe.get_geometries()[path]._asdict()
                    new_patches = sample_patches(
                        inputs[batch.valid], kernel.shape[:-2], patch_count, batch_index, **geometry
                    )
                    patches[path].append(new_patches)
        stats_by_name = {}
        for path, name in self._kernel_names.items():
            if path in captured:
                kernel, _ = captured[path]
                stats = compute_patch_stats(kernel, np.concatenate(patches.pop(path)))
                if stats is not None:
                    stats_by_name[name] = stats
        return stats_by_name

    def _capture_kernels_and_inputs(
        self, predictor: InferenceState, pixels: jax.Array
    ) -> dict[str, Any]:
        kernels = flatten_with_paths(predictor.params)
        layer_inputs = self._probe.compute_inputs(predictor.variables, predictor.normalize(pixels))
        return {
            path: (kernels[path], inputs)
            for path, inputs in layer_inputs.items()
            # Skips grouped convolutions, and layers whose leading axis is not the batch axis.
            if inputs.shape[-1] == kernels[path].shape[-2] and len(inputs) == len(pixels)
        }


def flatten_signal_stats(stats_by_name: dict[str, SignalStats]) -> dict[str, float]:
    """Flattens `stats_by_name` into a dict that maps "FIELD/KERNEL_NAME" to each float field."""
    return {
        f"{field}/{name}": value
        for name, stats in stats_by_name.items()
        for field, value in stats._asdict().items()
        if isinstance(value, float)
    }

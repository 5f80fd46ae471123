"""Compiles the train step for a device mesh, and moves the train state to and from the devices."""

import functools
import threading
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hopejax import ops
from hopejax.core.masks import flatten_with_paths
from hopejax.runs.train_state import TrainState
from hopejax.training import steps
from hopejax.training.batch_norm import BatchNormCalibrator
from hopejax.training.initialization import get_state_shapes
from hopejax.training.input_pipeline import TrainLoader
from hopejax.training.setup import TrainingSetup
from hopejax.training.sharding import get_state_shardings
from hopejax.training.stopping import create_divergence_error

# Threads compile one at a time, so that all but the first find the program in the cache.
_compile_lock = threading.Lock()


def _copy_state_with_finite_flags(state: TrainState) -> tuple[TrainState, Any]:
    """Copies `state` without `rounded_params` and `gradients`, and checks for non-finite values.

    Returns:
        The copy, and a pytree of the same structure with True for each array that is finite.
    """
    copy = jax.tree.map(jnp.copy, state._replace(rounded_params=None, gradients=None))
    return copy, jax.tree.map(lambda array: jnp.isfinite(array).all(), copy)


class TrainStep:
    """Runs the compiled train step on chunks of consecutive batches.

    Args:
        setup: The model, optimizer, data and device mesh.
        shapes: The result of `get_state_shapes(setup)`, if the caller already has it.

    Attributes:
        loader: Yields the chunks that `run_steps` takes.
        batch_norm_calibrator: Recomputes batch norm's statistics on batches from `loader`.
        compile_seconds: Total time spent compiling the step so far.
    """

    def __init__(self, setup: TrainingSetup, shapes: TrainState | None = None) -> None:
        mesh = setup.mesh
        steps_per_call = setup.adapter.get_steps_per_call(setup.config.batch_size)
        self.setup = setup
        self.shapes = shapes or get_state_shapes(setup)
        self.loader = TrainLoader(setup.train, mesh, setup.config, steps_per_call)
        self.batch_norm_calibrator = BatchNormCalibrator(setup, self.loader)
        self.compile_seconds = 0.0

        self._add_buffers_fn = functools.partial(steps.add_step_buffers, setup)
        self._device_shapes = jax.eval_shape(self._add_buffers_fn, self.shapes)
        self._state_shardings = get_state_shardings(self._device_shapes, mesh)
        chunk_sharding = mesh.get_batch_sharding(axis=1)
        replicated = mesh.replicated_sharding
        self._train_fn = mesh.jit(
            functools.partial(steps.run_train_steps, setup),
            in_shardings=(self._state_shardings, chunk_sharding, chunk_sharding, replicated),
            out_shardings=(self._state_shardings, replicated),
            donate_argnums=0,
            keep_unused=True,  # The new gradients then reuse the buffers of the old ones.
        )
        self._gather_fn = mesh.jit(_copy_state_with_finite_flags)
        self._executables: dict[int, jax.stages.Compiled] = {}

    @property
    def checkpoint_bytes(self) -> int:
        """Returns the total size in bytes of the arrays in one checkpoint."""
        return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(self.shapes))

    @property
    def scratch_bytes(self) -> int:
        """Returns the maximum scratch memory of the compiled executables, in bytes per device."""
        analyses: list[Any] = [
            executable.memory_analysis() for executable in self._executables.values()
        ]
        return max(analysis.temp_size_in_bytes for analysis in analyses)

    def shard_state(self, state: TrainState) -> TrainState:
        """Transfers `state` to the devices, with the shardings and buffers that `run_steps` needs.

        `state` must be equal on all hosts.
        """
        shard_fn = jax.jit(self._add_buffers_fn, out_shardings=self._state_shardings)
        sharded_state = shard_fn(self.setup.mesh.replicate(state))
        if state.step == 0 and self.setup.adapter.needs_running_means:
            return self.batch_norm_calibrator.calibrate_state(sharded_state, epoch=1, batch_count=1)
        return sharded_state

    def run_steps(
        self, state: TrainState, images: jax.Array, labels: jax.Array
    ) -> tuple[TrainState, jax.Array]:
        """Dispatches one train step for each batch in `images`, without waiting for the result.

        Args:
            state: A state from `shard_state` or from the previous call. Its buffers are donated.
            images: Pixels of shape (steps, N, H, W, C), as `loader` yields them.
            labels: Class indices of shape (steps, N).

        Returns:
            The new state and the loss of the first step.
        """
        executable = self._get_executable(len(images))
        self._scratch_buffers.prepare_buffer((state, images))
        state, loss = executable(state, images, labels, self._seed)
        self.loader.pending_result = loss
        return state, loss

    def release_scratch_memory(self, state: TrainState) -> bool:
        """Returns a CPU step's large scratch buffer to the system, once `state` is computed.

        Returns:
            Whether the steps keep such a buffer, which the next one then allocates again.
        """
        return bool(self._executables) and self._scratch_buffers.release_buffer(state)

    def gather_state(self, state: TrainState) -> TrainState:
        """Returns a replicated copy of `state` for checkpointing. All hosts must call it.

        Raises:
            DivergenceError: If an array of `state` contains NaN or infinity.
        """
        copy, finite_flags = self._gather_fn(state)
        # Custom state may contain infinities on purpose: an attention mask, or a best loss so far.
        unchecked_prefixes = ("collections/", "optimizer/custom/")
        for path, is_finite in flatten_with_paths(jax.device_get(finite_flags)).items():
            if not is_finite and not path.startswith(unchecked_prefixes):
                raise create_divergence_error(path, int(copy.step))
        return copy

    def lower(self, step_count: int) -> jax.stages.Lowered:
        """Lowers `step_count` consecutive train steps to StableHLO, without allocating arrays."""
        labels_shape = (step_count, self.setup.config.batch_size)
        return self._train_fn.lower(
            self._device_shapes,
            self.setup.get_input_spec(*labels_shape),
            jax.ShapeDtypeStruct(labels_shape, np.int32),
            jax.ShapeDtypeStruct((), np.uint32),
        )

    def _get_executable(self, step_count: int) -> jax.stages.Compiled:
        if step_count not in self._executables:
            start_time = time.perf_counter()
            with _compile_lock:
                self._executables[step_count] = self.lower(step_count).compile()
            self.compile_seconds += time.perf_counter() - start_time
        return self._executables[step_count]

    @functools.cached_property
    def _scratch_buffers(self) -> ops.ScratchBufferManager:
        return ops.ScratchBufferManager(self.scratch_bytes)

    @functools.cached_property
    def _seed(self) -> jax.Array:
        # The seed is an argument and not a constant, so that all seeds use one executable.
        return self.setup.mesh.replicate(np.asarray(self.setup.config.seed, np.uint32))

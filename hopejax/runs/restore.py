"""Restores the weights of a run or an export, for inference or to initialize another run."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict

from hopejax.config.fields import is_builtin_network
from hopejax.core.masks import flatten_with_paths, map_with_paths
from hopejax.errors import HopejaxError
from hopejax.factory import create_model_adapter
from hopejax.models.adapter import ModelAdapter
from hopejax.models.builtin import BuiltinModelAdapter
from hopejax.models.kernels import AxesByPath, select_constrained_kernels, unstack_kernels
from hopejax.models.resizing import resize_dense_layers
from hopejax.runs.checkpoints import Checkpoint, find_best_step, get_array_bytes
from hopejax.runs.directory import RunDirectory
from hopejax.runs.exports import Export, open_run_or_export
from hopejax.runs.metadata import RunMetadata
from hopejax.runs.train_state import (
    InferenceState,
    TrainState,
    resize_normalization,
    split_variables,
)


class RestoredRun(NamedTuple):
    """Holds the metadata, inference weights and checkpoint that `restore_run` reads.

    Attributes:
        metadata: The run's metadata.
        predictor: The weights for inference, as NumPy arrays.
        checkpoint: The checkpoint that the weights were read from.
    """

    metadata: RunMetadata
    predictor: InferenceState
    checkpoint: Checkpoint


def restore_run(workdir: str | Path, *, best: bool = False) -> RestoredRun:
    """Reads the metadata and one checkpoint of a run, or the contents of an export.

    Args:
        workdir: The path of the run directory or the export.
        best: Whether to read the checkpoint with the lowest test error, instead of the latest.

    Raises:
        HopejaxError: If `workdir` is neither of those, or has no valid checkpoint.
    """
    directory = open_run_or_export(workdir)
    metadata = directory.read_metadata()
    predictor, checkpoint = restore_weights(directory, best=best)
    return RestoredRun(metadata, predictor, checkpoint)


def restore_weights(
    directory: RunDirectory | Export, *, best: bool = False
) -> tuple[InferenceState, Checkpoint]:
    """Restores the inference weights from a checkpoint of a run, or from an export.

    Args:
        directory: The run directory or the export.
        best: Whether to read the checkpoint with the lowest test error, instead of the latest.

    Returns:
        The weights, and the checkpoint that they were read from.

    Raises:
        HopejaxError: If `directory` has no valid checkpoint, or if `best` is set for an export.
    """
    if isinstance(directory, Export):
        if best:
            raise HopejaxError(
                f"best requires a run directory, got the export {directory.path}, which has only "
                "one set of weights."
            )
        metadata = directory.read_metadata()
        state = _restore_export_state(str(directory.path), metadata, directory.read_tensors())
        step, history = directory.read_progress()
        return state, Checkpoint({"step": np.asarray(step)}, history, confusions=[])
    latest = directory.checkpoints.restore_latest_checkpoint()
    if latest is None:
        raise HopejaxError(
            f"The run directory {directory.path} has no checkpoint yet: expected at least one in "
            "its checkpoints/ subdirectory. Train the run until it saves a checkpoint."
        )
    latest_step, checkpoint = latest
    best_step = find_best_step(checkpoint.history) if best else None
    if best_step is not None and best_step != latest_step:
        checkpoint = directory.checkpoints.restore(int(best_step))
    tree = unflatten_dict(checkpoint.arrays, sep="/")
    train_state = TrainState(**{field: tree.get(field) for field in TrainState._fields})
    return train_state.predictor, checkpoint


def has_weights(directory: RunDirectory | Export) -> bool:
    """Returns whether `directory` is an export, or a run with a checkpoint."""
    return isinstance(directory, Export) or bool(directory.checkpoints.all_steps())


def _restore_export_state(
    name: str, metadata: RunMetadata, tensors: dict[str, np.ndarray]
) -> InferenceState:
    """Returns the `tensors` of the export `name` as the state of the network in `metadata`.

    The shapes of a custom network's variables can be validated only when that network is given.

    Raises:
        HopejaxError: If a tensor is missing or unexpected, or has the wrong shape or dtype.
    """
    tensors = dict(tensors)
    for path, tensor in tensors.items():
        if not path.startswith(("params/", "normalization/")):
            continue
        if not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise HopejaxError(
                f"The tensor {path} in {name} must have a floating-point dtype, got {tensor.dtype}."
            )
        tensors[path] = tensor.astype(np.float32, copy=False)
    image_shape = metadata.image_shape
    if is_builtin_network(metadata.config):
        adapter = create_model_adapter(metadata.config, len(metadata.class_names), image_shape)
        variables = split_variables(adapter.shapes)
    else:
        tree = unflatten_dict(tensors, sep="/")
        variables = {field: tree.get(field) for field in ("params", "batch_stats", "collections")}
    normalization = {
        "mean": jax.ShapeDtypeStruct(image_shape, np.float32),
        "deviation": jax.ShapeDtypeStruct(image_shape[2:], np.float32),
    }
    return restore_pytree(InferenceState(**variables, normalization=normalization), tensors, name)


def restore_pytree(target: Any, arrays: dict[str, Any], workdir: str | Path) -> Any:
    """Returns a pytree with the structure of `target` and the values of `arrays`.

    Args:
        target: A pytree of arrays or shapes.
        arrays: The stored arrays, by path.
        workdir: The path that `arrays` were read from, for the error message.

    Raises:
        HopejaxError: If the paths or the shapes of `arrays` and `target` differ.
    """
    stored_shapes = {path: np.shape(array) for path, array in arrays.items()}
    target_shapes = {path: np.shape(leaf) for path, leaf in flatten_with_paths(target).items()}
    for path in sorted(stored_shapes | target_shapes):
        if stored_shapes.get(path) != target_shapes.get(path):
            raise HopejaxError(
                f"The weights in {workdir} do not match the network: for {path}, expected "
                f"{_format_shape(target_shapes.get(path))}, got "
                f"{_format_shape(stored_shapes.get(path))}."
            )
    return map_with_paths(lambda path, _: arrays[path], target)


def apply_warm_start(
    workdir: str, state: TrainState, class_names: tuple[str, ...], adapter: ModelAdapter
) -> TrainState:
    """Returns `state` with the weights and the input normalization of the run in `workdir`.

    Args:
        workdir: The path of the source run's directory, or of an export.
        state: The freshly initialized state of the new run.
        class_names: The new run's classes. If they differ from the source's, the classifier keeps
            its values from `state`.
        adapter: The new run's model.

    Raises:
        HopejaxError: If the source has no checkpoint, or its weights do not match the network.
    """
    metadata, source, _ = restore_run(workdir)
    image_shape = state.normalization["mean"].shape
    source = source._replace(normalization=resize_normalization(source.normalization, image_shape))
    if isinstance(adapter, BuiltinModelAdapter):
        layers = adapter.module.layers
        params = resize_dense_layers(layers, source.params, metadata.image_shape, image_shape)
        source = source._replace(params=params)
    arrays = flatten_with_paths(source)
    if metadata.class_names != class_names:
        for path, initial_value in flatten_with_paths(state.predictor).items():
            # The state nests all collections except params and batch_stats one level deeper.
            if path.removeprefix("collections/") in adapter.classifier_paths:
                arrays[path] = initial_value
    predictor = restore_pytree(state.predictor, arrays, workdir)
    averaged_params = None
    if state.averaged_params is not None:
        averaged_params = jax.tree.map(np.array, predictor.params)
    return state._replace(**predictor._asdict(), averaged_params=averaged_params)


def get_logged_kernels(metadata: RunMetadata, predictor: InferenceState) -> AxesByPath:
    """Returns the axes of the kernels whose orthogonality metrics a run logs, by path.

    Args:
        metadata: The run's metadata, which lists these kernels since run format 4 and export
            format 3.
        predictor: The run's weights, to which `config.mask` is applied for older formats.
    """
    if metadata.network.kernels is None:
        return select_constrained_kernels(predictor.params, metadata.config.mask)
    return metadata.network.kernels


def get_projections(metadata: RunMetadata, predictor: InferenceState) -> dict[str, np.ndarray]:
    """Returns the arrays of the kernels that `get_logged_kernels` selects, by layer name.

    Args:
        metadata: The run's metadata, which lists the kernels.
        predictor: The run's weights.

    Returns:
        One array per layer, whose last axis indexes the filters.
    """
    return unstack_kernels(predictor.params, get_logged_kernels(metadata, predictor))


def compute_weights_digest(predictor: InferenceState) -> str:
    """Returns a hash of all arrays of `predictor`, as 16 hexadecimal digits."""
    digest = hashlib.sha256()
    for array in jax.tree.leaves(predictor):
        digest.update(get_array_bytes(array))
    return digest.hexdigest()[:16]


def compute_run_digest(workdir: str | Path) -> str:
    """Returns the digest of the latest weights in `workdir`, or "" if it has no checkpoint."""
    if not workdir or not has_weights(open_run_or_export(workdir)):
        return ""
    return compute_weights_digest(restore_run(workdir).predictor)


def _format_shape(shape: tuple[int, ...] | None) -> str:
    return "no array" if shape is None else f"shape {shape}"

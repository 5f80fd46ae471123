"""Export of a trained model with `jax.export`, and the metadata that all export formats share."""

import functools
from typing import Any

import jax
import numpy as np
from jax import lax

from hopejax import ops
from hopejax.data.decoding.preprocess import Preprocessor
from hopejax.errors import HopejaxError
from hopejax.factory import get_preprocessing_options
from hopejax.inference.model import TrainedModel
from hopejax.models.adapter import ModelAdapter
from hopejax.models.custom import wrap_user_errors
from hopejax.runs.exports import FORMAT_VERSION, VERSION_KEY, get_export_preprocessing
from hopejax.runs.metadata import PretrainedInfo
from hopejax.runs.train_state import InferenceState, split_variables
from hopejax.support.text import escape_control_characters

_MAX_EXPORT_BYTES = 2 * 10**9  # FlatBuffers and Protocol Buffers both have 31-bit offsets.


def get_export_metadata(model: TrainedModel) -> dict[str, Any]:
    """Returns the class names, preprocessing and provenance of `model`, serializable as JSON."""
    options = get_preprocessing_options(model.config)
    metadata = {
        VERSION_KEY: FORMAT_VERSION,
        "class_names": model.class_names,
        "image_shape": model.image_shape,
        **get_export_preprocessing(model.config, model.image_shape),
        "preprocessing": Preprocessor(model.image_shape, **options).describe_steps(),
    }
    if model.readable_names != model.class_names:
        metadata["readable_names"] = model.readable_names
    if model.pretrained:
        metadata["pretrained"] = model.pretrained._asdict()
    return metadata


def format_pretrained_info(info: PretrainedInfo) -> str:
    """Formats the checkpoint name, revision and license in `info` as one printable line."""
    revision = f"@{info.revision}" if info.revision else ""
    return escape_control_characters(
        f"Pretrained weights: {info.name}{revision}, license {info.license or 'unknown'}"
    )


def prepare_model_for_export(model: TrainedModel) -> tuple[ModelAdapter, InferenceState]:
    """Returns the adapter and the inference state with which to export `model`.

    For a built-in network, batch normalization is folded into the kernels.

    Raises:
        HopejaxError: If `model` has no classifier, or more than 2 GB of weights.
    """
    model.require_classifier()
    byte_count = sum(leaf.nbytes for leaf in jax.tree.leaves(model.predictor))
    if byte_count > _MAX_EXPORT_BYTES:
        raise HopejaxError(
            f"model must have at most {_MAX_EXPORT_BYTES / 1e9:g} GB of weights to be exported, "
            f"got {byte_count / 1e9:.1f} GB."
        )
    adapter, variables = model.adapter.prepare_model_for_export(model.predictor.variables)
    return adapter, model.predictor._replace(**split_variables(variables))


def compute_export_logits(
    platform: str, adapter: ModelAdapter, state: InferenceState, pixels: jax.Array
) -> jax.Array:
    """Computes the logits of `pixels` in full precision, with the operations for `platform`.

    Args:
        platform: An argument of `ops.use_target_platform`. It selects the fastest operations for
            that platform, but the traced program runs on any platform.
        adapter: The network from `prepare_model_for_export`.
        state: Its variables and input normalization.
        pixels: uint8 images (N, H, W, C).

    Returns:
        A float32 array (N, classes).
    """
    with ops.use_target_platform(platform), ops.use_full_precision():
        return state.compute_logits(adapter, pixels)


def export_model(model: TrainedModel) -> jax.export.Exported:
    """Exports a model with `jax.export`, for CPU and CUDA.

    The weights and the input normalization are embedded. A built-in network's batch
    normalization is folded into its kernels.

    Args:
        model: A model from `load_model`.

    Returns:
        A function from uint8 pixels (batch, H, W, C) to float32 logits (batch, classes), for any
        batch size. Its `serialize()` method returns the bytes of a file.

    Raises:
        HopejaxError: If the model has no classifier, has more than 2 GB of weights, or cannot be
            traced with a symbolic batch size.

    Examples:
        >>> from hopejax.analysis import load_model
        >>> exported = export_model(load_model("runs/example"))
        >>> exported.call(np.zeros((4, 28, 28, 1), np.uint8)).shape
        (4, 10)
    """
    adapter, state = prepare_model_for_export(model)

    def compute_logits(pixels: jax.Array) -> jax.Array:
        return lax.platform_dependent(
            state,  # As an operand, the weights are stored once for both branches.
            pixels,
            cpu=functools.partial(compute_export_logits, "cpu", adapter),
            default=functools.partial(compute_export_logits, "gpu", adapter),
        )

    (batch_size,) = jax.export.symbolic_shape("batch")
    input_spec = jax.ShapeDtypeStruct((batch_size, *model.image_shape), np.uint8)
    with wrap_user_errors(f"Cannot export {adapter.name} with a symbolic batch size"):
        return jax.export.export(jax.jit(compute_logits), platforms=("cpu", "cuda"))(input_spec)

"""Export of a trained model to ONNX, using jax2onnx."""

import functools
import json
from collections.abc import Callable

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from hopejax.errors import HopejaxError
from hopejax.inference.export import (
    compute_export_logits,
    get_export_metadata,
    prepare_model_for_export,
)
from hopejax.inference.model import TrainedModel
from hopejax.models.custom import wrap_user_errors

_OPSET_VERSION = 21
# Relative to the largest logit. Rounding errors are far smaller, and conversion bugs far larger.
_RELATIVE_TOLERANCE = 1e-3


def export_onnx(model: TrainedModel) -> bytes:
    """Exports a model as an ONNX graph, and verifies its logits in ONNX Runtime.

    The graph maps `pixels`, uint8 (batch, H, W, C), to `logits`, float32 (batch, classes). Its
    metadata has the class names and the preprocessing. It requires the `onnx` extra.

    Args:
        model: A model from `load_model`.

    Returns:
        The contents of an .onnx file.

    Raises:
        HopejaxError: If the extra is not installed, the model has no classifier or more than 2 GB
            of weights, or jax2onnx fails or produces other logits than `model`.

    Examples:
        >>> import onnxruntime
        >>> from hopejax.analysis import load_model
        >>> session = onnxruntime.InferenceSession(export_onnx(load_model("runs/example")))
        >>> session.run(["logits"], {"pixels": np.zeros((4, 28, 28, 1), np.uint8)})[0].shape
        (4, 10)
    """
    try:
        import jax2onnx
        import onnxruntime
    except ImportError as error:
        raise HopejaxError(
            f"ONNX export requires the onnx extra, which cannot be imported ({error}). Run "
            'pip install ".[onnx]" in the hopejax repository.'
        ) from error
    adapter, state = prepare_model_for_export(model)
    error_prefix = f"jax2onnx cannot convert {adapter.name}"
    logits_fn = functools.partial(compute_export_logits, "portable", adapter, state)
    with wrap_user_errors(error_prefix):
        graph = jax2onnx.to_onnx(
            lambda pixels: _call_without_dead_code(logits_fn, pixels),
            [jax.ShapeDtypeStruct(("batch", *model.image_shape), np.uint8)],
            model_name="hopejax",
            opset=_OPSET_VERSION,
            input_names=["pixels"],
            output_names=["logits"],
        )
    for key, value in get_export_metadata(model).items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    content = graph.SerializeToString()

    # The converter silently mistranslates some operations.
    pixels = np.random.default_rng(0).integers(0, 256, (3, *model.image_shape), np.uint8)
    with wrap_user_errors(error_prefix):
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        (logits,) = session.run(None, {"pixels": pixels})
        expected_logits = model(pixels)
        max_difference = np.abs(logits - expected_logits).max()
    tolerance = _RELATIVE_TOLERANCE * np.abs(expected_logits).max()
    if not max_difference <= tolerance:  # This also rejects NaN.
        raise HopejaxError(
            f"{error_prefix} correctly: the logits in ONNX Runtime must match the model's within "
            f"{tolerance:.2g}, got a difference of {max_difference:.2g}. Export it as a .jax or a "
            ".safetensors file."
        )
    return content


def _call_without_dead_code(
    logits_fn: Callable[[jax.Array], jax.Array], pixels: jax.Array
) -> jax.Array:
    """Computes `logits_fn(pixels)` with only the operations that the result depends on.

    jax2onnx converts every traced operation. An NNX network also traces unused RNG streams and,
    through `nnx.bridge`, its initializers, whose `BitCast` requires a later opset.
    """
    traced = jax.make_jaxpr(logits_fn)(pixels)
    jaxpr, _ = dce_jaxpr(traced.jaxpr, [True], instantiate=True)
    (logits,) = jax.core.eval_jaxpr(jaxpr, traced.consts, pixels)
    return logits

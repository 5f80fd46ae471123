"""A factorized transformer without a classifier, from its conversion to its exports."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import hopejax
from hopejax.analysis import export_model, export_onnx, export_safetensors, load_model
from hopejax.conversion import convert, plan_transfer
from hopejax.conversion.sources import load_source_model
from hopejax.errors import HopejaxError
from hopejax.models.transformer import MODULE_NAME, VisionTransformer
from hopejax.training import train_and_evaluate
from tests.helpers.conversion import (
    assert_projections_orthonormal,
    assert_source_logits_match,
    compute_relative_error,
    create_random_pixels,
    read_pixels,
    write_two_class_dataset,
)
from tests.helpers.paths import FIXTURES_DIRECTORY
from tests.helpers.torch_checkpoints import write_checkpoint
from tests.helpers.torch_transformers import (
    compute_transformer_features,
    create_timm_transformer_config,
    create_transformer_state_dict,
)

pytestmark = pytest.mark.slow

STATE_DICT = create_transformer_state_dict(heads=())


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("transformer")
    write_checkpoint(directory / "checkpoint", STATE_DICT, create_timm_transformer_config())
    write_two_class_dataset(directory / "data", 10)
    return directory


@pytest.fixture(scope="module")
def conversion(directory):
    return convert(
        directory / "checkpoint", directory / "data", directory / "half", compute=0.9, steps=5
    )


@pytest.fixture(scope="module")
def finetuned_model(directory, conversion):
    fields = {"image_size": 16, "epochs": 6, "eval_every": 6, "learning_rate": 0.03, "workers": 0}
    config, data = plan_transfer(
        directory / "data", directory / "run", directory / "half", compute=1, **fields
    )
    train_and_evaluate(config, directory / "run", data)
    return load_model(directory / "run")


def test_convert_transformer_meets_budget_and_preserves_features(directory, conversion):
    layers, summary = conversion
    assert 0.85 < summary.compute <= 0.9
    model = load_model(directory / "half")
    assert sum(layer.multiply_adds for layer in layers) == model.adapter.multiply_adds
    assert_projections_orthonormal(model)
    ranks = {f"transformer/{layer.name}/projection": layer.rank for layer in layers if layer.rank}
    assert {name: kernel.shape[1] for name, kernel in model.projections.items()} == ranks

    pixels = read_pixels(model, directory / "data")
    state = model.predictor
    features = jax.jit(model.adapter.compute_features)(state.variables, state.normalize(pixels))
    assert compute_relative_error(features, compute_transformer_features(STATE_DICT, pixels)) < 0.3


def test_factorize_model_on_transformer_gives_variables_for_its_ranks(directory):
    source_model = load_source_model(directory / "checkpoint")
    transformer = VisionTransformer(source_model.layers[0].config)
    variables = {"params": source_model.params[MODULE_NAME]}
    module, factors = hopejax.factorize_model(transformer, variables, mask="^block_")
    images = np.random.default_rng(0).standard_normal((2, *source_model.image_shape), np.float32)
    actual = jax.jit(transformer.clone(ranks=tuple(module.ranks.items())).apply)(factors, images)
    assert_allclose(actual, jax.jit(transformer.apply)(variables, images), atol=1e-4)


def test_convert_transformer_with_unreachable_compute_names_the_minimum(directory):
    with pytest.raises(HopejaxError, match=r"compute must be >= 0\.6\d+ for .*checkpoint"):
        convert(directory / "checkpoint", directory / "data", directory / "none", compute=0.1)


def test_finetuned_transformer_at_other_size_classifies_training_images(directory, finetuned_model):
    assert finetuned_model.image_shape == (16, 16, 3)
    assert finetuned_model.config.optimizer == "adamw"
    labels = finetuned_model(read_pixels(finetuned_model, directory / "data")).argmax(1)
    assert (labels == np.repeat([0, 1], 10)).mean() >= 0.9


def test_finetuned_transformer_exports_to_safetensors_and_jax(finetuned_model, tmp_path):
    pixels = create_random_pixels(16)
    expected = finetuned_model(pixels)
    assert_allclose(export_model(finetuned_model).call(pixels), expected, atol=1e-4)
    (tmp_path / "net.safetensors").write_bytes(export_safetensors(finetuned_model))
    assert_source_logits_match(load_source_model(tmp_path / "net.safetensors"), pixels, expected)


def test_finetuned_transformer_exports_to_onnx(finetuned_model):
    onnxruntime = pytest.importorskip("onnxruntime")
    pixels = create_random_pixels(16)
    (logits,) = onnxruntime.InferenceSession(export_onnx(finetuned_model)).run(
        None, {"pixels": pixels}
    )
    assert_allclose(logits, finetuned_model(pixels), atol=1e-4)


def test_load_model_with_stored_format_10_transformer_gives_recorded_logits():
    """Users have such runs, so never regenerate the fixture."""
    logits = load_model(FIXTURES_DIRECTORY / "runs/format_10")(create_random_pixels(16)[:1])
    assert_allclose(logits, [[-0.715332, 1.434290, -1.213527, 0.611650, 0.146416]], atol=1e-4)

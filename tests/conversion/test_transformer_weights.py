import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from safetensors.numpy import save_file

from hopejax.conversion import transformer_weights
from hopejax.conversion.sources import load_source_model
from hopejax.errors import HopejaxError
from tests.helpers.conversion import assert_source_logits_match, create_random_pixels
from tests.helpers.torch_checkpoints import PREPROCESSING, write_checkpoint
from tests.helpers.torch_transformers import (
    DINOV2_NAMES,
    FEATURES,
    HEADS,
    PROCESSOR,
    TORCHVISION_NAMES,
    VIT_NAMES,
    compute_transformer_logits,
    create_timm_transformer_config,
    create_transformer_state_dict,
    rename_state_dict,
    write_transformers_checkpoint,
)

pytestmark = pytest.mark.slow

STATE_DICT = create_transformer_state_dict()
TIMM_CONFIG = create_timm_transformer_config()
PIXELS = create_random_pixels(32)


def test_load_source_model_with_timm_mean_pooling_and_registers_gives_reference_logits(tmp_path):
    tensors = create_transformer_state_dict(tokens={"reg_token": 2}, embedded_tokens=0)
    config = create_timm_transformer_config(global_pool="avg", model_args={"num_heads": 2})
    source = write_checkpoint(tmp_path, tensors, config)
    with pytest.raises(HopejaxError, match=r"model_args\.fc_norm must be True"):
        load_source_model(source)
    write_checkpoint(
        tmp_path, {k.replace("norm.", "fc_norm."): v for k, v in tensors.items()}, config
    )
    expected = compute_transformer_logits(tensors, PIXELS, pooling="mean", heads=2)
    assert_source_logits_match(load_source_model(source), PIXELS, expected)


def test_load_source_model_with_distilled_deit_averages_both_classifiers(tmp_path):
    tensors = create_transformer_state_dict(
        heads=("head", "head_dist"), tokens={"dist_token": 1}, embedded_tokens=2
    )
    renamed = rename_state_dict(tensors, VIT_NAMES, "deit.")
    processor = PROCESSOR | {"size": 36, "crop_size": 32}
    write_transformers_checkpoint(tmp_path, renamed, processor, model_type="deit", layer_norm_eps=1)
    expected = compute_transformer_logits(tensors, PIXELS, pooling="two_tokens", epsilon=1)
    assert_source_logits_match(load_source_model(tmp_path), PIXELS, expected)


@pytest.mark.parametrize("register_count", [0, 2])
def test_load_source_model_with_dinov2_resizes_position_embedding(tmp_path, register_count):
    tokens = {"reg_token": register_count} if register_count else {}
    tensors = create_transformer_state_dict(
        head_features=2 * FEATURES, tokens=tokens, is_dinov2=True
    )
    model_type = "dinov2_with_registers" if register_count else "dinov2"
    names = DINOV2_NAMES | {"fc1": "weights_in", "fc2": "weights_out"}
    renamed = rename_state_dict(tensors, names, f"{model_type}.")
    renamed[f"{model_type}.embeddings.mask_token"] = np.zeros((1, FEATURES), np.float32)
    processor = PROCESSOR | {"crop_size": 24}
    write_transformers_checkpoint(
        tmp_path, renamed, processor, model_type=model_type, use_swiglu_ffn=True
    )
    pixels = create_random_pixels(24)
    expected = compute_transformer_logits(
        tensors, pixels, pooling="token_and_mean", antialias=bool(register_count)
    )
    assert_source_logits_match(load_source_model(tmp_path), pixels, expected)


def test_load_source_model_with_three_libraries_names_gives_same_params(tmp_path, monkeypatch):
    timm_model = load_source_model(write_checkpoint(tmp_path / "timm", STATE_DICT, TIMM_CONFIG))
    assert_source_logits_match(timm_model, PIXELS, compute_transformer_logits(STATE_DICT, PIXELS))
    transformers_model = load_source_model(write_transformers_checkpoint(tmp_path / "transformers"))
    assert_equal(transformers_model.params, timm_model.params)
    assert_allclose(transformers_model.normalization["mean"], timm_model.normalization["mean"])

    monkeypatch.setitem(transformer_weights._TORCHVISION_HEAD_COUNTS, FEATURES, HEADS)
    tensors = rename_state_dict(STATE_DICT, TORCHVISION_NAMES)
    torchvision_model = load_source_model(write_checkpoint(tmp_path, tensors, PREPROCESSING))
    assert_equal(torchvision_model.params, timm_model.params)
    assert torchvision_model.config.transformer == timm_model.config.transformer


@pytest.mark.parametrize("names", [None, TORCHVISION_NAMES], ids=["timm", "torchvision"])
def test_load_source_model_with_unknown_head_count_or_size_requires_config(
    tmp_path, monkeypatch, names
):
    monkeypatch.setitem(transformer_weights._TORCHVISION_HEAD_COUNTS, FEATURES, HEADS)
    tensors = rename_state_dict(STATE_DICT, names) if names else STATE_DICT
    save_file(tensors, tmp_path / "net.safetensors")
    with pytest.raises(HopejaxError, match=r"requires a config\.json"):
        load_source_model(tmp_path / "net.safetensors")


@pytest.mark.parametrize(
    ("changes", "fields", "message"),
    [
        ({"blocks.0.attn.q_norm.weight": np.ones(4)}, {}, "unexpected keys '.*q_norm.weight'"),
        ({"blocks.1.mlp.fc1.weight": np.ones((7, 12))}, {}, r"shape \(20, 12\), got \(7, 12\)"),
        ({"pos_embed": np.ones((1, 21, 12))}, {}, "square grid, got 21 positions"),
        ({"classifier.weight": np.ones((5, 12))}, {}, "for the same parameter"),
        ({}, {"global_pool": "map"}, "global_pool must be .* got 'map'"),
        ({}, {"model_args": {"num_heads": 5}}, "heads .* divisor of features=12, got 5"),
        ({}, {"model_args": {"act_layer": "quick_gelu"}}, "act_layer must be .* 'quick_gelu'"),
        ({}, {"model_args": {"pre_norm": True}}, "model_args.pre_norm must be False"),
        ({}, {"architecture": "vit_base_patch16_clip_224"}, "got 'vit_base_patch16_clip_224'"),
        ({}, {"architecture": "resnet50"}, "architecture must be vit .* got resnet50"),
    ],
)
def test_load_source_model_with_unsupported_transformer_raises(tmp_path, changes, fields, message):
    config = create_timm_transformer_config(**fields)
    with pytest.raises(HopejaxError, match=message):
        load_source_model(write_checkpoint(tmp_path, STATE_DICT | changes, config))

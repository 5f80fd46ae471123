import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors import safe_open

from hopejax.analysis import load_model, plan_finetuning, predict_files
from hopejax.conversion import convert
from hopejax.conversion.sources import load_source_model
from hopejax.data import read_image
from hopejax.errors import HopejaxError
from hopejax.runs.metadata import PretrainedInfo
from tests.helpers.conversion import (
    assert_source_logits_match,
    create_random_pixels,
    write_smooth_images,
)
from tests.helpers.torch_checkpoints import (
    CLASS_NAMES,
    compute_resnet_logits,
    compute_vgg_logits,
    create_resnet_state_dict,
    create_timm_config,
    create_vgg_state_dict,
    write_checkpoint,
)

pytestmark = pytest.mark.slow

STATE_DICT = create_resnet_state_dict()


def test_convert_resnet_to_baseline_gives_pytorch_logits(
    resnet_checkpoint, calibration_directory, tmp_path
):
    convert(resnet_checkpoint, calibration_directory, tmp_path, variant="baseline", holdout=0)
    model = load_model(tmp_path)
    pixels = create_random_pixels(32)
    expected = compute_resnet_logits(STATE_DICT, pixels)
    assert expected.std(0).max() > 0.01
    assert_allclose(model(pixels), expected, atol=1e-4)
    assert list(model.class_names) == CLASS_NAMES
    assert model.config.resize_size == 40


@pytest.mark.parametrize("platform", ["gpu", "portable"])
def test_load_source_model_with_resnet_at_odd_size_gives_pytorch_logits(tmp_path, platform):
    config = create_timm_config({"input_size": [3, 37, 37]})
    source_model = load_source_model(write_checkpoint(tmp_path, STATE_DICT, config))
    pixels = create_random_pixels(37)
    expected = compute_resnet_logits(STATE_DICT, pixels)
    assert_source_logits_match(source_model, pixels, expected, platform)


@pytest.mark.parametrize(
    "dense_names",
    [
        ("pre_logits.fc1", "pre_logits.fc2", "head.fc"),
        ("classifier.0", "classifier.3", "classifier.6"),
    ],
    ids=["timm", "torchvision"],
)
def test_load_source_model_with_vgg_gives_pytorch_logits(tmp_path, dense_names):
    tensors = create_vgg_state_dict(dense_names)
    config = create_timm_config({"input_size": [3, 64, 64]}, architecture="vgg16")
    source_model = load_source_model(write_checkpoint(tmp_path, tensors, config))
    pixels = create_random_pixels(64)
    expected = compute_vgg_logits(tensors, pixels, dense_names)
    assert_source_logits_match(source_model, pixels, expected)


def test_load_source_model_with_vgg_at_odd_feature_size_raises(tmp_path):
    tensors = {"features.0.weight": np.ones((4, 3, 3, 3), "f4"), "head.fc.weight": np.eye(2)}
    config = {"architecture": "vgg16", "input_size": [3, 200, 200]}
    with pytest.raises(HopejaxError, match="input_size must be a multiple of 32"):
        load_source_model(write_checkpoint(tmp_path, tensors, config))


@pytest.mark.parametrize(
    "rename_fn",
    [
        lambda key: f"module.{key}",
        lambda key: f"module._orig_mod.{key}",
        lambda key: f"model.backbone.{key}",
        lambda key: key.replace("layer1.", "layer1._orig_mod."),
    ],
)
def test_load_source_model_with_wrapped_keys_gives_same_params(
    resnet_checkpoint, tmp_path, rename_fn
):
    tensors = {rename_fn(key): tensor for key, tensor in STATE_DICT.items()}
    source_model = load_source_model(write_checkpoint(tmp_path, tensors))
    np.testing.assert_equal(source_model.params, load_source_model(resnet_checkpoint).params)


@pytest.mark.parametrize(
    ("prefixes", "message"),
    [
        (("", "module."), "for the same parameter"),
        (("net.", "net_ema."), "must have the prefix 'net.', got 'net_ema."),
    ],
)
def test_load_source_model_with_two_networks_in_one_file_raises(tmp_path, prefixes, message):
    tensors = {prefix + key: tensor for prefix in prefixes for key, tensor in STATE_DICT.items()}
    with pytest.raises(HopejaxError, match=message):
        load_source_model(write_checkpoint(tmp_path, tensors))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer1.1.conv3.weight": np.ones((8, 8, 3, 3), "f4")}, "must have 21 kernels, got 22"),
        ({"blocks.0.qkv.weight": np.ones((8, 8), "f4")}, "must start with .* got 'blocks.0.qkv'"),
        ({"layer1.0.se.gamma": np.ones(8, "f4")}, "unexpected keys 'layer1.0.se.gamma'"),
        ({"layer2.0.conv2.weight": np.ones((16, 4, 3, 3), "f4")}, r"got \(16, 4, 3, 3\)"),
        (
            {"layer2.0.conv2.weight": np.ones((16, 16, 3, 3), "i1")},
            "floating-point dtype, got int8",
        ),
        ({"bn1.bias": np.full(8, np.nan, "f4")}, "bn1.bias must be finite"),
        ({"bn1.running_var": None}, "lacks the key 'bn1.running_var'"),
        ({"bn1.running_var": -np.ones(8, "f4")}, "bn1.running_var must be >= 0, got -1"),
        ({"fc.weight": np.ones((7, 64), "f4")}, "id2label must have 7 entries, got 5"),
    ],
)
def test_load_source_model_with_invalid_state_dict_raises(tmp_path, changes, message):
    tensors = {key: tensor for key, tensor in (STATE_DICT | changes).items() if tensor is not None}
    with pytest.raises(HopejaxError, match=message):
        load_source_model(write_checkpoint(tmp_path, tensors))


def test_load_source_model_with_grayscale_stem_averages_mean_and_std(tmp_path):
    tensors = STATE_DICT | {"conv1.weight": STATE_DICT["conv1.weight"][:, :1].copy()}
    config = create_timm_config(model_args={"in_chans": 1})
    normalization = load_source_model(write_checkpoint(tmp_path, tensors, config)).normalization
    assert_allclose(normalization["mean"], np.full((32, 32, 1), 127.5), rtol=1e-6)
    assert_allclose(normalization["deviation"], [63.75], rtol=1e-6)


def test_load_source_model_with_label_offset_drops_leading_classifier_rows(tmp_path):
    config = create_timm_config({"label_offset": 1}, num_classes=4)
    source_model = load_source_model(write_checkpoint(tmp_path, STATE_DICT, config))
    classifier = source_model.params["model_21"]
    np.testing.assert_equal(classifier["kernel"], STATE_DICT["fc.weight"][1:].T)
    np.testing.assert_equal(classifier["bias"], STATE_DICT["fc.bias"][1:])


def test_convert_with_single_logit_predicts_sigmoid_and_exports_provenance(
    run_cli, calibration_directory, tmp_path
):
    tensors = create_resnet_state_dict(num_classes=1)
    config = create_timm_config(
        {"crop_mode": "squash", "license": "cc-by-nc-4.0"},
        label_names=["defect"],
        label_descriptions={"defect": "cracked"},
    )
    source = write_checkpoint(tmp_path / "checkpoint", tensors, config)
    workdir = tmp_path / "run"
    flags = [f"--images={calibration_directory}", "--compute=1", f"--workdir={workdir}"]
    assert run_cli("convert", source, *flags)[0] == 0
    model = load_model(workdir)
    image_file = calibration_directory / "0-0.png"
    pixels = read_image(image_file, (32, 32, 3), 40, interpolation="bicubic", crop_mode="squash")
    np.testing.assert_array_equal(model.read(image_file), pixels)
    sigmoid = 1 / (1 + np.exp(-compute_resnet_logits(tensors, pixels[None]).item()))
    (prediction,) = predict_files(model, [image_file])
    assert prediction.top == pytest.approx({"defect": sigmoid, "not defect": 1 - sigmoid}, rel=1e-4)

    export_file = tmp_path / "net.safetensors"
    assert "license cc-by-nc-4.0" in run_cli("export", workdir, "--output", export_file)[1]
    with safe_open(export_file, "numpy") as file:
        metadata = {key: json.loads(value) for key, value in file.metadata().items()}
    assert metadata["readable_names"] == ["not defect", "cracked"]
    assert (metadata["interpolation"], metadata["crop_mode"]) == ("bicubic", "squash")
    expected_info = PretrainedInfo("checkpoint", "", "cc-by-nc-4.0", {"defect": "cracked"})
    assert load_source_model(export_file).pretrained == expected_info


def test_convert_without_classifier_allows_only_finetuning(
    run_cli, calibration_directory, tmp_path
):
    backbone = {key: tensor for key, tensor in STATE_DICT.items() if not key.startswith("fc.")}
    timm_config = create_timm_config(num_classes=0, global_pool="")
    source = write_checkpoint(tmp_path / "checkpoint", backbone, timm_config)
    workdir = tmp_path / "run"
    assert convert(source, calibration_directory, workdir, compute=1).summary.agreement is None
    for arguments in (["predict", workdir, calibration_directory], ["export", workdir]):
        status, output, messages = run_cli(*arguments)
        assert (status, output) == (1, "")
        assert "without a classifier" in messages
    shutil.copytree(calibration_directory, tmp_path / "data" / "ant")
    write_smooth_images(tmp_path / "data" / "bee", 5, seed=3)
    config, dataset = plan_finetuning(workdir, tmp_path / "data")
    assert dataset.class_names == ("ant", "bee")
    assert config.interpolation == "bicubic"

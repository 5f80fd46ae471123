from pathlib import Path

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import save_file

from hopejax.conversion.sources import load_source_model
from hopejax.errors import HopejaxError
from tests.helpers.paths import FIXTURES_DIRECTORY
from tests.helpers.torch_checkpoints import CLASS_NAMES, create_resnet_state_dict, write_checkpoint

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_load_source_model_with_1000_classes_and_no_config_assumes_imagenet(tmp_path, dtype):
    tensors = create_resnet_state_dict(num_classes=1000)
    half_tensors = {key: tensor.astype(dtype) for key, tensor in tensors.items()}
    save_file(half_tensors, tmp_path / "net.safetensors")
    (tmp_path / "config.json").write_text("an unrelated file")
    source_model = load_source_model(tmp_path / "net.safetensors")
    assert source_model.class_names[::999] == ("n01440764", "n15075141")
    assert (source_model.image_shape, source_model.config.resize_size) == ((224, 224, 3), 256)
    assert source_model.config.interpolation == "bilinear"
    assert_allclose(source_model.normalization["mean"][0, 0], [123.675, 116.28, 103.53], rtol=1e-6)
    classifier_kernel = source_model.params["model_21"]["kernel"]
    assert_allclose(classifier_kernel, tensors["fc.weight"].T, rtol=0.01, atol=1e-6)


def test_load_source_model_with_renamed_weights_file_reads_adjacent_timm_config(tmp_path):
    write_checkpoint(tmp_path)
    weights_file = (tmp_path / "model.safetensors").rename(tmp_path / "best.safetensors")
    assert load_source_model(weights_file).class_names == tuple(CLASS_NAMES)


def test_load_source_model_with_export_format_2_keeps_preprocessing_and_license():
    """Users have such files, so never regenerate the fixtures. Both have the same network."""
    format_1 = load_source_model(FIXTURES_DIRECTORY / "exports/format_1.safetensors")
    format_2 = load_source_model(FIXTURES_DIRECTORY / "exports/format_2.safetensors")
    expected_bias = format_1.params["model_1"]["bias"]
    assert_allclose(format_2.params["model_1"]["bias"], expected_bias, rtol=0, atol=1e-5)
    assert (format_1.config.interpolation, format_1.config.crop_mode) == ("fast", "center")
    assert (format_2.config.interpolation, format_2.config.crop_mode) == ("bicubic", "squash")
    assert format_1.pretrained is None
    assert format_2.pretrained[:3] == ("example/tiny", "0" * 40, "mit")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("net.pth", "never opens one"),
        ("truncated.safetensors", "Check that the file is complete"),
        ("empty.safetensors", "a VGG, a ResNet or a vision transformer, got no keys"),
        ("models/missing.safetensors", "does not exist"),
        ("runs/mistyped", "got runs/mistyped, which does not exist"),
        ("resnet18", "such as timm/resnet18.tv_in1k"),
        ("runs", "not a hopejax run directory"),
    ],
)
def test_load_source_model_with_invalid_path_raises_without_downloading(
    resnet_checkpoint, tmp_path, monkeypatch, source, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None, raising=False)
    content = (resnet_checkpoint / "model.safetensors").read_bytes()
    Path("truncated.safetensors").write_bytes(content[:-9])
    Path("runs").mkdir()
    save_file({}, "empty.safetensors")
    with pytest.raises(HopejaxError, match=message):
        load_source_model(source)

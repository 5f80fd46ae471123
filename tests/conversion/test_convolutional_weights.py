import re

import numpy as np
import pytest
from numpy.testing import assert_equal

from hopejax.conversion.sources import load_source_model
from hopejax.errors import HopejaxError
from tests.helpers.conversion import assert_source_logits_match, create_random_pixels
from tests.helpers.torch_checkpoints import (
    PREPROCESSING,
    compute_resnet_logits,
    create_resnet_state_dict,
    write_checkpoint,
)
from tests.helpers.torch_transformers import PROCESSOR, write_transformers_checkpoint

pytestmark = pytest.mark.slow

RESNET50_STATE_DICT = create_resnet_state_dict(depths=(3, 4, 6, 3), is_bottleneck=True)


def get_transformers_key(key):
    if key.startswith("fc."):
        return key.replace("fc", "classifier.1")
    stage, block, kind, number, name = re.fullmatch(
        r"(?:layer(\d)\.(\d)\.)?(conv|bn|downsample\.)(\d)\.(\w+)", key
    ).groups()
    module = "convolution" if kind == "conv" or number == "0" else "normalization"
    if stage is None:
        return f"resnet.embedder.embedder.{module}.{name}"
    layer = "shortcut" if kind == "downsample." else f"layer.{int(number) - 1}"
    return f"resnet.encoder.stages.{int(stage) - 1}.layers.{block}.{layer}.{module}.{name}"


def test_load_source_model_with_resnet50_under_both_names_gives_pytorch_logits(tmp_path):
    source_model = load_source_model(write_checkpoint(tmp_path, RESNET50_STATE_DICT, PREPROCESSING))
    assert source_model.config.network == "resnet50"
    pixels = create_random_pixels(32)
    expected = compute_resnet_logits(RESNET50_STATE_DICT, pixels)
    assert_source_logits_match(source_model, pixels, expected)

    tensors = {get_transformers_key(key): tensor for key, tensor in RESNET50_STATE_DICT.items()}
    write_transformers_checkpoint(tmp_path, tensors, PROCESSOR, model_type="resnet")
    assert_equal(load_source_model(tmp_path).params, source_model.params)


def test_load_source_model_without_architecture_counts_resnet_blocks(tmp_path):
    write_checkpoint(tmp_path, create_resnet_state_dict(depths=(3, 4, 6, 3)), PREPROCESSING)
    assert load_source_model(tmp_path).config.network == "resnet34"
    tensors = create_resnet_state_dict(is_bottleneck=True)
    with pytest.raises(HopejaxError, match=r"got one with \(2, 2, 2, 2\) bottleneck blocks"):
        load_source_model(write_checkpoint(tmp_path, tensors, PREPROCESSING))


def test_load_source_model_with_vgg11_batch_norm_folds_it_into_each_convolution(tmp_path):
    # The indices of the convolutions in torchvision's vgg11_bn, and their channels at width 1/64.
    indices = [0, 4, 8, 11, 15, 18, 22, 25]
    channels = [3, 1, 2, 4, 4, 8, 8, 8, 8]
    shapes = {"classifier.0.weight": (4096, 8), "classifier.3.weight": (4096, 4096)}
    tensors = {key: np.zeros(shape, np.float16) for key, shape in shapes.items()}
    for index, in_features, features in zip(indices, channels, channels[1:], strict=False):
        tensors[f"features.{index}.weight"] = np.ones((features, in_features, 3, 3), np.float32)
        tensors[f"features.{index}.bias"] = np.full(features, 5, np.float32)
        norm = {"weight": 6, "bias": index, "running_mean": 3, "running_var": 4 - 1e-5}
        for name, value in norm.items():
            tensors[f"features.{index + 1}.{name}"] = np.full(features, value, np.float32)
    source_model = load_source_model(write_checkpoint(tmp_path, tensors, PREPROCESSING))
    assert source_model.config.network == "vgg11"
    for number, index in enumerate(indices, 1):
        params = source_model.params[f"model_{number}"]
        assert params["kernel"] == pytest.approx(3)
        assert params["bias"] == pytest.approx(index + 3 * (5 - 3))


def test_load_source_model_with_max_pooled_backbone_raises(tmp_path):
    tensors = {key: tensor for key, tensor in RESNET50_STATE_DICT.items() if "fc." not in key}
    with pytest.raises(HopejaxError, match="global_pool must be 'avg', got 'max'"):
        load_source_model(write_checkpoint(tmp_path, tensors, {"global_pool": "max"}))

import numpy as np
import pytest

from hopejax.conversion.source_model import PREPROCESSING_FIELDS
from hopejax.conversion.sources import load_source_model
from hopejax.errors import HopejaxError
from tests.helpers.torch_checkpoints import (
    CLASS_NAMES,
    PREPROCESSING,
    create_resnet_state_dict,
    create_timm_config,
    write_checkpoint,
)

pytestmark = pytest.mark.slow

STATE_DICT = create_resnet_state_dict()


def load_resnet(directory, timm_config):
    return load_source_model(write_checkpoint(directory, STATE_DICT, timm_config))


def get_preprocessing(source_model):
    return tuple(source_model.config[field] for field in PREPROCESSING_FIELDS)


def test_timm_config_in_flat_layout_equals_nested_layout(tmp_path):
    fields = PREPROCESSING | {"interpolation": "lanczos", "crop_mode": "squash"}
    nested = load_resnet(tmp_path, create_timm_config(fields, label_names=CLASS_NAMES))
    flat_config = {"architecture": "resnet18.a1_in1k", "labels": CLASS_NAMES, "url": "", **fields}
    flat = load_resnet(tmp_path, flat_config)
    assert get_preprocessing(flat) == get_preprocessing(nested) == (32, 40, "lanczos", "squash")
    assert flat.class_names == nested.class_names == tuple(CLASS_NAMES)
    np.testing.assert_equal(flat.normalization, nested.normalization)


def test_timm_config_with_null_or_default_fields_gives_timm_defaults(tmp_path):
    model_args = {"drop_rate": 0.2, "act_layer": "relu", "aa_layer": None, "global_pool": "avg"}
    fields = {"crop_pct": None, "interpolation": None, "test_input_size": [3, 288, 288]}
    source_model = load_resnet(tmp_path, create_timm_config(fields, model_args=model_args))
    assert get_preprocessing(source_model) == (32, 36, "bicubic", "center")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"pretrained_cfg": {"label_names": list("abcde")}}, "a,b,c,d,e"),
        (
            {"pretrained_cfg": {"label_names": CLASS_NAMES}, "label_names": list("abcde")},
            "a,b,c,d,e",
        ),
        ({"label_names": dict(zip("43210", "abcde", strict=True))}, "e,d,c,b,a"),
        ({"label_names": {"1": "a", "3": "b"}}, "0,a,2,b,4"),
        ({"label_names": list("abcad")}, "a (0),b,c,a (3),d"),
        ({"label_names": []}, "0,1,2,3,4"),
    ],
)
def test_timm_config_with_label_names_gives_class_names_in_logit_order(tmp_path, fields, expected):
    assert ",".join(load_resnet(tmp_path, create_timm_config(**fields)).class_names) == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"global_pool": "max"}, "global_pool must be 'avg', got 'max'"),
        ({"model_args": {"global_pool": "avgmax"}}, "global_pool must be 'avg', got 'avgmax'"),
        ({"model_args": {"act_layer": "gelu"}}, "model_args.act_layer must be 'relu', got 'gelu'"),
        ({"model_args": {"output_stride": 8}}, "model_args.output_stride must be 32, got 8"),
        ({"model_args": {"aa_layer": "avg"}}, "model_args.aa_layer is not implemented"),
        ({"model_args": [1]}, "model_args must be a JSON object"),
        ({"architecture": "vgg16"}, "architecture must be resnet18 .* got vgg16"),
        ({"num_classes": 7}, "fc.weight must have .* got 5 rows .* num_classes=7"),
        ({"label_names": ["a", "b"]}, "id2label must have 5 entries, got 2"),
        ({"label_names": {"5": "a"}}, "id2label must have 5 entries, got 6"),
        ({"label_names": {"cat": 0}}, "label_names must be a list, or a mapping from class index"),
        ({"pretrained_cfg": {"input_size": [3, 32, 48]}}, r"input_size must be .* \[3, 32, 48\]"),
        ({"pretrained_cfg": {"crop_mode": "border"}}, "crop_mode must be .* got 'border'"),
        ({"pretrained_cfg": {"crop_pct": 1.15}}, "crop_pct must be .* got 1.15"),
        ({"pretrained_cfg": {"interpolation": "random"}}, "interpolation must be .* 'random'"),
        ({"pretrained_cfg": {"std": [1, 0, 1]}}, "std must be positive"),
        ({"pretrained_cfg": {"mean": [0, float("nan"), 0]}}, "mean must be a list of numbers"),
        ({"pretrained_cfg": {"custom_load": "hf"}}, "custom_load must be False"),
        ({"pretrained_cfg": {"hf_hub_filename": "ema.safetensors"}}, "hf_hub_filename must be"),
        ({"pretrained_cfg": {"bgr": True}}, "bgr is not a field of a timm config"),
    ],
)
def test_timm_config_with_unsupported_field_raises_naming_it(tmp_path, fields, message):
    with pytest.raises(HopejaxError, match=message):
        load_resnet(tmp_path, create_timm_config(**fields))

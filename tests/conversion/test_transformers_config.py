import pytest
from numpy.testing import assert_allclose

from hopejax.conversion.sources import load_source_model
from hopejax.conversion.transformers_config import parse_transformers_config
from hopejax.data.formats.imagenet import get_display_names, load_wordnet_ids
from hopejax.errors import HopejaxError
from tests.helpers.hub import COMMIT, serve_hub
from tests.helpers.torch_transformers import write_transformers_checkpoint


def parse_config(processor=(), **fields):
    return parse_transformers_config({"model_type": "vit"} | fields, lambda: dict(processor))


@pytest.mark.parametrize(
    ("model_type", "processor", "expected"),
    [
        ("vit", {"size": 224}, (224, 224, "bilinear", "squash")),
        ("vit", {"size": [96, 96], "resample": 1}, (96, 96, "lanczos", "squash")),
        (
            "vit",
            {"feature_extractor_type": "DeiTFeatureExtractor"},
            (224, 256, "bicubic", "squash"),
        ),
        ("deit", {"size": {"height": 64, "width": 64}, "do_center_crop": False}, (64, 64)),
        ("dinov2", {"size": {"shortest_edge": 256}}, (224, 256, "bicubic", "center_floor")),
        ("dinov2", {"size": {"shortest_edge": 227, "longest_edge": None}}, (224, 227)),
        ("resnet", {"size": 224, "crop_pct": 0.9}, (224, 248, "bicubic", "center_floor")),
        ("resnet", {"size": 384}, (384, 384, "bicubic", "squash")),
    ],
)
def test_parse_transformers_config_with_each_processor_gives_its_geometry(
    model_type, processor, expected
):
    config = parse_config(processor, model_type=model_type)
    actual = (config.image_size, config.resize_size, config.interpolation, config.crop_mode)
    assert actual[: len(expected)] == expected


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        ({}, (51 / 255 - 0.5) / 0.5),
        ({"do_normalize": False}, 51 / 255),
        ({"do_rescale": False, "image_mean": [11], "image_std": [8]}, (51 - 11) / 8),
        ({"rescale_factor": 0.1}, (5.1 - 0.5) / 0.5),
    ],
)
def test_parse_transformers_config_with_rescaling_normalizes_pixel_value(processor, expected):
    config = parse_config(processor)
    assert_allclose((51 / 255 - config.mean[0]) / config.std[0], expected)


def test_parse_transformers_config_with_imagenet_labels_gives_wordnet_ids():
    wordnet_ids = load_wordnet_ids()
    id2label = {str(index): name for index, name in enumerate(get_display_names(wordnet_ids))}
    assert parse_config(id2label=id2label).label_names == list(wordnet_ids)
    assert parse_config(id2label={"1": "dog", "0": "cat"}).label_names == {0: "cat", 1: "dog"}


@pytest.mark.parametrize(
    ("fields", "processor", "message"),
    [
        ({"model_type": "swin"}, {}, "model_type must be .* got 'swin'"),
        ({"hidden_act": "relu"}, {}, "hidden_act must be .* got 'relu'"),
        ({"layer_norm_eps": "small"}, {}, "layer_norm_eps must be a number"),
        ({"pruned_heads": {"0": [1]}}, {}, "pruned_heads must be"),
        ({"auto_map": {"AutoModel": "custom.Model"}}, {}, "auto_map must be"),
        ({"problem_type": "regression"}, {}, "problem_type must be .* got 'regression'"),
        ({"model_type": "resnet", "hidden_act": "gelu"}, {}, "hidden_act must be 'relu'"),
        ({"model_type": "resnet", "depths": [2, 2, 2, 2]}, {}, r"depths .* \[2, 2, 2, 2\]"),
        ({"model_type": "resnet", "downsample_in_bottleneck": True}, {}, "in_bottleneck must be"),
        ({"model_type": "resnet", "downsample_in_first_stage": True}, {}, "first_stage must be"),
        ({}, {"image_processor_type": "CLIPImageProcessor"}, "got 'CLIPImageProcessor'"),
        ({}, {"do_resize": False}, "do_resize must be True"),
        ({}, {"do_pad": True}, "do_pad must be False"),
        ({}, {"resample": 9}, "resample must be .* got 9"),
        ({}, {"image_std": [1, 0, 1]}, "image_std must be positive"),
        ({}, {"size": {"height": 224, "width": 112}}, "size must be .* equal height and width"),
        ({}, {"size": {"shortest_edge": 224, "longest_edge": 300}}, "size must be .*longest_edge"),
        ({}, {"size": {"shortest_edge": 224}}, "size must be a square if do_center_crop is false"),
        ({"model_type": "deit"}, {"size": 200}, "crop_size must be at most size=200, got 224"),
        ({"model_type": "deit"}, {"size": 227}, "crop_size must be an even number"),
    ],
)
def test_parse_transformers_config_with_unsupported_field_raises_naming_it(
    fields, processor, message
):
    with pytest.raises(ValueError, match=message):
        parse_config(processor, **fields)


def test_load_source_model_with_fewer_layers_in_config_or_no_processor_raises(tmp_path):
    write_transformers_checkpoint(tmp_path, num_hidden_layers=1)
    with pytest.raises(HopejaxError, match="num_hidden_layers must be 2, got 1"):
        load_source_model(tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(HopejaxError, match=r"preprocessor_config\.json does not exist"):
        load_source_model(tmp_path)


@pytest.mark.slow
def test_load_source_model_from_hub_reads_processor_revision_and_license(tmp_path, monkeypatch):
    directory = write_transformers_checkpoint(tmp_path / "checkpoint")
    (directory / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    files = {f"/owner/vit/resolve/main/{f.name}": f.read_bytes() for f in directory.iterdir()}
    with serve_hub(files, tmp_path / "cache", monkeypatch):
        source_model = load_source_model("owner/vit")
    assert source_model.pretrained[:3] == ("owner/vit", COMMIT, "apache-2.0")
    assert source_model.image_shape == (32, 32, 3)

"""Tests of reading exports. Users have files like the fixtures, so never regenerate those."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from hopejax.analysis import export_safetensors, load_model
from hopejax.errors import HopejaxError
from hopejax.runs.exports import read_safetensors
from tests.helpers.networks import BatchNormNet
from tests.helpers.paths import FIXTURES_DIRECTORY

EXPORT_DIRECTORY = FIXTURES_DIRECTORY / "exports/format_3"


def write_modified_export(path, tensor_changes=None, config_changes=None, **header_changes):
    """Writes the weights of format 3 to `path`, with changes. A tensor of None is removed."""
    tensors, header = read_safetensors(EXPORT_DIRECTORY / "model.safetensors")
    tensors |= tensor_changes or {}
    header_changes["config"] = json.loads(header["config"]) | (config_changes or {})
    header |= {key: json.dumps(value) for key, value in header_changes.items()}
    tensors = {key: tensor for key, tensor in tensors.items() if tensor is not None}
    safetensors.numpy.save_file(tensors, path, header)
    return path


@pytest.mark.parametrize(("version", "interpolation"), [(1, "fast"), (2, "bicubic")])
def test_load_model_with_earlier_export_format_gives_recorded_logits(version, interpolation):
    model = load_model(FIXTURES_DIRECTORY / f"exports/format_{version}.safetensors")
    pixels = np.arange(0, 240, 20, dtype=np.uint8).reshape(1, 2, 2, 3)
    np.testing.assert_allclose(model(pixels), [[-0.164574, 0.357864]], atol=1e-5)
    assert (model.class_names, model.config.interpolation) == (("dark", "red"), interpolation)
    assert (model.history, model.dynamics, len(model.projections)) == ([], [], 3)


@pytest.mark.parametrize("relative_path", ["", "model.safetensors"])
def test_load_model_with_export_format_3_equals_its_run(relative_path):
    model = load_model(EXPORT_DIRECTORY / relative_path)
    expected = load_model(FIXTURES_DIRECTORY / "runs/format_9")
    np.testing.assert_equal(model.predictor.variables, expected.predictor.variables)
    np.testing.assert_equal(model.predictor.normalization, expected.predictor.normalization)
    np.testing.assert_equal(model.projections, expected.projections)
    assert (model.class_names, model.step) == (expected.class_names, expected.step)
    assert model.history[0]["test_error"] == expected.history[-1]["test_error"]


def test_load_model_with_half_precision_parameter_upcasts_it(tmp_path):
    changes = {"params/model_1/bias": np.float16([0.5, 1, 2])}
    model = load_model(write_modified_export(tmp_path / "net.safetensors", changes))
    bias = model.predictor.params["model_1"]["bias"]
    np.testing.assert_array_equal(bias, np.float32([0.5, 1, 2]), strict=True)


def test_load_model_with_best_and_export_raises():
    with pytest.raises(HopejaxError, match="best requires a run directory"):
        load_model(EXPORT_DIRECTORY, best=True)


def test_load_model_with_run_that_contains_export_loads_the_run(tmp_path):
    workdir = shutil.copytree(FIXTURES_DIRECTORY / "runs/format_9", tmp_path / "run")
    shutil.copy(FIXTURES_DIRECTORY / "exports/format_2.safetensors", workdir / "model.safetensors")
    assert load_model(workdir).class_names == ("red", "green", "blue")
    assert load_model(workdir / "model.safetensors").class_names == ("dark", "red")


def test_load_model_with_code_and_paths_in_export_uses_none_of_them(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("raise SystemExit('The script was executed.')")
    changes = dict.fromkeys(["optimizer", "loss_fn", "augment_fn"], f"{script}:name")
    changes |= dict.fromkeys(["dataset", "data_dir", "init_from"], str(tmp_path))
    path = write_modified_export(tmp_path / "net.safetensors", config_changes=changes)
    assert str(tmp_path) not in str(load_model(path).config)

    write_modified_export(path, config_changes={"network": f"{script}:Net"})
    with pytest.raises(HopejaxError, match="network is required"):
        load_model(path)


def test_load_model_with_custom_network_and_no_fingerprint_warns(tmp_path, caplog):
    run = load_model(FIXTURES_DIRECTORY / "runs/format_8", network=BatchNormNet)
    tensors = safetensors.numpy.load(export_safetensors(run))
    header = {"config": run.config.to_dict(), "class_names": run.class_names}
    header |= {"image_shape": run.image_shape, "hopejax_format_version": 2}
    path = tmp_path / "net.safetensors"
    safetensors.numpy.save_file(tensors, path, {key: json.dumps(header[key]) for key in header})
    model = load_model(path, network=BatchNormNet)
    np.testing.assert_equal(model.projections, run.projections)
    assert "only the shapes of BatchNormNet" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hopejax_format_version": 4}, "must be <= 3, got 4"),
        ({"config_changes": {"activation": "gelu"}}, "Unknown config field 'activation'"),
        ({"interpolation": "bicubic"}, "interpolation must be 'fast' as in the config"),
        ({"class_names": ["a", "b", "a"]}, "class_names must be a list of distinct strings"),
        ({"class_names": "abc"}, "class_names must be a list of distinct strings"),
        ({"class_names": ["a", "b"]}, r"params/model_1/bias, expected shape \(2,\)"),
        ({"image_shape": [4, 4]}, r"image_shape must be 3 positive integers, got \[4, 4\]"),
        ({"tensor_changes": {"normalization/mean": None}}, "normalization/mean, .* got no array"),
        ({"tensor_changes": {"scales": np.ones(3)}}, "scales, expected no array"),
        ({"tensor_changes": {"params/model_1/bias": np.ones(3, "i1")}}, "dtype, got int8"),
    ],
)
def test_load_model_with_invalid_export_names_the_field(tmp_path, changes, message):
    with pytest.raises(HopejaxError, match=message):
        load_model(write_modified_export(tmp_path / "net.safetensors", **changes))


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ('"green"', '"lime"', r"class_names: expected \['red', 'green', 'blue'\], got \['red', 'l"),
        ('"width": 0.008', '"width": 2', "config.width: expected 0.008, got 2"),
        ('"run":', '"auto_map": "code.Net", "run":', "auto_map: expected None, got 'code.Net'"),
        ('"run":', "run:", "must contain a JSON object"),
    ],
)
def test_load_model_with_edited_config_file_names_the_field(tmp_path, old_text, new_text, message):
    directory = shutil.copytree(EXPORT_DIRECTORY, tmp_path / "shared")
    config_file = directory / "config.json"
    config_file.write_text(config_file.read_text().replace(old_text, new_text))
    for path in (directory, directory / "model.safetensors"):
        with pytest.raises(HopejaxError, match=message):
            load_model(path)


def test_load_model_with_missing_truncated_or_foreign_weights_raises(tmp_path):
    directory = shutil.copytree(EXPORT_DIRECTORY, tmp_path / "shared")
    weights_file = directory / "model.safetensors"
    weights_file.write_bytes(weights_file.read_bytes()[:-4])
    with pytest.raises(HopejaxError, match="Check that the file is complete"):
        load_model(directory)
    safetensors.numpy.save_file({"fc.weight": np.ones(3)}, weights_file)
    with pytest.raises(HopejaxError, match="run hopejax convert"):
        load_model(directory)
    weights_file.unlink()
    with pytest.raises(HopejaxError, match=r"model\.safetensors .* No such file"):
        load_model(directory)

"""The keys that each stored format is written with. Changing one needs a new format version."""

import json
import re

import numpy as np
import pytest
import safetensors

from hopejax.analysis import export_safetensors, load_model
from hopejax.models.fingerprint import ModelFingerprint
from hopejax.runs.metadata import ConversionSummary, PretrainedInfo
from hopejax.runs.part_fingerprint import PartFingerprint
from hopejax.sweeps.results import ResultStore
from hopejax.training import train_and_evaluate
from tests.helpers.paths import FIXTURES_DIRECTORY
from tests.helpers.runs import STEPS_PER_EPOCH, create_tiny_array_dataset, create_tiny_config

pytestmark = pytest.mark.slow


def assert_keys(actual, expected):
    assert sorted(actual) == sorted(expected.split())


def read_last_record(path):
    return json.loads(path.read_text().splitlines()[-1])


def strip_layer_names(keys):
    return {re.sub(r"(projection|model)_\d+", "LAYER", key) for key in keys}


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    config = create_tiny_config(epochs=1, dynamics_every=4, weight_averaging=0.5)
    train_and_evaluate(config, directory, create_tiny_array_dataset())
    return directory


def test_run_metadata_has_the_keys_of_format_11(run_directory):
    metadata = json.loads((run_directory / "config.json").read_text())
    assert metadata["format_version"] == 11
    assert_keys(
        metadata,
        """format_version config class_names image_shape data_fingerprint versions start_weights
        network conversion pretrained custom_parts""",
    )
    assert_keys(metadata["network"], "kernels signature")
    kernel_axes = metadata["network"]["kernels"]["projection_1/projection_kernel"]
    assert_keys(kernel_axes, "filters stack groups")
    with np.load(run_directory / "image_keys.npz") as arrays:
        assert_keys(arrays, "trained_on tested_on has_content_keys")


def test_error_analysis_has_the_arrays_of_format_2(run_directory):
    fixture = FIXTURES_DIRECTORY / "error_analysis/format_2/error_analysis.npz"
    with np.load(run_directory / fixture.name) as arrays, np.load(fixture) as expected:
        assert arrays.files == expected.files
        assert arrays["format_version"] == 2


def test_optional_metadata_has_the_keys_of_format_11():
    assert_keys(
        ModelFingerprint._fields,
        """name variables environment prediction training initialization gradient declarations
        checksums constants""",
    )
    assert_keys(
        ConversionSummary._fields,
        "source fitted_on held_out agreement compute source_digest is_automatic",
    )
    assert_keys(PretrainedInfo._fields, "name revision license label_descriptions")
    assert_keys(PartFingerprint._fields, "inputs environment program checksums")


def test_metrics_and_dynamics_have_the_documented_keys(run_directory):
    assert_keys(
        strip_layer_names(read_last_record(run_directory / "metrics.jsonl")),
        """epoch step train_loss train_error test_error test_top5_error test_loss test_count
        images_per_second input_wait_share beta learning_rate cosine/LAYER max_cosine/LAYER
        mean_correlation/LAYER max_correlation/LAYER variance_kept/LAYER pca_variance_kept/LAYER
        random_variance_kept/LAYER""",
    )
    assert_keys(
        strip_layer_names(read_last_record(run_directory / "dynamics.jsonl")),
        """step mean_cosine/LAYER max_cosine/LAYER min_singular_value/LAYER
        median_singular_value/LAYER max_singular_value/LAYER min_length/LAYER median_length/LAYER
        max_length/LAYER gradient_ratio/LAYER gradient_angle/LAYER penalty/LAYER loss""",
    )


def test_checkpoint_has_the_keys_of_format_11(run_directory):
    record_file = run_directory / "checkpoints" / str(STEPS_PER_EPOCH) / "record" / "metadata"
    assert_keys(
        json.loads(record_file.read_text()), "history confusions images_per_second crc32 precision"
    )
    arrays = load_model(run_directory).run_directory.checkpoints.restore(STEPS_PER_EPOCH).arrays
    parameter_paths = ["LAYER/bias", "LAYER/kernel", "LAYER/scale", "LAYER/projection_kernel"]
    trees = ["params", "averaged_params", "optimizer/momentum/trace"]
    tree_keys = " ".join(f"{tree}/{path}" for tree in trees for path in parameter_paths)
    assert_keys(
        strip_layer_names(arrays),
        f"""{tree_keys} batch_stats/LAYER/mean batch_stats/LAYER/variance normalization/mean
        normalization/deviation optimizer/penalty/beta_step optimizer/rate/count epoch_loss_sum
        epoch_error_count step""",
    )


def test_export_metadata_has_the_keys_of_format_3(run_directory, tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(export_safetensors(load_model(run_directory)))
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    assert metadata["hopejax_format_version"] == "3"
    assert_keys(
        metadata,
        """hopejax_format_version class_names config image_shape resize_size white_level
        interpolation crop_mode preprocessing run""",
    )
    run = json.loads(metadata["run"])
    assert_keys(run, "data_fingerprint versions network conversion step history")
    assert_keys(run["history"][0], "epoch step test_error test_top5_error test_count dataset")


def test_result_file_is_written_as_the_fixture_of_format_6(tmp_path):
    (fixture,) = (FIXTURES_DIRECTORY / "sweep_results/format_6").iterdir()
    (result,) = ResultStore(fixture.parent).by_name.values()
    ResultStore(tmp_path).add_result(result)
    assert json.loads((tmp_path / fixture.name).read_text()) == json.loads(fixture.read_text())

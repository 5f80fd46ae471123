import functools
import json
import shutil

import numpy as np
import pytest

from hopejax.analysis import evaluate, export_directory, load_model
from hopejax.errors import HopejaxError
from tests.helpers.networks import BatchNormNet
from tests.helpers.paths import FIXTURES_DIRECTORY
from tests.helpers.runs import read_file_contents

RUN_FIXTURE = FIXTURES_DIRECTORY / "runs/format_9"


@pytest.mark.slow
def test_export_command_with_directory_preserves_predictions_and_excludes_training_images(
    run_cli, quadrant_run, quadrant_model, quadrant_images, tmp_path, caplog
):
    directory = tmp_path / "my model"
    status, output, _ = run_cli("export", quadrant_run, f"--output={directory}/")
    assert status == 0
    assert f"hf upload OWNER/NAME '{directory}'" in output
    contents = read_file_contents(directory)
    assert {path.name for path in contents} == {"README.md", "config.json", "model.safetensors"}
    assert not any(quadrant_images.parent.name.encode() in text for text in contents.values())

    model = load_model(directory)
    np.testing.assert_equal(model.predictor, quadrant_model.predictor)
    assert model.class_names == quadrant_model.class_names
    result = evaluate(model, quadrant_images)
    record = quadrant_model.history[-1]
    assert (result.scored, result.error) == (record["test_count"], record["test_error"])
    assert "does not list its training images" not in caplog.text
    with pytest.raises(HopejaxError, match="dataset is required"):
        evaluate(model)

    # Exporting the export replaces the files by equal metadata.
    assert run_cli("export", directory, f"--output={directory}")[0] == 0
    for name in ("README.md", "config.json"):
        assert (directory / name).read_bytes() == contents[directory / name]


@pytest.mark.slow
def test_export_directory_with_custom_network_keeps_its_fingerprint(custom_network_run, tmp_path):
    expected = load_model(custom_network_run, network=BatchNormNet)
    export_directory(expected, tmp_path)
    assert "--network=FILE.py:NAME" in (tmp_path / "README.md").read_text()
    model = load_model(tmp_path, network=BatchNormNet)
    np.testing.assert_equal(model.predictor, expected.predictor)
    with pytest.raises(HopejaxError, match="computes other outputs"):
        load_model(tmp_path, network=functools.partial(BatchNormNet, activation="tanh"))


def test_export_directory_with_converted_run_omits_source_path(tmp_path):
    export_directory(load_model(FIXTURES_DIRECTORY / "runs/format_5"), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["run"]["conversion"]["source"] == ""
    assert "agree on 100.0% of 3 held-out images" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("name", ["README.md", "config.json", "model.safetensors"])
def test_export_directory_with_unrelated_file_writes_nothing(tmp_path, name):
    (tmp_path / name).write_text("user data")
    with pytest.raises(HopejaxError, match=f"would overwrite .*{name}"):
        export_directory(load_model(RUN_FIXTURE), tmp_path)
    assert read_file_contents(tmp_path) == {tmp_path / name: b"user data"}


def test_export_directory_with_edited_card_preserves_it(tmp_path):
    model = load_model(RUN_FIXTURE)
    card_file = export_directory(model, tmp_path) / "README.md"
    card_file.write_text(card_file.read_text().replace("# Image classifier", "# Colors"))
    with pytest.raises(HopejaxError, match="text that hopejax did not write"):
        export_directory(model, tmp_path)
    assert "# Colors" in card_file.read_text()


def test_export_command_with_run_directory_as_output_preserves_it(run_cli, tmp_path):
    workdir = shutil.copytree(RUN_FIXTURE, tmp_path / "run")
    contents = read_file_contents(workdir)
    assert "belongs to the run" in run_cli("export", workdir, "--output", workdir)[2]
    assert read_file_contents(workdir) == contents

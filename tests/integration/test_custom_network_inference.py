"""Loading, evaluation, prediction, export and fine-tuning of a run with a custom network."""

import functools
import json
import shutil

import jax
import numpy as np
import onnxruntime
import pytest

from hopejax.analysis import evaluate, load_model, plan_finetuning
from hopejax.data import from_arrays
from hopejax.errors import HopejaxError
from hopejax.runs.directory import RunDirectory
from hopejax.training import train_and_evaluate
from hopejax.training.initialization import create_train_state
from hopejax.training.setup import create_training_setup
from tests.helpers.networks import BatchNormNet, PlainNet
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.runs import create_tiny_array_dataset, write_image_directory

pytestmark = pytest.mark.slow

NETWORK_FLAG = f"--network={REPOSITORY_ROOT}/tests/helpers/networks.py:BatchNormNet"


@pytest.fixture(scope="module")
def custom_model(custom_network_run):
    return load_model(custom_network_run, network=BatchNormNet)


def test_commands_with_network_path_in_metadata_do_not_execute_it(
    run_cli, custom_network_run, image_directory, tmp_path
):
    workdir = shutil.copytree(custom_network_run, tmp_path / "run")
    marker_file = tmp_path / "executed"
    script = tmp_path / "untrusted.py"
    script.write_text(f"open({str(marker_file)!r}, 'w')")
    metadata = json.loads((workdir / "config.json").read_text())
    metadata["config"]["network"] = f"{script}:<Net>"
    metadata["network"]["signature"]["name"] = f"{script}:<Net>"
    (workdir / "config.json").write_text(json.dumps(metadata))

    for command, arguments in [
        ("evaluate", []),
        ("predict", [image_directory]),
        ("export", []),
        ("finetune", [image_directory, f"--workdir={tmp_path / 'tuned'}"]),
    ]:
        status, _, messages = run_cli(command, workdir, *arguments)
        assert status == 1
        assert "network is required for a run" in messages
    config = RunDirectory(workdir).read_metadata().config
    with pytest.raises(HopejaxError, match="network is required for a run"):
        train_and_evaluate(config, workdir, create_tiny_array_dataset())
    assert run_cli("report", workdir)[0] == 0
    page = (workdir / "report.html").read_text()
    for text in ("first/projection", "4 filters", "&lt;Net&gt; hope"):
        assert text in page
    assert not marker_file.exists()


def test_evaluate_command_with_network_flag_reproduces_logged_metrics(
    run_cli, custom_network_run, custom_model, image_directory
):
    _, output, _ = run_cli("evaluate", custom_network_run, image_directory, NETWORK_FLAG, "--json")
    result = json.loads(output)
    assert result["error"] == pytest.approx(custom_model.history[-1]["test_error"])
    assert result["loss"] == pytest.approx(custom_model.history[-1]["test_loss"])


def test_evaluate_command_for_array_run_without_dataset_fails(run_cli, custom_network_run):
    assert "trained on in-memory arrays" in run_cli("evaluate", custom_network_run, NETWORK_FLAG)[2]


def test_predict_command_with_network_flag_prints_the_class(
    run_cli, custom_network_run, image_directory
):
    file = image_directory / "test/red/2.png"
    _, output, _ = run_cli("predict", custom_network_run, file, NETWORK_FLAG, "--json")
    (prediction,) = json.loads(output)
    assert prediction["top"][0]["class"] == "red"


def test_export_command_with_network_flag_preserves_logits(
    run_cli, custom_network_run, custom_model, tmp_path
):
    for filename in ("net.jax", "net.onnx"):
        output_flag = f"--output={tmp_path / filename}"
        assert run_cli("export", custom_network_run, NETWORK_FLAG, output_flag)[0] == 0
    pixels = create_tiny_array_dataset().test.images
    expected = custom_model(pixels)
    exported = jax.export.deserialize(bytearray((tmp_path / "net.jax").read_bytes()))
    np.testing.assert_allclose(exported.call(pixels), expected, atol=1e-5)
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    np.testing.assert_allclose(session.run(None, {"pixels": pixels})[0], expected, atol=1e-5)


def test_finetune_command_with_network_flag_trains_on_fewer_classes(
    run_cli, custom_network_run, tmp_path
):
    images = write_image_directory(tmp_path / "images")
    for split_name in ("train", "test"):
        shutil.rmtree(images / split_name / "blue")
    flags = [NETWORK_FLAG, "--config.epochs=2", f"--workdir={tmp_path / 'tuned'}"]
    flags.append("--config.dynamics_every=0")  # Recording them would compile two more programs.
    assert run_cli("finetune", custom_network_run, images, *flags)[0] == 0
    tuned_model = load_model(tmp_path / "tuned", network=BatchNormNet)
    assert tuned_model(create_tiny_array_dataset().test.images).shape == (13, 2)


def test_plan_finetuning_with_other_class_names_replaces_only_the_classifier(
    custom_network_run, custom_model
):
    dataset = create_tiny_array_dataset()
    renamed_dataset = from_arrays(
        (dataset.train.images, dataset.train.labels), (dataset.test.images, dataset.test.labels)
    )
    config, renamed_dataset = plan_finetuning(custom_network_run, renamed_dataset)
    state = create_train_state(create_training_setup(config, renamed_dataset, BatchNormNet))
    source_state = custom_model.predictor
    jax.tree.map(np.testing.assert_array_equal, state.params["first"], source_state.params["first"])
    jax.tree.map(np.testing.assert_array_equal, state.batch_stats, source_state.batch_stats)
    assert not state.params["head"]["bias"].any()
    assert source_state.params["head"]["bias"].all()


def test_evaluate_with_array_dataset_excludes_training_images(custom_model):
    dataset = create_tiny_array_dataset()
    logged_loss = custom_model.history[-1]["test_loss"]
    assert evaluate(custom_model, dataset).loss == pytest.approx(logged_loss)
    images = np.concatenate([dataset.train.images, dataset.test.images])
    labels = np.concatenate([dataset.train.labels, dataset.test.labels])
    overlapping_dataset = from_arrays(
        (images[:60], labels[:60]), (images[60:], labels[60:]), class_names=dataset.class_names
    )
    result = evaluate(custom_model, overlapping_dataset)
    assert result.scored == 13
    assert "less 7" in result.images


def test_load_model_with_different_variable_shapes_raises(custom_network_run):
    with pytest.raises(HopejaxError, match="do not match the network"):
        load_model(custom_network_run, network=PlainNet)


def test_load_model_with_different_dropout_rate_succeeds_silently(custom_network_run, caplog):
    load_model(custom_network_run, network=functools.partial(BatchNormNet, rate=0.5))
    assert not caplog.text


def test_load_model_with_different_activation_raises(custom_network_run):
    with pytest.raises(HopejaxError, match="other outputs than BatchNormNet did"):
        load_model(custom_network_run, network=functools.partial(BatchNormNet, activation="gelu"))

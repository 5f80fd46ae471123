"""The default run directory and the output of `hopejax train`."""

import re
from pathlib import Path
from unittest import mock

import jax
import pytest

from hopejax.commands import dispatch, train
from hopejax.runs.directory import RunDirectory
from hopejax.runs.restore import restore_run
from hopejax.training import resource_estimate
from tests.helpers.runs import create_config_flags

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("initialize_mock")]


@pytest.mark.parametrize(
    ("command_line", "expected_workdir"),
    [
        ("", "runs/quickstart"),
        ("--config.dataset=~/pets/", "runs/pets"),
        ("--config.dataset=cifar10", "runs/cifar10"),
        ("--config.dataset=cifar10 --workdir=runs/quickstart", "runs/quickstart"),
        ("--config=mlp_hope --config.dataset=pets", "runs/mlp_hope"),
    ],
)
def test_train_flags_select_workdir(tmp_path, monkeypatch, command_line, expected_workdir):
    monkeypatch.chdir(tmp_path)
    train_mock = mock.Mock()
    monkeypatch.setattr(train, "train_and_write_report", train_mock)
    assert dispatch.run_command(command_line.split()) == 0
    assert Path(train_mock.call_args.args[1]) == Path(expected_workdir)


def test_train_output_labels_devices_model_dataset_and_layers(
    tmp_path, image_directory, capsys, caplog
):
    caplog.set_level("INFO", "hopejax")
    flags = create_config_flags(dataset=image_directory, epochs=1)
    assert dispatch.run_command([*flags, f"--workdir={tmp_path}"]) == 0
    assert "Devices: 4 x cpu" in caplog.text
    params = restore_run(tmp_path).predictor.params
    parameter_count = sum(leaf.size for leaf in jax.tree.leaves(params))
    assert f", dtype=float32, parameters={parameter_count:,}\n" in caplog.text
    assert re.search(r"dataset=\S+, train_images=\d+, test_images=\d+, classes=3\n", caplog.text)
    metrics = RunDirectory(tmp_path).read_history()[-1]
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    for layer in ("projection_1", "projection_2"):
        mean = metrics[f"cosine/{layer}"]
        maximum = metrics[f"max_cosine/{layer}"]
        assert [layer, f"{mean:.2g}", f"{maximum:.2g}"] in rows


def test_train_validation_split_is_labelled_validation(tmp_path, image_directory, capsys, caplog):
    caplog.set_level("INFO", "hopejax")
    # This fraction preserves the steps per epoch, so the train step is in the compilation cache.
    flags = create_config_flags(dataset=image_directory, validation=0.04, epochs=1)
    assert dispatch.run_command([*flags, f"--workdir={tmp_path}"]) == 0
    output = (capsys.readouterr().out + caplog.text).lower()
    assert output.count("validation error") == 2
    assert "test error" not in output
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Validation error" in page
    assert not re.search("[Tt]est (error|loss|images)", page)


def parse_first_number(text):
    return float(re.search(r"[\d.]+", text.replace(",", ""))[0])


def test_train_dry_run_prints_estimates_and_writes_only_trace(
    tmp_path, image_directory, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(resource_estimate, "_TIMED_SECONDS", 0.2)
    flags = create_config_flags(
        dataset=image_directory, resize_size=6, augmentation="crop_flip", epochs=1000
    )
    assert dispatch.run_command([*flags, "--dry-run"]) == 0
    rows = dict(line.split(":", 1) for line in capsys.readouterr().out.splitlines())
    values = {label: parse_first_number(text) for label, text in rows.items()}
    weight_count = 48 * 4 + 4 * 8 + 8 * 3 + 3 * 8 + 8 * 8 + 8 * 3
    assert values["Multiply-adds"] == weight_count
    assert values["Parameters"] == weight_count + 3 * 2 * 8 + 3
    duration = re.search(r"(\d+):(\d+):(\d+)", rows["Estimated time"])
    hours, minutes, seconds = map(int, duration.groups())
    expected_seconds = 1000 * (64 + (64 + 13) / 3) / values["Throughput"]
    assert 3600 * hours + 60 * minutes + seconds == pytest.approx(expected_seconds, abs=1, rel=0.01)
    assert 0 <= values["Waiting for input"] <= 100
    assert {"Peak memory", "Disk usage"} < rows.keys()
    assert not list(tmp_path.iterdir())

    assert dispatch.run_command([*flags, "--profile=trace"]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["trace"]
    assert list(tmp_path.rglob("*.xplane.pb"))

"""Tests of models on the Hub, against a mock on the loopback interface."""

import json

import numpy as np
import pytest

from hopejax.analysis import load_model, report
from hopejax.errors import HopejaxError
from hopejax.inference.hub_directory import export_directory
from tests.helpers.hub import COMMIT, serve_hub
from tests.helpers.paths import FIXTURES_DIRECTORY

EXPORT_DIRECTORY = FIXTURES_DIRECTORY / "exports/format_3"
URL_PREFIX = "/owner/colors/resolve/main"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {f"{URL_PREFIX}/{path.name}": path.read_bytes() for path in EXPORT_DIRECTORY.iterdir()}
    files[f"{URL_PREFIX}/README.md"] = b"---\nlicense: cc-by-nc-4.0\n---\n"
    with serve_hub(files, tmp_path / "cache", monkeypatch) as hub:
        yield hub


def test_load_model_with_hub_name_downloads_one_commit_and_then_works_offline(hub, monkeypatch):
    del hub.files[f"{URL_PREFIX}/README.md"]
    model = load_model("owner/colors")
    np.testing.assert_equal(model.predictor, load_model(EXPORT_DIRECTORY).predictor)
    assert model.pretrained[:3] == ("owner/colors", COMMIT, "")
    assert {path for path in hub.requests if COMMIT not in path} == {f"{URL_PREFIX}/config.json"}

    hub.requests.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load_model(f"owner/colors@{COMMIT}").pretrained == model.pretrained
    assert hub.requests == []


def test_load_model_with_other_library_on_hub_raises_before_downloading_weights(hub):
    hub.files[f"{URL_PREFIX}/config.json"] = b'{"architecture": "resnet18"}'
    with pytest.raises(HopejaxError, match=r"owner/colors must be an export .* hopejax convert"):
        load_model("owner/colors")
    assert set(hub.requests) == {f"{URL_PREFIX}/config.json"}


@pytest.mark.parametrize("source", ["owner/colors", "runs/colors", "models/net.safetensors"])
def test_load_model_with_mistyped_local_path_does_not_download(hub, tmp_path, source):
    (tmp_path / "owner").mkdir()
    with pytest.raises(HopejaxError, match="it does not exist"):
        load_model(source)
    assert hub.requests == []


def test_export_command_with_hub_name_and_no_output_raises(run_cli, hub):
    assert "--output is required" in run_cli("export", "owner/colors")[2]


@pytest.mark.slow
def test_commands_with_hub_name_use_its_weights_and_record_its_license(
    run_cli, hub, image_directory, monkeypatch
):
    source = load_model(EXPORT_DIRECTORY)
    source.class_names = ("blue", "green", "red")  # The dataset's order keeps the classifier.
    directory = export_directory(source, "shared")
    for name in ("config.json", "model.safetensors"):
        hub.files[f"{URL_PREFIX}/{name}"] = (directory / name).read_bytes()
    images = image_directory / "test"
    predictions = json.loads(run_cli("predict", "owner/colors", images, "--json")[1])
    is_wrong = [f"/{row['top'][0]['class']}/" not in row["file"] for row in predictions]
    _, output, messages = run_cli("evaluate", "owner/colors", images, "--json")
    assert json.loads(output)["error"] == pytest.approx(100 * np.mean(is_wrong))
    assert "does not list its training images" in messages

    monkeypatch.setattr(report, "write_report", lambda *_: "report.html")
    flags = ["--config.epochs=1", "--config.learning_rate=1e-12", "--config.dynamics_every=0"]
    for _ in range(2):  # The second call resumes the finished run.
        assert run_cli("finetune", "owner/colors", image_directory, *flags)[0] == 0
    tuned = load_model(f"runs/colors-{image_directory.name}")
    assert tuned.pretrained[:3] == ("owner/colors", COMMIT, "cc-by-nc-4.0")
    np.testing.assert_allclose(
        tuned.predictor.params["model_1"]["kernel"],
        source.predictor.params["model_1"]["kernel"],
        atol=1e-6,
    )

import json
import os
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

from hopejax.analysis import predict_files
from hopejax.data import find_images
from tests.helpers.trained_models import create_random_model

pytestmark = pytest.mark.slow

SPECIAL_NAMES = ["a\nb\x1b[31m.png", 'q"uo\\te.png', "写真.png", os.fsdecode(b"caf\xe9.png")]


@pytest.fixture
def special_files(quadrant_images, tmp_path):
    """A directory with an image under each of `SPECIAL_NAMES`, and one corrupt file."""
    for name in SPECIAL_NAMES:
        shutil.copy(find_images(quadrant_images)[0], tmp_path / name)
    (tmp_path / "corrupt.jpg").write_text("plain text")
    return tmp_path


def test_predict_files_with_several_batches_keeps_order_and_compiles_once(quadrant_images):
    files = find_images(quadrant_images)
    model = create_random_model("mlp", width=0.125)
    predictions = list(predict_files(model, files, top=2))
    assert len(files) > model.choose_batch_size(len(files))
    assert model._logits_fn._cache_size() == 1
    logits = model(np.stack([Image.open(file) for file in files]))
    probabilities = np.asarray(jax.nn.softmax(logits))
    for file, row, prediction in zip(files, probabilities, predictions, strict=True):
        expected = {model.class_names[label]: row[label] for label in np.argsort(-row)[:2]}
        assert (prediction.file, list(prediction.top)) == (str(file), list(expected))
        assert prediction.top == pytest.approx(expected, abs=1e-5)


def test_predict_files_without_files_yields_nothing(quadrant_model):
    assert list(predict_files(quadrant_model, [])) == []


def test_predict_command_with_json_preserves_names_and_reports_unreadable_files(
    run_cli, quadrant_run, quadrant_model, special_files
):
    status, output, messages = run_cli(
        "predict", quadrant_run, special_files, "--json", "--top", 99
    )
    records = {record["file"]: record for record in json.loads(output)}
    assert "not an image" in records.pop(str(special_files / "corrupt.jpg"))["error"]
    assert set(records) == {str(special_files / name) for name in SPECIAL_NAMES}
    for record in records.values():
        assert {entry["class"] for entry in record["top"]} == set(quadrant_model.class_names)
        assert sum(entry["probability"] for entry in record["top"]) == pytest.approx(1)
    assert status == 1
    assert "corrupt.jpg" in messages
    assert "1 of the 5 files" in messages


def test_predict_command_with_one_file_gives_the_probabilities_of_a_batch(
    run_cli, quadrant_run, special_files
):
    expected = json.loads(run_cli("predict", quadrant_run, special_files, "--json")[1])[0]
    (actual,) = json.loads(run_cli("predict", quadrant_run, expected["file"], "--json")[1])
    assert actual["top"] == [pytest.approx(entry, abs=1e-5) for entry in expected["top"]]


def test_predict_command_with_table_prints_one_escaped_line_per_file(
    run_cli, quadrant_run, special_files
):
    _, output, _ = run_cli("predict", quadrant_run, special_files, "--top", 4)
    lines = output.splitlines()
    assert len(lines) == 6
    assert all(line.isprintable() for line in lines)
    for text in (r"a\nb\x1b[31m.png", "<b>&$x^$", "犬"):
        assert text in lines[1]
    assert "corrupt.jpg" in lines[3]
    assert lines[3].endswith("unreadable")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["missing.png"], "missing.png"), ([".", "--top", "0"], "--top must be")],
)
def test_predict_command_with_invalid_argument_names_it(run_cli, quadrant_run, arguments, message):
    status, output, messages = run_cli("predict", quadrant_run, *arguments)
    assert (status, output) == (1, "")
    assert message in messages


def test_predict_command_with_wordnet_ids_prints_display_names(
    run_cli, quadrant_run, special_files, tmp_path_factory
):
    workdir = shutil.copytree(quadrant_run, tmp_path_factory.mktemp("wordnet") / "run")
    display_names = {
        "n01440764": "tench",
        "n02012849": "crane (bird)",
        "n15075141": "toilet tissue",
        "n99999999": "n99999999",
    }
    metadata = json.loads((workdir / "config.json").read_text())
    metadata["class_names"] = list(display_names)
    (workdir / "config.json").write_text(json.dumps(metadata))
    # With as many files as in the tests above, the compiled network is reused.
    _, table, _ = run_cli("predict", workdir, special_files, "--top=4")
    assert all(f"% {name}" in table for name in display_names.values())
    _, output, _ = run_cli("predict", workdir, special_files, "--top=4", "--json")
    entries = json.loads(output)[0]["top"]
    assert {entry["class"]: entry.get("name", entry["class"]) for entry in entries} == display_names

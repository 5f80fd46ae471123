import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from hopejax import ops
from hopejax.analysis import load_model
from hopejax.conversion import convert, pipeline
from hopejax.data.decoding.preprocess import Preprocessor, read_resized_image
from hopejax.errors import HopejaxError
from hopejax.models import layer_table
from hopejax.runs.directory import RunDirectory
from hopejax.runs.metadata import ConversionSummary
from tests.helpers.conversion import (
    assert_projections_orthonormal,
    compute_relative_error,
    read_pixels,
    write_random_run,
    write_smooth_images,
    write_two_class_dataset,
)
from tests.helpers.paths import FIXTURES_DIRECTORY
from tests.helpers.torch_checkpoints import compute_resnet_logits, create_resnet_state_dict

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def converted_model(resnet_conversion):
    workdir, _ = resnet_conversion
    return load_model(workdir)


def test_convert_with_compute_meets_budget_with_orthonormal_projections(
    resnet_conversion, converted_model
):
    workdir, (layers, summary) = resnet_conversion
    assert 0.55 < summary.compute <= 0.6
    assert (summary.fitted_on, summary.held_out) == (16, 4)
    assert summary == RunDirectory(workdir).read_metadata().conversion
    assert_projections_orthonormal(converted_model)
    filter_counts = [kernel.shape[-1] for kernel in converted_model.projections.values()]
    assert [layer.rank for layer in layers if layer.rank] == filter_counts


def test_convert_with_compute_preserves_logits_on_unseen_images(converted_model, tmp_path):
    # 20 images, as in the other tests of this model, so that it is compiled only once.
    pixels = read_pixels(converted_model, write_smooth_images(tmp_path, 20, seed=9))
    expected = compute_resnet_logits(create_resnet_state_dict(), pixels)
    assert compute_relative_error(converted_model(pixels), expected) < 0.25


def test_convert_reports_multiply_adds_that_match_xla(resnet_conversion, converted_model):
    _, result = resnet_conversion
    multiply_adds = sum(layer.multiply_adds for layer in result.layers)
    assert multiply_adds == converted_model.adapter.multiply_adds
    # XLA does not count products with padding, which are negligible in a large image.
    images = np.zeros((1, 1024, 1024, 3), np.float32)
    with ops.use_target_platform("portable"):
        apply_fn = jax.jit(converted_model.network.apply)
        flops = apply_fn.lower(converted_model.predictor.variables, images).cost_analysis()["flops"]
    assert flops / 2 / 32**2 == pytest.approx(multiply_adds, rel=0.12)


def test_convert_calibrates_batch_norm_to_preserve_logits_in_training_mode(
    converted_model, calibration_directory
):
    preprocess = Preprocessor((32, 32, 3), 40)
    images = [read_resized_image(file, 40, 3, 0) for file in calibration_directory.iterdir()]
    pixels = np.stack([preprocess(image) for image in images])
    state = converted_model.predictor
    with ops.use_target_platform("portable"):
        train_fn = jax.jit(converted_model.adapter.train)
        logits, _ = train_fn(state.variables, state.normalize(pixels), jax.random.key(0), 0)
    assert compute_relative_error(logits, converted_model(pixels)) < 0.3


def test_convert_writes_run_directory_that_all_commands_accept(
    run_cli, resnet_conversion, calibration_directory, tmp_path
):
    shared_workdir, result = resnet_conversion
    workdir = shutil.copytree(shared_workdir, tmp_path / "run")
    status, output, messages = run_cli("predict", workdir, calibration_directory, "--json")
    assert (status, len(json.loads(output))) == (0, 20)
    assert "finished" not in messages

    assert "has no test images" in run_cli("evaluate", workdir)[2]
    shutil.copytree(calibration_directory, tmp_path / "labelled" / "ant")
    write_smooth_images(tmp_path / "labelled" / "bee", 3, seed=5)
    _, output, _ = run_cli("evaluate", workdir, tmp_path / "labelled")
    assert "on 7 images" in output
    assert "less 16 that the run trained on" in output

    assert run_cli("report", workdir)[0] == 0
    page = (workdir / "report.html").read_text("utf-8")
    assert f"{result.summary.agreement:.1f}% of 4" in page
    assert "Projection 2" in page
    status, _, messages = run_cli("--workdir", workdir)
    assert status == 1
    assert "contains a converted network" in messages

    export_file = tmp_path / "net.safetensors"
    assert run_cli("export", workdir, "--output", export_file)[0] == 0
    assert str(tmp_path).encode() not in export_file.read_bytes()
    with pytest.raises(HopejaxError, match="requires an unfactorized source"):
        convert(export_file, calibration_directory, tmp_path / "second", compute=0.5)


def test_convert_with_low_rank_dense_network_preserves_logits(tmp_path):
    images = write_two_class_dataset(tmp_path / "data", 20)
    source = write_random_run(tmp_path / "run", images, network="mlp", width=1 / 32, image_size=4)
    summary = convert(source, images, tmp_path / "converted", compute=0.6, steps=3).summary
    assert summary.compute <= 0.6
    assert summary.agreement == 100
    source_model = load_model(source)
    pixels = read_pixels(source_model, images)
    logits = load_model(tmp_path / "converted")(pixels)
    assert compute_relative_error(logits, source_model(pixels)) < 1e-6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "one of the arguments --variant --compute is required"),
        ("--compute=50", r"compute must be in \(0, 1\], got 50"),
        ("--compute=nan", r"compute must be in \(0, 1\], got nan"),
        ("--compute=0.01", "compute must be >= 0.[2-5].*, got 0.01"),
        ("--compute=0.5 --steps=-1", r"steps must be in \[0, 10000000\], got -1"),
        ("--variant=single_hope", "Did you mean single_hope_block"),
        ("--variant=hope_input", "requires an unfactorized VGG baseline.*Set compute"),
        ("--compute=1 --images=missing", "missing"),
        ("--compute=1 --images=few", "Skipping.*corrupt.png(.|\n)*at least 5 distinct.*got 2"),
        ("--compute=1 --workdir=existing", "already contains a run"),
        ("--compute=1 --workdir=existing/checkpoints/1", "belongs to the run"),
    ],
)
def test_convert_command_with_invalid_argument_fails_and_writes_nothing(
    run_cli,
    resnet_checkpoint,
    calibration_directory,
    resnet_conversion,
    tmp_path,
    monkeypatch,
    flags,
    message,
):
    monkeypatch.chdir(tmp_path)
    existing_workdir, _ = resnet_conversion
    Path("existing").symlink_to(existing_workdir)
    for copy_directory in ("few/a", "few/b", "few/c"):
        write_smooth_images(Path(copy_directory), 2)
    Path("few/corrupt.png").write_text("plain text")
    default_flags = [f"--images={calibration_directory}", "--workdir=run"]
    status, _, messages = run_cli("convert", resnet_checkpoint, *default_flags, *flags.split())
    assert status == 1
    assert re.search(message, messages)
    assert not Path("run/config.json").exists()
    assert RunDirectory("existing").checkpoints.all_steps() == [0]


def test_convert_with_stored_formats_gives_recorded_logits(calibration_directory, tmp_path):
    """Users have such files, so never regenerate the fixtures. Both have one tiny dense network."""
    stored_export = FIXTURES_DIRECTORY / "exports/format_1.safetensors"
    stored_conversion = FIXTURES_DIRECTORY / "runs/format_5"
    convert(stored_export, calibration_directory, tmp_path, compute=1, holdout=0)
    pixels = np.arange(0, 240, 20, dtype=np.uint8).reshape(1, 2, 2, 3)
    for workdir in (stored_conversion, tmp_path):
        np.testing.assert_allclose(load_model(workdir)(pixels), [[-0.164574, 0.357864]], atol=1e-5)
    summary = RunDirectory(stored_conversion).read_metadata().conversion
    assert summary == ConversionSummary("/source", 13, 3, 100, 0.65)


def test_compute_model_layer_costs_does_not_report_shortcut_projection_as_rank():
    layers = layer_table("resnet", "hope", 10, width=0.1, projections="1", ranks="2:3")
    costs = pipeline._compute_model_layer_costs(layers, (8, 8, 3))
    assert {name: cost.rank for name, cost in costs.items() if cost.rank} == {"model_2": 3}

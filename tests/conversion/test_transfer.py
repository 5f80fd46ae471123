import json
import re
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest

from hopejax.analysis import evaluate, load_model, plan_finetuning
from hopejax.conversion import convert, input_size, plan_transfer
from hopejax.errors import HopejaxError
from hopejax.models import NETWORKS
from hopejax.models.frozen import FrozenBackboneAdapter
from hopejax.models.specs import MaxPoolSpec, MeanPoolSpec, ModelLayerSpec
from hopejax.runs.directory import RunDirectory
from hopejax.runs.metadata import PretrainedInfo
from hopejax.training import Interrupted, features, train_and_evaluate
from hopejax.training.initialization import create_train_state
from hopejax.training.setup import create_training_setup
from hopejax.training.train_step import TrainStep
from tests.helpers.conversion import (
    create_random_pixels,
    read_pixels,
    write_random_run,
    write_smooth_images,
    write_two_class_dataset,
)
from tests.helpers.processes import send_signals_at_call
from tests.helpers.torch_checkpoints import write_checkpoint
from tests.helpers.torch_transformers import (
    create_timm_transformer_config,
    create_transformer_state_dict,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def tiny_source(tmp_path, monkeypatch):
    """Creates a dataset `data` and a one-layer network `source` in the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(NETWORKS, "resnet18", lambda _: (ModelLayerSpec(4), MeanPoolSpec()))
    write_two_class_dataset(Path("data"), 10)
    write_source_run("source", image_size=8)


def write_source_run(workdir, **fields):
    images = write_two_class_dataset(Path("source_data").resolve(), 10, seed=4)
    return write_random_run(workdir, images, network="resnet18", **fields)


def plan_tiny_transfer(pretrained="source", **fields):
    return plan_transfer("data", "run", pretrained, workers=0, epochs=1, **fields)


def test_plan_transfer_before_first_checkpoint_replaces_earlier_conversion(tiny_source):
    config, _ = plan_tiny_transfer(image_size=12)
    assert config.image_size == 12
    Path("run/pretrained/notes.txt").write_text("user data")
    config, dataset = plan_tiny_transfer()
    assert (config.image_size, dataset.image_shape) == (8, (8, 8, 3))
    assert load_model("run/pretrained").image_shape == (8, 8, 3)
    assert Path("run/pretrained/notes.txt").read_text() == "user data"


def test_plan_transfer_with_manual_conversion_in_workdir_preserves_it(tiny_source):
    summary = convert("source", "data", "run/pretrained", compute=1).summary
    with pytest.raises(HopejaxError, match="would overwrite"):
        plan_tiny_transfer()
    assert RunDirectory("run/pretrained").read_metadata().conversion == summary


def test_plan_transfer_after_training_compares_source_weights_not_paths(tiny_source):
    info = PretrainedInfo("timm/tiny", "abc", "mit")
    metadata_file = Path("source/config.json")
    metadata = json.loads(metadata_file.read_text()) | {"pretrained": info._asdict()}
    metadata_file.write_text(json.dumps(metadata))
    config, dataset = plan_tiny_transfer()
    train_and_evaluate(config, "run", dataset)
    assert load_model("run").pretrained == info

    shutil.move("source", "moved")
    for pretrained in ("moved", "source", None):
        assert plan_tiny_transfer(pretrained)[0] == config
    write_source_run("source", image_size=8, weight_seed=1)
    with pytest.raises(HopejaxError, match=r"other weights.*omit pretrained"):
        plan_tiny_transfer()
    assert plan_tiny_transfer(None)[0] == config


def test_train_command_with_compute_learns_logs_its_plan_and_resumes(
    run_cli, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "hopejax")
    shallow_layers = (
        ModelLayerSpec(8, size=7, stride=8, centered=True),
        MaxPoolSpec(3),
        ModelLayerSpec(24),
        MeanPoolSpec(),
    )
    monkeypatch.setitem(NETWORKS, "resnet18", lambda _: shallow_layers)
    # These are scaled down, because the 60 epochs take time in proportion to the pixels.
    monkeypatch.setattr(input_size, "_SMALL_IMAGE_SIZE", 64)
    source = write_source_run(tmp_path / "source", image_size=80)
    images = write_two_class_dataset(Path("colors"), 24)
    arguments = ["train", images, "--config.workers=0", "--config.learning_rate=0.05"]

    status, output, messages = run_cli(*arguments, "--pretrained", source, "--compute=0.9")
    assert status == 0
    assert "Test error after epoch 60: 0.00%" in output
    plan_pattern = r"source at [5-9].% of its multiply-adds, with image_size=64, epochs=60"
    assert re.search(plan_pattern, messages)
    run_directory = RunDirectory("runs/colors")
    assert run_directory.read_metadata().config.variant == "hope"
    assert run_directory.read_history()[-1]["beta"] > 0
    calibration_keys = RunDirectory("runs/colors/pretrained").read_image_keys().trained_on
    assert not np.isin(run_directory.read_image_keys().tested_on, calibration_keys).any()

    other_run = write_source_run(tmp_path / "other", image_size=80, weight_seed=1)
    assert "Pass a different workdir" in run_cli(*arguments, "--pretrained", other_run)[2]
    shutil.rmtree(source)
    # Runs from earlier releases, which always fine-tuned all layers, lack these fields.
    metadata = json.loads((run_directory.path / "config.json").read_text())
    del metadata["config"]["freeze_backbone"], metadata["config"]["class_weights"]
    (run_directory.path / "config.json").write_text(json.dumps(metadata))
    assert run_cli(*arguments)[:2] == (0, output)
    for flag, message in [
        ("--compute=0.3", "compute must be >= 0."),
        ("--compute=0", "compute must be in (0, 1], got 0.0"),
        ("--config.freeze_backbone=true", "config.freeze_backbone must be False, got True"),
        ("--config=quickstart", "--config cannot be combined with"),
        ("--config.dataset=cifar10", "must be unset or equal to the dataset argument"),
        (f"--workdir={other_run}", "contains another run"),
    ]:
        assert message in run_cli(*arguments, flag)[2]
    assert "unrecognized arguments: colors" in run_cli("colors")[2]
    assert "--compute requires an image directory" in run_cli("train", "--compute=0.5")[2]


def test_train_command_by_default_trains_only_classifier_on_features_computed_once(
    run_cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_checkpoint(Path("vit"), create_transformer_state_dict(), create_timm_transformer_config())
    images = write_two_class_dataset(Path("colors"), 10)
    batch_sizes = []
    compute_features = FrozenBackboneAdapter.compute_features

    def compute_and_count_features(adapter, variables, images):
        jax.debug.callback(lambda: batch_sizes.append(len(images)))
        return compute_features(adapter, variables, images)

    monkeypatch.setattr(FrozenBackboneAdapter, "compute_features", compute_and_count_features)
    status, output, _ = run_cli("train", images, "--pretrained=vit", "--config.workers=0")
    assert status == 0
    assert "Report: " in output
    model = load_model("runs/colors")
    (metrics,) = model.history
    assert batch_sizes == [20 - metrics["test_count"]] * 2  # One batch for each split.
    assert "pooling:token_and_mean" in model.config.transformer
    source_params = load_model("runs/colors/pretrained").predictor.params["transformer"]
    jax.tree.map(
        np.testing.assert_array_equal, model.predictor.params["transformer"], source_params
    )
    assert np.mean(model(read_pixels(model, images)).argmax(1) == np.repeat([0, 1], 10)) >= 0.9
    assert evaluate(model).loss == pytest.approx(metrics["test_loss"], abs=1e-4)

    config, _ = plan_finetuning("runs/colors", images)
    assert (config.freeze_backbone, config.optimizer, config.augment) == (False, "adamw", True)


def test_frozen_backbone_with_batch_norm_resumes_exactly_and_keeps_statistics(
    tiny_source, monkeypatch
):
    def train(workdir):
        fields = {"workers": 0, "epochs": 4, "weight_averaging": 0.5, "augmentation": "paper"}
        config, dataset = plan_transfer("data", workdir, "source", augment=True, **fields)
        train_and_evaluate(config, workdir, dataset)
        return load_model(workdir).predictor

    for owner, name, message in [
        (features, "create_padded_indices", "before training"),
        (TrainStep, "run_steps", "saved a checkpoint"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(Interrupted, match=message) as info:
            send_signals_at_call(patch, owner, name, 1, signal.SIGINT)
            train("resumed")
        assert info.value.exit_status == 130
    state = train("resumed")
    jax.tree.map(np.testing.assert_array_equal, state, train("uninterrupted"))
    source_statistics = load_model("resumed/pretrained").predictor.batch_stats
    jax.tree.map(np.testing.assert_array_equal, state.batch_stats, source_statistics)


def test_plan_finetuning_does_not_inherit_class_weights(tmp_path):
    images = write_two_class_dataset(tmp_path / "data", 5)
    fields = {"network": "mlp1", "width": 0.01, "image_size": 4, "class_weights": "red:2"}
    config, _ = plan_finetuning(write_random_run(tmp_path / "run", images, **fields), images)
    assert config.class_weights == "none"


def test_plan_transfer_with_imbalanced_classes_recalls_rare_class(tiny_source):
    for split, counts in {"train": (60, 4), "test": (20, 20)}.items():
        for label, count in enumerate(counts):
            directory = Path("imbalanced", split, str(label))
            write_smooth_images(directory, count, count + label, color_offset=15 * label)
    errors = {}
    for name, fields in {"default": {}, "unweighted": {"class_weights": "none"}}.items():
        config, dataset = plan_transfer("imbalanced", name, "source", workers=0, epochs=1, **fields)
        errors[name] = train_and_evaluate(config, name, dataset)[-1]["test_error"]
    assert errors["default"] < 20 < 35 < errors["unweighted"]


def test_finetuning_at_other_size_resamples_dense_layer_after_feature_map(tmp_path, monkeypatch):
    monkeypatch.setitem(NETWORKS, "resnet18", lambda _: (ModelLayerSpec(4, size=1),))
    monkeypatch.chdir(tmp_path)
    source = write_source_run("source", image_size=2, resize_size=3)
    setup = create_training_setup(*plan_finetuning(source, "source_data", image_size=4, workers=0))
    assert setup.config.resize_size == 6
    pixels = create_random_pixels(2)
    # A 1 x 1 layer commutes with the repetition of pixels, which average pooling reverses.
    larger_pixels = pixels.repeat(2, 1).repeat(2, 2)
    state = create_train_state(setup).predictor
    logits = jax.jit(lambda x: state.compute_logits(setup.adapter, x))(larger_pixels)
    np.testing.assert_allclose(logits, load_model(source)(pixels), atol=1e-5)

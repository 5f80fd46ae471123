"""Networks on unsupervised features, and training with few labels."""

import base64
import io
import re
import shutil
import signal

import jax
import numpy as np
import onnxruntime
import pytest
from PIL import Image

from hopejax import recipes
from hopejax.analysis import evaluate, export_model, export_onnx, load_model
from hopejax.analysis.report import write_report
from hopejax.conversion.sources import load_source_model
from hopejax.data import ArraySplit, Dataset
from hopejax.data.splits import SplitSubset
from hopejax.errors import HopejaxError
from hopejax.inference.finetuning import plan_finetuning
from hopejax.runs.restore import restore_run
from hopejax.sweeps.results import ResultStore
from hopejax.training import Interrupted, features, train_and_evaluate
from hopejax.training.run_data import select_labelled_subset
from hopejax.training.train_step import TrainStep
from tests.helpers.patches import extract_normalized_patches
from tests.helpers.paths import FIXTURES_DIRECTORY
from tests.helpers.processes import digest_run, send_signals_at_call
from tests.helpers.runs import assert_metrics_close, write_image_directory

pytestmark = pytest.mark.slow

FIELDS = {
    **{"image_size": 7, "components": 8, "patch_size": 3, "patch_projection": 5},
    **{"active_features": 0.3, "batch_size": 8, "epochs": 2, "eval_every": 1},
    **{"schedule": "step", "dynamics_every": 0},
}


def create_stripes_dataset(labels=None):
    """Creates stripes in 3 orientations, whose phase and color make single pixels uninformative."""
    random, classes = np.random.RandomState(0), np.arange(94, dtype=np.int32) % 3
    y, x = np.mgrid[:7, :7]
    waves = np.sin(1.5 * np.stack([y, x, x + y])[classes] + random.uniform(0, 7, (94, 1, 1)))
    images = 128 + waves[..., None] * random.uniform(40, 100, (94, 1, 1, 3))
    images = (images + random.normal(0, 5, images.shape)).astype(np.uint8)
    train = ArraySplit(images[:64], classes[:64] if labels is None else labels)
    return Dataset(train, ArraySplit(images[64:], classes[64:]), tuple("abc"), (7, 7, 3), (), "x")


def train_on_stripes(workdir, dataset=None, **changes):
    return train_and_evaluate(
        recipes.unsupervised(**FIELDS | changes), workdir, dataset or create_stripes_dataset()
    )


def load_feature_variables(workdir):
    return restore_run(workdir).predictor.collections["features"]["patches"]


@pytest.fixture(scope="module")
def features_run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unsupervised")
    train_on_stripes(workdir)
    return workdir


def test_features_on_stripes_classify_better_than_pixels(features_run, tmp_path):
    assert load_model(features_run).history[-1]["test_error"] == 0
    assert train_on_stripes(tmp_path, features="none")[-1]["test_error"] > 30


def test_feature_model_and_its_exports_match_numpy_reference(features_run):
    model, layer, images = (
        load_model(features_run),
        load_feature_variables(features_run),
        create_stripes_dataset().test.images,
    )
    signal = extract_normalized_patches(images, (3, 3))[0] @ layer["projection"].reshape(27, 5)
    activations = np.maximum(signal @ layer["kernel"] + layer["bias"], 0)
    halves = slice(3), slice(2, 5)
    sums = np.hstack([activations[:, y, x].sum((1, 2)) for y in halves for x in halves])
    classifier = model.predictor.params["model_1"]
    expected = (np.sqrt(sums) - layer["mean"]) * layer["scale"] @ classifier["kernel"] + classifier[
        "bias"
    ]
    session = onnxruntime.InferenceSession(export_onnx(model))
    for logits in (
        model(images),
        export_model(model).call(images),
        *session.run(None, {"pixels": images}),
    ):
        np.testing.assert_allclose(logits, expected, atol=2e-3)
    assert evaluate(model, create_stripes_dataset()).loss == pytest.approx(
        model.history[-1]["test_loss"], 1e-4
    )
    assert np.isfinite(jax.grad(lambda x: model.apply(x).sum())(np.zeros((1, 7, 7, 3)))).all()


def test_fit_features_with_other_labels_gives_same_features(features_run, tmp_path):
    train_on_stripes(
        tmp_path,
        create_stripes_dataset(np.arange(64, dtype=np.int32) // 22),
        labelled_images=16,
        epochs=1,
    )
    np.testing.assert_equal(load_feature_variables(tmp_path), load_feature_variables(features_run))
    assert restore_run(tmp_path).checkpoint.arrays["step"] == 2
    assert (
        plan_finetuning(tmp_path, create_stripes_dataset())[0].labelled_images == 0
    )  # new data is used in full


def test_training_without_feature_cache_gives_same_metrics(features_run, tmp_path, monkeypatch):
    monkeypatch.setattr(features, "_MAX_CACHE_BYTES", 0)
    train_on_stripes(tmp_path)
    assert_metrics_close(tmp_path, features_run)


def test_resume_restores_features_without_refitting(features_run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        send_signals_at_call(patch, TrainStep, "run_steps", 1, signal.SIGTERM)
        train_on_stripes(tmp_path)
    monkeypatch.delattr(features, "fit_patch_layer")
    train_on_stripes(tmp_path)
    assert digest_run(tmp_path) == digest_run(features_run)


def test_format_7_run_with_features_loads_and_resumes(tmp_path):
    """Never regenerate this fixture: it represents run directories that users have stored."""
    workdir = shutil.copytree(FIXTURES_DIRECTORY / "runs" / "format_7", tmp_path / "run")
    model, test = load_model(workdir), create_stripes_dataset().test
    np.testing.assert_array_equal(model(test.images).argmax(1), test.labels)
    history = train_and_evaluate({**model.config, "epochs": 3}, workdir, create_stripes_dataset())
    assert history[:-1] == model.history and history[-1]["test_error"] == 0
    np.testing.assert_equal(
        load_feature_variables(workdir),
        load_feature_variables(FIXTURES_DIRECTORY / "runs" / "format_7"),
    )


def test_hope_network_on_kmeans_features_reaches_zero_error(tmp_path):
    network = {"network": "mlp2", "variant": "hope_input", "width": 0.02, "input_projection": 6}
    changes = {"features": "kmeans", "batch_norm": True, "dropout": 0.2, "dynamics_every": -1}
    last = train_on_stripes(tmp_path, epochs=4, **network, **changes)[-1]
    assert last["test_error"] == 0 and 0 < last["variance_kept/projection_1"] < 1


def test_report_of_feature_model_shows_component_filters(features_run, tmp_path):
    write_report([features_run], tmp_path / "page.html")
    pattern = r'base64,([^"]*)"[^>]*class="filters"'
    _, components = re.findall(pattern, (tmp_path / "page.html").read_text())
    image = np.asarray(Image.open(io.BytesIO(base64.b64decode(components))))
    second = (
        load_feature_variables(features_run)["projection"]
        @ load_feature_variables(features_run)["kernel"]
    )[..., 1]
    expected = 127.5 + 127.5 * second / np.abs(second).max()
    np.testing.assert_allclose(image[:3, 4:7, :3], expected, atol=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"network": "cifar"}, "must be a dense network .* got 'cifar'"),
        ({"patch_size": 8}, "for images of 7 x 7, got 8"),
        ({"patch_projection": 28}, "patch dimension 27, got 28"),
        ({"components": 2000}, "at least 2,000 non-constant patches, got 1,600"),
        ({"labelled_images": 65}, "labelled_images must be <= .*64.*, got 65"),
        ({"labelled_images": 7}, r"batch_size must be <= .* \(7\), got 8"),
    ],
)
def test_training_with_invalid_feature_config_raises(tmp_path, changes, message):
    with pytest.raises(HopejaxError, match=message):
        train_on_stripes(tmp_path, **changes)


def test_load_source_model_with_feature_model_raises(features_run):
    with pytest.raises(HopejaxError, match="no convolution"):
        load_source_model(features_run)


@pytest.mark.parametrize("is_in_memory", [True, False])
def test_select_labelled_subset_is_class_balanced_and_seeded(is_in_memory):
    labels = np.repeat(np.arange(3, dtype=np.int32), [60, 2, 38])
    split = ArraySplit(np.arange(100, dtype=np.uint8).reshape(-1, 1, 1, 1), labels)
    split = split if is_in_memory else SplitSubset(split, np.ones(100, bool))
    first, again, other = (
        next(select_labelled_subset(split, 12, seed).batches(np.arange(12)[None]))
        for seed in (0, 0, 1)
    )
    assert np.bincount(first.labels).tolist() == [5, 2, 5]
    np.testing.assert_array_equal(labels[first.images.ravel()], first.labels)
    assert (first.images == again.images).all() and (first.images != other.images).any()


def test_sweep_of_linear_network_prints_its_error(tmp_path, run_cli):
    dataset = write_image_directory(tmp_path / "images")
    fields = [f"--config.{n}={v}" for n, v in (FIELDS | {"dataset": dataset, "workers": 0}).items()]
    argv = "sweep", "--config=mnist_unsupervised", "--seeds=1", f"--workdir={tmp_path}/sweep"
    status, table, _ = run_cli(*argv, *fields)
    (result,) = ResultStore(tmp_path / "sweep/results").by_name.values()
    assert status == 0 and f"{result.last_epoch['test_error']:.2f}" in table

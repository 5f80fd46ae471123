"""Training, resuming and loading runs of user-defined Linen modules."""

import functools
import itertools
import json
import shutil
import signal

import jax
import numpy as np
import optax
import pytest

import hopejax
from hopejax.analysis import export_model, load_model
from hopejax.errors import HopejaxError
from hopejax.factory import resolve_network
from hopejax.runs.directory import RunDirectory
from hopejax.runs.restore import restore_run
from hopejax.training import Interrupted, train_and_evaluate
from hopejax.training.distributed import DeviceMesh
from hopejax.training.initialization import create_train_state
from hopejax.training.input_pipeline import shuffle_epoch
from hopejax.training.setup import TrainingSetup
from hopejax.training.train_step import TrainStep
from tests.helpers.networks import BatchNormNet, IrregularNet, PlainNet
from tests.helpers.paths import FIXTURES_DIRECTORY, REPOSITORY_ROOT
from tests.helpers.processes import digest_run
from tests.helpers.runs import (
    STEPS_PER_EPOCH,
    create_tiny_array_dataset,
    create_tiny_config,
    read_file_contents,
)

pytestmark = pytest.mark.slow


def train_network(workdir, network, **overrides):
    return train_and_evaluate(
        create_tiny_config(**overrides), workdir, create_tiny_array_dataset(), network=network
    )


def test_train_on_four_devices_matches_plain_optax_loop(tmp_path):
    fields = {"optimizer": "adamw", "learning_rate": 0.01, "weight_decay": 0.1, "beta": 30.0}
    config = create_tiny_config(**fields, mask="Dense_0", augment=False, epochs=1)
    dataset = create_tiny_array_dataset()
    (metrics,) = train_and_evaluate(config, tmp_path, dataset, network=PlainNet)

    initial_state = create_train_state(
        TrainingSetup.create(resolve_network(config, PlainNet)[0], dataset, DeviceMesh(), PlainNet)
    )
    decay_mask_fn = functools.partial(jax.tree.map, lambda leaf: leaf.ndim > 1)
    tx = hopejax.hope(
        optax.adamw(0.01, weight_decay=0.1, mask=decay_mask_fn), 0.3, "Dense_0/kernel"
    )

    @jax.jit
    def train_step(params, state, images, labels):
        def compute_loss(params):
            logits = PlainNet(3).apply(
                {"params": params}, initial_state.predictor.normalize(images)
            )
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        updates, state = tx.update(jax.grad(compute_loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    params = initial_state.params
    state = tx.init(params)
    for indices in shuffle_epoch(67, 8, 0, 1):
        params, state = train_step(
            params, state, dataset.train.images[indices], dataset.train.labels[indices]
        )
    actual = restore_run(tmp_path).predictor.params
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), actual, params)
    (stats,) = hopejax.orthogonality_report(params, "Dense_0/kernel").values()
    assert metrics["cosine/Dense_0"] == pytest.approx(float(stats.mean_cosine), abs=1e-4)


def test_train_with_batch_norm_stores_statistics_of_final_weights_without_dropout(
    custom_network_run,
):
    model = load_model(custom_network_run, network=BatchNormNet)
    dataset = create_tiny_array_dataset()
    images = dataset.train.images[shuffle_epoch(67, 8, 0, 3)].reshape(STEPS_PER_EPOCH, 8, -1)
    mean = model.predictor.normalization["mean"]
    stddev = model.predictor.normalization["deviation"]
    x = (images - mean.ravel()) / np.tile(stddev, 16)
    layer = model.predictor.params["first"]
    x = x @ layer["projection"]["projection_kernel"] @ layer["model"]["kernel"]
    x += layer["model"]["bias"]
    stats = model.predictor.batch_stats["BatchNorm_0"]
    np.testing.assert_allclose(stats["mean"], x.mean((0, 1)), atol=1e-4)
    np.testing.assert_allclose(stats["var"], x.var(1).mean(0), rtol=1e-3)
    assert model.history[-1]["test_error"] < 10  # Random guessing gives 67.


def test_train_after_sigterm_resumes_bit_for_bit(tmp_path, monkeypatch, custom_network_run):
    call_numbers = itertools.count(1)
    original_train_fn = TrainStep.run_steps

    def train_and_send_sigterm(*arguments):
        if next(call_numbers) == STEPS_PER_EPOCH + 3:
            signal.raise_signal(signal.SIGTERM)
        return original_train_fn(*arguments)

    monkeypatch.setattr(TrainStep, "run_steps", train_and_send_sigterm)
    with pytest.raises(Interrupted):
        train_network(tmp_path, BatchNormNet)
    train_network(tmp_path, f"{REPOSITORY_ROOT}/tests/helpers/networks.py:BatchNormNet")
    assert digest_run(tmp_path) == digest_run(custom_network_run)


@pytest.mark.parametrize(
    "edited_network",
    [
        functools.partial(BatchNormNet, activation="gelu"),
        functools.partial(BatchNormNet, rate=0.5),
        PlainNet,
    ],
)
def test_train_with_edited_network_rejects_existing_run(custom_network_run, edited_network):
    expected_contents = read_file_contents(custom_network_run)
    with pytest.raises(HopejaxError, match="contains another run"):
        train_network(
            custom_network_run,
            edited_network,
            epochs=4,
            mask="Dense_0" if edited_network is PlainNet else "",
        )
    assert read_file_contents(custom_network_run) == expected_contents


def test_irregular_network_trains_loads_and_exports(tmp_path):
    fields = {"mask": "query|embed", "accumulation": 2, "weight_averaging": 0.5, "beta": 15.0}
    history = train_network(tmp_path, IrregularNet, **fields, optimizer="muon", epochs=2)
    assert [key for key in history[-1] if key.startswith("cosine/")] == [
        "cosine/embed",
        "cosine/layers/attention/query",
    ]
    model = load_model(tmp_path, network=IrregularNet)
    test_split = create_tiny_array_dataset().test
    assert model.predictor.collections["counters"]["calls"] == 2 * 2 * STEPS_PER_EPOCH
    assert {leaf.dtype.name for leaf in jax.tree.leaves(model.predictor.params)} == {"float32"}
    shapes = {name: kernel.shape for name, kernel in model.projections.items()}
    assert shapes == {"embed": (12, 8), **{f"layers/attention/query[{i}]": (8, 8) for i in (0, 1)}}
    logits = model(test_split.images)
    assert 100 * np.mean(logits.argmax(1) != test_split.labels) == history[-1]["test_error"] < 30
    np.testing.assert_allclose(export_model(model).call(test_split.images), logits, 0.02, 0.02)


def test_stored_format_8_run_with_edited_network_is_rejected(tmp_path):
    workdir = shutil.copytree(FIXTURES_DIRECTORY / "runs/format_8", tmp_path / "run")
    with pytest.raises(HopejaxError, match="differs in its outputs in training"):
        train_network(workdir, functools.partial(BatchNormNet, rate=0.5), mask="first")
    assert RunDirectory(workdir).read_image_keys().has_content_keys


@pytest.mark.parametrize("name", ["format_4", "format_8"])
def test_stored_run_with_unedited_network_loads_and_resumes(tmp_path, name):
    """Never remake these fixtures: `BatchNormNet` after 2 epochs, with `mask="first"`."""
    workdir = shutil.copytree(FIXTURES_DIRECTORY / "runs" / name, tmp_path / "run")
    stored = RunDirectory(workdir).read_history()
    assert list(load_model(workdir, network=BatchNormNet).projections) == [
        "first/model",
        "first/projection",
    ]
    history = train_network(workdir, BatchNormNet, mask="first")
    assert history[:-1] == stored and history[-1]["test_loss"] < stored[-1]["test_loss"]
    assert json.loads((workdir / "config.json").read_text())["config"]["network"] == "own"

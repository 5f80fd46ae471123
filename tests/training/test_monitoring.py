import jax
import numpy as np
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose

import hopejax
from hopejax.analysis import load_model
from hopejax.data import from_arrays
from hopejax.runs.directory import RunDirectory
from hopejax.training import train_and_evaluate
from hopejax.training.distributed import DeviceMesh
from hopejax.training.initialization import create_train_state
from hopejax.training.monitoring import DynamicsMonitor
from hopejax.training.setup import TrainingSetup
from tests.helpers import reference
from tests.helpers.runs import (
    MONITORED_CONFIG_FIELDS,
    create_tiny_config,
    create_tiny_dataset,
    create_tiny_setup,
    read_tensorboard_scalars,
    set_steps_per_call,
    train_monitored_run,
)

pytestmark = pytest.mark.slow


def test_records_of_monitored_run_reach_files_callback_and_tensorboard(monitored_run):
    workdir, records = monitored_run
    model = load_model(workdir)
    assert [record["step"] for record in records] == [0, 4, 8, 8, 12, 16]
    assert [record for record in records if "epoch" in record] == model.history
    assert [record for record in records if "epoch" not in record] == model.dynamics
    for tag in ("gradient_angle/projection_1", "variance_kept/projection_1"):
        expected = [
            (record["step"], np.float32(record[tag])) for record in records if tag in record
        ]
        assert read_tensorboard_scalars(workdir, tag) == expected != []
    expected_cosine = model.history[0]["max_cosine/projection_1"]  # Both are of step 8.
    assert model.dynamics[2]["max_cosine/projection_1"] == pytest.approx(expected_cosine)


def test_record_dynamics_full_batch_step_matches_autodiff_gradients(tmp_path):
    overrides = {"batch_size": 64, "augment": False, "dropout": 0.0, "epochs": 1, "beta": 30.0}
    dataset = create_tiny_dataset()
    images = dataset.train.images[:64]
    labels = dataset.train.labels[:64]
    dataset = from_arrays((images, labels), (dataset.test.images, dataset.test.labels))
    config = create_tiny_config(**MONITORED_CONFIG_FIELDS | overrides)
    train_and_evaluate(config, tmp_path, dataset)
    setup = TrainingSetup.create(config, dataset, DeviceMesh())
    predictor = create_train_state(setup).predictor

    def compute_loss(params):
        variables = predictor.variables | {"params": params}
        inputs = predictor.normalize(images)
        return setup.objective(variables, inputs, labels, jax.random.key(0), 0)[0]

    loss, gradients = jax.jit(jax.value_and_grad(compute_loss))(predictor.params)
    loss_gradient = gradients["projection_1"]["projection_kernel"]
    kernel = predictor.params["projection_1"]["projection_kernel"]
    penalty_gradient = 0.3 * hopejax.orthogonal_penalty_grad(kernel)
    ratio = norm(penalty_gradient) / norm(loss_gradient)
    cosine = np.vdot(penalty_gradient, loss_gradient) / norm(penalty_gradient) / norm(loss_gradient)
    (record,) = RunDirectory(tmp_path).dynamics.read_records()
    assert_allclose(record["loss"], loss, rtol=1e-5)
    assert_allclose(record["penalty/projection_1"], reference.compute_penalty(kernel), rtol=1e-5)
    assert_allclose(record["gradient_ratio/projection_1"], ratio, rtol=1e-3)
    assert_allclose(record["gradient_angle/projection_1"], np.degrees(np.arccos(cosine)), rtol=1e-3)


def test_record_dynamics_multi_step_chunks_match_single_steps(tmp_path, monkeypatch, monitored_run):
    set_steps_per_call(monkeypatch, 50)
    train_monitored_run(tmp_path)
    expected_records = RunDirectory(monitored_run[0]).dynamics.read_records()
    records = RunDirectory(tmp_path).dynamics.read_records()
    assert records == [pytest.approx(record, rel=2e-3) for record in expected_records]


def test_train_without_projections_records_losses_and_training_error(tmp_path):
    fields = {"network": "linear", "variant": "baseline", "augment": False, "accumulation": 2}
    config = create_tiny_config(**fields, learning_rate=1e-20, epochs=2, dynamics_every=1)
    dataset = create_tiny_dataset()
    images = dataset.train.images[:64]
    labels = dataset.train.labels[:64]
    dataset = from_arrays((images, labels), (dataset.test.images, dataset.test.labels))
    history = train_and_evaluate(config, tmp_path, dataset)
    model = load_model(tmp_path)
    expected_error = 100 * np.mean(model(images).argmax(1) != labels)
    assert 0 < expected_error < 100
    assert [record["train_error"] for record in history] == [expected_error] * 2
    epoch_losses = np.reshape([record["loss"] for record in model.dynamics], (2, -1)).mean(1)
    assert_allclose(epoch_losses, [record["train_loss"] for record in history], rtol=1e-5)


def test_update_interval_automatic_mode_scales_with_record_cost():
    setup = create_tiny_setup(dynamics_every=-1, epochs=2500)
    monitor = DynamicsMonitor(setup)
    params = create_train_state(setup).params
    for cost, interval in [(0.001, 20), (0.4, 100), (0.6, 200)]:  # 20 gives 1,000 records.
        monitor.update_interval(cost_in_steps=cost)
        steps = [step for step in range(1, 201) if monitor.snapshot_kernels(step, 1, params)]
        assert steps == list(range(interval, 201, interval))

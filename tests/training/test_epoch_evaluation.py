import pytest

from hopejax.models.probing import LayerInputProbe
from hopejax.runs.directory import RunDirectory
from hopejax.training.throughput import Throughput
from tests.helpers.runs import STEPS_PER_EPOCH, train_monitored_run, train_tiny_run

pytestmark = pytest.mark.slow


def test_evaluate_epoch_after_few_steps_uses_calibrated_batch_norm(tmp_path):
    # With unscaled pixels, the true statistics are far from the initial running averages.
    (record,) = train_tiny_run(
        tmp_path, epochs=1, normalization="mean_image", width=0.06, dropout=0.0
    )
    assert record["test_error"] < 10  # Chance level is 67.
    assert record["test_top5_error"] == 0  # There are only 3 classes.


def test_evaluate_epoch_with_step_schedules_records_their_values(reference_run):
    history = RunDirectory(reference_run).read_history()
    assert len(history) == 3
    for epoch, record in enumerate(history, 1):
        assert record["epoch"] == epoch
        assert record["step"] == epoch * STEPS_PER_EPOCH
        assert record["test_count"] == 13
        assert record["learning_rate"] == pytest.approx(0.05 / 2 ** (epoch - 1))
        assert record["beta"] == pytest.approx(0.15 / 2 ** (epoch - 1))


def test_eval_every_two_epochs_gives_subset_of_same_records(tmp_path, reference_run):
    history = train_tiny_run(tmp_path, eval_every=2)
    assert [record["epoch"] for record in history] == [2, 3]
    expected_history = RunDirectory(reference_run).read_history()[1:]
    timings = dict.fromkeys(Throughput._fields)
    for record, expected in zip(history, expected_history, strict=True):
        assert record | timings == expected | timings


def test_evaluate_epoch_probe_fails_warns_and_omits_signal_stats(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(LayerInputProbe, "compute_inputs", lambda *_: 1 / 0)
    assert "variance_kept/projection_1" not in train_monitored_run(tmp_path)[-1]
    assert "signal statistics of the kernels: ZeroDivisionError" in caplog.text

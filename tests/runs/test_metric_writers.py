import pytest

from hopejax.errors import HopejaxError
from hopejax.runs.directory import RunDirectory
from hopejax.runs.metric_writers import MetricWriter
from tests.helpers.runs import read_tensorboard_scalars, train_tiny_run


def test_write_metrics_file_deleted_or_edited_rewrites_all_records(tmp_path):
    records = [{"step": step, "test_error": 1 / step} for step in (1, 2, 3, 4)]
    run_directory = RunDirectory(tmp_path)
    writer = MetricWriter(run_directory)
    writer.roll_back_logs(0, [])
    writer.write_metrics(records[0])

    (tmp_path / "metrics.jsonl").unlink()
    writer.write_metrics(records[1])
    assert run_directory.read_history() == records[:2]

    (tmp_path / "metrics.jsonl").write_text("{}\n")
    writer.write_metrics(records[2])
    writer.write_metrics(records[3])
    writer.close()
    assert run_directory.read_history() == records
    assert [step for step, _ in read_tensorboard_scalars(tmp_path, "test_error")] == [1, 2, 3, 4]


@pytest.mark.slow
def test_reset_truncated_metrics_file_rebuilds_it(finished_run):
    path = finished_run / "metrics.jsonl"
    original = path.read_bytes()
    path.write_bytes(original[:-30])
    with pytest.raises(HopejaxError, match=r"metrics\.jsonl is corrupt"):
        RunDirectory(finished_run).read_history()
    train_tiny_run(finished_run)
    assert path.read_bytes() == original

"""Tests real processes: several hosts on loopback, external signals, and a full disk."""

import json
import shutil
import signal
import socket

import pytest

from hopejax.runs.directory import RunDirectory
from hopejax.runs.restore import restore_run
from tests.helpers.processes import (
    CommandProcess,
    create_process_flags,
    digest_run,
    disable_report,
    limit_file_size,
    run_uninterrupted,
    shard_all_dense_kernels,
    shard_kernels_without_report,
    shorten_heartbeat_timeout,
    start_and_kill,
)
from tests.helpers.runs import assert_metrics_close, read_file_contents

pytestmark = pytest.mark.slow


def start_process(flags, workdir):
    """Starts the command on one device, without its report."""
    return CommandProcess(flags, workdir, setup_fn=disable_report)


def start_two_hosts(flags, workdir, second_host_flags=(), setup_fn=shard_kernels_without_report):
    """Starts the command on two hosts with two devices each."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    flags = [*flags, f"--coordinator=127.0.0.1:{port}", "--hosts=2"]
    return [
        CommandProcess([*flags, "--host-index=0"], workdir, 2, setup_fn),
        CommandProcess([*flags, "--host-index=1", *second_host_flags], workdir, 2, setup_fn),
    ]


def wait_for_all(*processes):
    for process in processes:
        process.wait_for_success()


@pytest.fixture(scope="module")
def single_device_run(tmp_path_factory, image_directory):
    """Returns the directory of an uninterrupted run on one device, which no test modifies."""
    workdir = tmp_path_factory.mktemp("single_device") / "run"
    wait_for_all(start_process(create_process_flags(image_directory), workdir))
    return workdir


def train_on_two_hosts(flags, workdir, setup_fn):
    """Trains with a checkpoint after every step, and checks the output of each host."""
    flags = [*flags, "--config.checkpoint_seconds=0"]
    first, second = start_two_hosts(flags, workdir, setup_fn=setup_fn)
    wait_for_all(first, second)
    assert [record["test_count"] for record in RunDirectory(workdir).read_history()] == [13] * 3
    assert "4 x cpu on 2 hosts" in first.output
    assert "Warning" not in first.output
    assert "epoch 3/3" in first.output
    assert "epoch" not in second.output


def test_train_on_two_hosts_matches_one_device(tmp_path, image_directory, single_device_run):
    flags = create_process_flags(image_directory)
    train_on_two_hosts(flags, tmp_path / "hosts", shard_kernels_without_report)
    assert_metrics_close(tmp_path / "hosts", single_device_run)
    assert not RunDirectory(tmp_path / "hosts").dynamics.read_records()


def test_train_on_two_hosts_streamed_accumulated_and_monitored_matches_one_device(
    tmp_path, image_directory
):
    flags = create_process_flags(
        image_directory,
        resize_size=6,
        augmentation="crop_flip",
        batch_size=16,
        accumulation=2,
        weight_averaging=0,
        dynamics_every=-1,
    )
    reference = start_process(flags, tmp_path / "reference")
    train_on_two_hosts(flags, tmp_path / "hosts", shard_all_dense_kernels)
    wait_for_all(reference)
    assert_metrics_close(tmp_path / "hosts", tmp_path / "reference")
    record = RunDirectory(tmp_path / "hosts").dynamics.read_records()[0]
    expected_record = RunDirectory(tmp_path / "reference").dynamics.read_records()[0]
    assert record == pytest.approx(expected_record, rel=1e-3)


def test_train_moved_from_four_devices_to_one_matches_one_device(
    tmp_path, image_directory, single_device_run
):
    flags = create_process_flags(image_directory, epochs=2)
    wait_for_all(CommandProcess(flags, tmp_path / "run", 4, shard_kernels_without_report))
    moved_images = shutil.copytree(image_directory, tmp_path / "images")
    moved_workdir = (tmp_path / "run").rename(tmp_path / "moved")
    wait_for_all(start_process(create_process_flags(moved_images), moved_workdir))
    assert_metrics_close(moved_workdir, single_device_run)


def test_train_second_host_stopped_then_killed_resumes_bit_exact(tmp_path, image_directory):
    flags = create_process_flags(image_directory, epochs=10_000)
    workdir = tmp_path / "run"
    run_directory = RunDirectory(workdir)

    first, second = start_two_hosts(flags, workdir)
    first.wait_until(run_directory.read_history)
    second.send_signal(signal.SIGTERM)
    assert (first.wait_for_exit(), second.wait_for_exit()) == (143, 143)
    step = restore_run(workdir).checkpoint.arrays["step"]
    assert any(f"Stopped at step {step + offset} " in first.output for offset in (0, 1))

    epoch_count = len(run_directory.read_history())
    first, second = start_two_hosts(flags, workdir, setup_fn=shorten_heartbeat_timeout)
    first.wait_until(lambda: len(run_directory.read_history()) > epoch_count)
    second.send_signal(signal.SIGKILL)
    assert first.wait_for_exit() != 0
    assert "Traceback" not in first.output

    flags.append(f"--config.epochs={len(run_directory.read_history()) + 1}")
    wait_for_all(*start_two_hosts(flags, workdir))
    wait_for_all(*start_two_hosts(flags, tmp_path / "reference"))
    assert digest_run(workdir) == digest_run(tmp_path / "reference")


def test_train_hosts_with_different_configs_fails_before_writing(tmp_path, image_directory):
    flags = create_process_flags(image_directory)
    hosts = start_two_hosts(flags, tmp_path / "run", ["--config.seed=1"])
    assert 0 not in [host.wait_for_exit() for host in hosts]
    assert "Config or dataset mismatch between hosts" in hosts[0].output
    assert not (tmp_path / "run").exists()


def test_finetune_on_two_hosts_reports_only_on_first(tmp_path, image_directory, single_device_run):
    # With the source's fields, the train step is in the compilation cache of the other tests.
    field_flags = create_process_flags(None, epochs=1)[1:]
    arguments = ["finetune", str(single_device_run), str(image_directory), *field_flags]
    first, second = start_two_hosts(arguments, tmp_path / "finetuned")
    wait_for_all(first, second)
    assert "4 x cpu on 2 hosts" in first.output
    assert "Test error" not in second.output


def test_sweep_on_two_hosts_uses_only_results_of_first(tmp_path, image_directory):
    flags = create_process_flags(image_directory, epochs=None)
    arguments = ["sweep", *flags, "--grid=epochs=1,2", "--seeds=1"]
    second_results = tmp_path / "second_results"
    for pending_count in (2, 0):
        first, second = start_two_hosts(
            arguments, tmp_path / "sweep", [f"--results={second_results}"]
        )
        wait_for_all(first, second)
        assert f"{pending_count} of 2 trials to train" in first.output
        assert "| mean |" in first.output
    assert "mean" not in second.output
    assert not second_results.exists()
    results = [json.loads(path.read_text()) for path in tmp_path.glob("sweep/results/*")]
    assert [result["last_epoch"]["test_count"] for result in results] == [13, 13]


def test_train_killed_at_random_time_resumes_bit_exact(tmp_path, image_directory):
    flags = create_process_flags(image_directory, epochs=4, checkpoint_seconds=0)
    durations = run_uninterrupted(tmp_path / "reference", flags)
    workdirs = {seed: tmp_path / str(seed) for seed in (1, 3)}
    for seed, workdir in workdirs.items():
        start_and_kill(workdir, seed, durations, flags)
    wait_for_all(*(start_process(flags, workdir) for workdir in workdirs.values()))
    for workdir in workdirs.values():
        assert digest_run(workdir) == digest_run(tmp_path / "reference")


def test_train_background_save_fails_keeps_checkpoints_and_resumes(
    tmp_path, image_directory, single_device_run
):
    flags = create_process_flags(image_directory)
    workdir = tmp_path / "run"
    wait_for_all(start_process([*flags, "--config.epochs=2"], workdir))
    original_files = read_file_contents(workdir / "checkpoints")

    process = CommandProcess(flags, workdir, setup_fn=limit_file_size)
    assert process.wait_for_exit() == 1
    assert "Could not save a checkpoint" in process.output.splitlines()[-1]
    assert "Traceback" not in process.output
    assert read_file_contents(workdir / "checkpoints").items() >= original_files.items()

    wait_for_all(start_process(flags, workdir))
    assert digest_run(workdir) == digest_run(single_device_run)

"""Concurrent training of a sweep's trials."""

import signal
import threading
import time
from types import SimpleNamespace

import jax
import pytest

from hopejax.errors import HopejaxError
from hopejax.ops import cuda
from hopejax.sweeps import timing, worker_pool
from hopejax.sweeps.results import ResultStore
from hopejax.sweeps.worker_pool import WorkerPool
from hopejax.training import Interrupted
from tests.helpers.processes import CommandProcess, create_process_flags, digest_run
from tests.helpers.sweeps import create_trials, run_sweep

pytestmark = pytest.mark.slow

EPOCH_COUNT = 12
TRIAL_COUNT = 4


def disable_throughput_measurement():
    """Skips the benchmark of the time estimate, which only the interrupted sweeps run."""
    timing.measure_throughput = lambda _setup: 1.0


@pytest.fixture(scope="module")
def sweep_argv(image_directory):
    flags = create_process_flags(
        image_directory, epochs=EPOCH_COUNT, eval_every=6, normalization=None
    )
    # The normalization is an argument of the train step, so all trials share one compilation.
    return ["sweep", *flags, "--grid=normalization=standard,unit_range", "--seeds=2"]


@pytest.fixture(scope="module")
def sequential_workdir(tmp_path_factory, sweep_argv):
    """The workdir of a finished sweep that trained one trial at a time."""
    workdir = tmp_path_factory.mktemp("sequential") / "sweep"
    argv = [*sweep_argv, "--runs-per-device=0"]
    CommandProcess(argv, workdir, setup_fn=disable_throughput_measurement).wait_for_success()
    return workdir


@pytest.fixture
def device_client_stub(monkeypatch):
    monkeypatch.setattr(worker_pool, "create_client_meshes", lambda count: [None] * count)


@pytest.mark.parametrize("device_count", [1, 2], ids=["processes", "threads"])
def test_worker_pool_interrupted_concurrent_trials_match_sequential_trials(
    tmp_path, sweep_argv, sequential_workdir, device_count
):
    argv = [*sweep_argv, "--runs-per-device=2"]
    workdir = tmp_path / "concurrent"
    worker_count = 2 * device_count
    interrupted = CommandProcess(argv, workdir, devices=device_count)
    interrupted.wait_until(lambda: len(list(workdir.glob("*/config.json"))) >= worker_count)
    interrupted.send_signal(signal.SIGTERM)
    assert interrupted.wait_for_exit() == 143
    assert f"with {worker_count} workers" in interrupted.output
    resumed = CommandProcess(
        argv, workdir, devices=device_count, setup_fn=disable_throughput_measurement
    )
    resumed.wait_for_success()
    final_epoch = f"epoch {EPOCH_COUNT}/{EPOCH_COUNT}"
    final_lines = [line for line in resumed.output.splitlines() if final_epoch in line]
    assert final_lines
    assert all("-seed" in line for line in final_lines)

    expected_results = ResultStore(sequential_workdir / "results").by_name
    actual_results = ResultStore(workdir / "results").by_name
    assert len(expected_results) == TRIAL_COUNT
    for name, expected in expected_results.items():
        actual = actual_results[name]
        assert digest_run(workdir / name) == digest_run(sequential_workdir / name)
        assert actual.last_epoch["test_loss"] == expected.last_epoch["test_loss"]
        assert actual.hardware.startswith("1/")
        assert "hopejax_commit" in actual.versions


def test_train_trials_one_trial_per_device_uses_all_devices_concurrently():
    trials = create_trials("mlp_hope", 8)
    barrier = threading.Barrier(4)
    assignments = []

    def record_assignment(trial, mesh, _stop_signal):
        barrier.wait(60)
        assignments.append((trial.seed, *mesh.devices))

    WorkerPool(trials, 1).train_trials(trials, record_assignment, print)
    seeds, devices = zip(*assignments, strict=True)
    assert sorted(seeds) == list(range(8))
    assert set(devices) == set(jax.devices())


def test_train_trials_failing_trial_stops_others_and_raises_its_error():
    trials = create_trials("mlp_hope", 8)
    barrier = threading.Barrier(4)
    started_seeds = []

    def fail_or_wait_for_stop(trial, _mesh, stop_signal):
        started_seeds.append(trial.seed)
        barrier.wait(60)
        if trial.seed == 2:
            raise HopejaxError("the disk is full")
        while not stop_signal.is_set():
            time.sleep(0.01)
        raise Interrupted(1, stop_signal.signal_number)

    with pytest.raises(HopejaxError, match="the disk is full"):
        WorkerPool(trials, 1).train_trials(trials, fail_or_wait_for_stop, print)
    assert sorted(started_seeds) == [0, 1, 2, 3]


@pytest.mark.usefixtures("device_client_stub")
@pytest.mark.parametrize(
    ("config_name", "trial_count", "gigabytes", "expected"),
    [
        ("cifar10_hope", 99, 60, 3),
        ("cifar10_hope_fast", 5, 60, 2),
        ("cifar10_hope", 99, 6, 1),
        ("imagenet_vgg16_hope", 99, 60, 0),
        ("cifar10_hope", 99, None, 0),  # A CPU that is split into four devices.
    ],
)
def test_worker_pool_default_shares_gpus_only_among_small_trials(
    monkeypatch, config_name, trial_count, gigabytes, expected
):
    memory_stats = {"bytes_limit": gigabytes * 10**9} if gigabytes else None
    device = SimpleNamespace(memory_stats=lambda: memory_stats)
    monkeypatch.setattr(jax, "devices", lambda: [device] * 4)
    monkeypatch.setattr(worker_pool, "DeviceMesh", lambda: None)
    assert WorkerPool(create_trials(config_name, trial_count), None).trials_per_device == expected


@pytest.mark.usefixtures("device_client_stub")
@pytest.mark.parametrize(
    ("core_count", "gigabytes", "trial_count", "expected_worker_count"),
    [(2, 16, 9, 2), (8, 16, 9, 3), (64, 512, 5, 5), (64, 512, 99, 16), (8, 6, 9, 1), (8, 2, 9, 1)],
)
def test_worker_pool_default_on_cpu_is_limited_by_cores_and_memory(
    monkeypatch, core_count, gigabytes, trial_count, expected_worker_count
):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    monkeypatch.setattr(worker_pool, "count_available_cores", lambda: core_count)
    monkeypatch.setattr(worker_pool, "get_host_memory_bytes", lambda: gigabytes << 30)
    pool = WorkerPool(create_trials("mlp_hope", trial_count), None)
    assert len(pool.meshes) == expected_worker_count


@pytest.mark.usefixtures("device_client_stub")
def test_worker_pool_unsafe_cublas_allows_one_trial_per_gpu(monkeypatch):
    memory_stats = {"bytes_limit": 140 * 10**9}
    device = SimpleNamespace(memory_stats=lambda: memory_stats, compute_capability="10.0")
    monkeypatch.setattr(jax, "devices", lambda: [device] * 4)
    monkeypatch.setattr(cuda, "_get_package_version", lambda name: ())
    trials = create_trials("cifar10_hope", 99)
    assert WorkerPool(trials, None).trials_per_device == 1
    with pytest.raises(HopejaxError, match=r"must be 0 or 1 on this GPU, got 2.*cuda13"):
        WorkerPool(trials, 2)


def test_worker_pool_too_many_trials_per_device_raises():
    error = run_sweep("--config=mlp_hope", "--runs-per-device=17", expected_status=1)
    assert "must be in [0, 16], got 17" in error

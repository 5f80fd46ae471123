"""Measures the overhead of recording the dynamics, in a custom loop and in the trainer.

    python benchmarks/dynamics.py

A whole run's time varies by more than the cost, so this times the parts: interleaved steps with and
without the recorder, and one record. The trainer's steps run on random images.
"""

import functools
import inspect
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from reporting import print_header, print_row, time_call

import hopejax
from hopejax.config import load_config
from hopejax.data import from_arrays
from hopejax.training.distributed import DeviceMesh
from hopejax.training.initialization import create_train_state
from hopejax.training.monitoring import DynamicsMonitor
from hopejax.training.setup import TrainingSetup
from hopejax.training.signal_meter import SignalMeter
from hopejax.training.throughput import StepBenchmark

CONFIGS = ("mlp_hope", "quickstart", "cifar10_hope")
COMPARISON_SECONDS = 30
DEFAULT_INTERVAL = inspect.signature(hopejax.record_dynamics).parameters["every"].default


def compare_steps(
    baseline_fn: Callable[[], object], recording_fn: Callable[[], object]
) -> tuple[float, str]:
    """Returns the median seconds of `baseline_fn`, and the overhead of `recording_fn` as text."""
    baseline_fn()
    recording_fn()
    step_times = []
    overheads = []
    deadline = time.perf_counter() + COMPARISON_SECONDS
    while time.perf_counter() < deadline:
        # The symmetric order cancels a linear drift of the machine's speed.
        times = [time_call(fn) for fn in (baseline_fn, recording_fn, recording_fn, baseline_fn)]
        step_times.append((times[0] + times[3]) / 2)
        overheads.append((times[1] + times[2]) / (times[0] + times[3]) - 1)
    standard_error = 1.25 * statistics.stdev(overheads) / len(overheads) ** 0.5  # of a median
    overhead = f"{statistics.median(overheads):+.1%} ± {standard_error:.1%}"
    return statistics.median(step_times), overhead


def create_setup(config_name: str, **overrides: Any) -> TrainingSetup:
    config = load_config(config_name, **overrides)
    channels = 1 if config.dataset == "fashion_mnist_subset" else 3
    shape = (4000, config.image_size, config.image_size, channels)
    images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    labels = np.arange(len(images)) % 10
    dataset = from_arrays((images[:2000], labels[:2000]), (images[2000:], labels[2000:]))
    return TrainingSetup.create(config, dataset, DeviceMesh())


def measure_custom_loop(config_name: str) -> list[str]:
    """Returns the table cells for `record_dynamics` in a plain optax loop."""
    setup = create_setup(config_name)
    predictor = create_train_state(setup).predictor
    params = predictor.params
    split = setup.dataset.train
    pixels, labels = (x[: setup.config.batch_size] for x in (split.images, split.labels))
    batch = predictor.normalize(pixels), labels, jax.random.key(0), 0

    def compute_loss(params: Any, batch: tuple) -> jax.Array:
        return setup.objective(predictor.variables | {"params": params}, *batch)[0]

    def create_step_fn(*transforms: optax.GradientTransformation) -> Callable[[], object]:
        tx = optax.chain(*transforms, hopejax.hope(optax.sgd(1e-4, 0.9), 0.01))
        carry = jax.device_put([params, tx.init(params)])

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def train_step(params: Any, state: Any, batch: tuple) -> tuple[Any, Any]:
            updates, state = tx.update(jax.grad(compute_loss)(params, batch), state, params)
            return optax.apply_updates(params, updates), state

        def run_step() -> object:
            carry[:] = train_step(*carry, batch)
            return jax.block_until_ready(carry)

        return run_step

    idle_recorder = hopejax.record_dynamics(0.01, every=10**6)
    step_seconds, overhead = compare_steps(create_step_fn(), create_step_fn(idle_recorder))
    recorder = hopejax.record_dynamics(0.01)
    arguments = jax.device_put((params, recorder.init(params), params))
    record_fn = jax.jit(lambda *arguments: recorder.update(*arguments)[1])
    record_seconds = statistics.median(time_call(record_fn, *arguments) for _ in range(9))
    return [*format_costs(step_seconds, overhead, record_seconds, DEFAULT_INTERVAL), ""]


def measure_trainer(config_name: str) -> list[str]:
    """Returns the table cells for the trainer's `DynamicsMonitor`."""
    setup = create_setup(config_name, dynamics_every=-1)
    benchmarks = StepBenchmark(create_setup(config_name, dynamics_every=0)), StepBenchmark(setup)
    step_fns = [functools.partial(x.measure_throughput, 0, min_calls=1) for x in benchmarks]
    step_seconds, overhead = compare_steps(*step_fns)

    predictor = create_train_state(setup).predictor
    monitor = DynamicsMonitor(setup)
    snapshot = monitor.snapshot_kernels(0, 1, predictor.params)
    assert snapshot is not None
    jax.clear_caches()
    compile_seconds, *record_times = (
        time_call(monitor.compute_record, snapshot, snapshot.kernels) for _ in range(9)
    )
    record_seconds = statistics.median(record_times)
    monitor.update_interval(cost_in_steps=record_seconds / step_seconds)
    interval = next(n for n in range(1, 10**6) if monitor.snapshot_kernels(n, 1, predictor.params))
    signal_seconds = time_call(SignalMeter(setup.adapter, setup.kernels), predictor, setup.test)
    cells = format_costs(step_seconds, overhead, record_seconds, interval)
    return [*cells, f"{compile_seconds:.1f} + {signal_seconds:.1f} s"]


def format_costs(
    step_seconds: float, overhead: str, record_seconds: float, interval: int
) -> list[str]:
    time_fraction = record_seconds / step_seconds / interval
    return [
        f"{1000 * step_seconds:.0f} ms",
        overhead,
        f"{1000 * record_seconds:.1f} ms",
        f"{time_fraction:.2%} at {interval}",
    ]


def main() -> None:
    hopejax.ops.keep_freed_memory()  # As in the command. It also reduces the variance.
    print(f"jax {jax.__version__}, {jax.devices()[0].device_kind}")
    print_header(
        "network", "loop", "step", "other steps", "a record", "records", "compiling + signal"
    )
    for config_name in CONFIGS:
        print_row(config_name, "custom", *measure_custom_loop(config_name))
        print_row(config_name, "trainer", *measure_trainer(config_name))


if __name__ == "__main__":
    main()

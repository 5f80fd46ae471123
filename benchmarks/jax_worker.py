"""The JAX worker of compare.py, which times hopejax's trainer, its prediction, or plain Flax."""

import contextlib
import functools
import logging
import math
import runpy
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from ml_collections import ConfigDict
from worker_protocol import BenchmarkWorker, parse_case, send_result, serve_rounds

import hopejax
from hopejax import ops
from hopejax.analysis import load_model
from hopejax.config import load_config
from hopejax.data import ArraySplit, Dataset
from hopejax.models import get_named_layers
from hopejax.runs.directory import RunDirectory
from hopejax.sweeps.worker_pool import create_client_meshes
from hopejax.training import compilation_cache, train_and_evaluate
from hopejax.training.distributed import DeviceMesh
from hopejax.training.initialization import create_train_state
from hopejax.training.setup import TrainingSetup
from hopejax.training.throughput import create_warm_benchmark
from hopejax.training.train_step import TrainStep

VERSION = f"jax {jax.__version__}"


def wait_for_result(result: Any = None) -> int:
    jax.block_until_ready(result)
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)


def create_random_dataset(case: dict[str, Any]) -> Dataset:
    batch, shape = case["batch_size"], (case["image_size"], case["image_size"], 3)
    images = np.random.default_rng(0).integers(0, 256, (batch * case["steps"], *shape), np.uint8)
    labels = np.arange(len(images), dtype=np.int32) % case["classes"]
    names = tuple(map(str, range(case["classes"])))
    test = ArraySplit(images[:batch], labels[:batch])
    return Dataset(ArraySplit(images, labels), test, names, shape, (), "random")


def time_training(case: dict[str, Any], config: ConfigDict) -> None:
    """Reports the speed of each epoch of `train_and_evaluate`, as metrics.jsonl records it."""
    workdir = RunDirectory(tempfile.mkdtemp(dir=case["temporary_directory"]))

    def pause_after_epoch(record: logging.LogRecord) -> bool:
        if record.msg.startswith("epoch"):
            metrics = workdir.read_history()[-1]
            cpu_seconds = -1.0
            # A background save must not overlap the next worker's round.
            while time.process_time() - cpu_seconds > 0.02 or any(
                workdir.path.glob("checkpoints/*tmp*")
            ):
                cpu_seconds = time.process_time()
                time.sleep(0.2)
            send_result(metrics["images_per_second"], wait_for_result(), version=VERSION)
        return False

    ops.keep_freed_memory()  # as the command does
    logging.getLogger("hopejax").setLevel(logging.INFO)
    logging.getLogger("hopejax").addFilter(pause_after_epoch)
    train_and_evaluate(config, workdir.path, create_random_dataset(case))


def time_train_steps(case: dict[str, Any], config: ConfigDict) -> None:
    """Times the trainer's step on device-resident data, in `case["runs"]` concurrent runs."""
    ops.keep_freed_memory()
    dataset = create_random_dataset(case)
    calls = math.ceil(case["steps"] / ops.get_platform_config().steps_per_call)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(case["runs"]) as threads:
        setups = [
            TrainingSetup.create(config, dataset, mesh)
            for mesh in create_client_meshes(case["runs"])
        ]
        benchmarks = [
            stack.enter_context(create_warm_benchmark(setup)) for setup in setups[: case["runs"]]
        ]
        while True:
            start_time = time.perf_counter()
            list(threads.map(lambda benchmark: benchmark.measure_throughput(0, calls), benchmarks))
            images = len(benchmarks) * len(dataset.train)
            peak_bytes = len(benchmarks) * benchmarks[0].get_peak_bytes()
            send_result(images / (time.perf_counter() - start_time), peak_bytes, version=VERSION)


def create_run(case: dict[str, Any], config: ConfigDict) -> None:
    """Trains one step in `case["workdir"]`, for `time_prediction` to load."""
    config.update(epochs=1, batch_size=2, dynamics_every=0, learning_rate=1e-6)
    train_and_evaluate(
        config, case["workdir"], create_random_dataset(case | {"batch_size": 2, "steps": 1})
    )
    send_result(0)


def time_prediction(case: dict[str, Any], config: ConfigDict) -> None:
    """Times the model that `load_model` returns, from NumPy pixels to NumPy logits."""
    workdir = tempfile.mkdtemp(dir=case["temporary_directory"])
    training = case | {"task": "create_run", "workdir": workdir}
    # A separate process keeps the training out of this one's peak memory.
    BenchmarkWorker(sys.executable, "jax_worker.py", training).close()
    model, images = load_model(workdir), create_random_dataset(case).test.images
    serve_rounds(lambda: model(images), wait_for_result, case, version=VERSION)


def compute_losses(case: dict[str, Any], config: ConfigDict) -> None:
    """Writes the initial kernels and a batch for PyTorch, and reports the losses from there."""
    setup = TrainingSetup.create(config, create_random_dataset(case), DeviceMesh())
    state = create_train_state(setup)
    batch = setup.dataset.test
    kernels = {
        name: next(value for key, value in state.params[name].items() if "kernel" in key)
        for name, _ in get_named_layers(setup.adapter.module.layers)
    }
    np.savez(case["file"], images=batch.images - state.normalization["mean"], **kernels)
    train_step = TrainStep(setup)
    state = train_step.shard_state(state)
    losses = []
    images, labels = setup.mesh.shard((batch.images[None], batch.labels[None]), 1)
    with jax.default_matmul_precision("highest"):
        for _ in range(case["steps"]):
            state, loss = train_step.run_steps(state, images, labels)
            losses.append(float(loss))
    send_result(0, losses=losses)


def serve_sgd(case: dict[str, Any], loss_fn: Any, params: Any) -> None:
    optimizer = optax.sgd(1e-4, momentum=0.9)

    @functools.partial(jax.jit, donate_argnums=0)
    def train_step(state: Any, images: jax.Array) -> Any:
        updates, moments = optimizer.update(jax.grad(loss_fn)(state[0], images), state[1])
        return optax.apply_updates(state[0], updates), moments

    state = [jax.device_put((params, optimizer.init(params)))]
    images = jax.device_put(create_random_dataset(case).test.images / np.float32(255))

    def run_step() -> Any:
        state[0] = train_step(state[0], images)
        return state[0]

    serve_rounds(run_step, wait_for_result, case, version=VERSION)


def time_plain_flax(case: dict[str, Any], config: ConfigDict) -> None:
    reference = runpy.run_path(str(Path(__file__).parents[1] / "tests/helpers/plain_flax.py"))
    setup = TrainingSetup.create(config, create_random_dataset(case), DeviceMesh())
    state, network = (
        create_train_state(setup),
        reference["PlainNetwork"](setup.adapter.module.layers),
    )
    variables = reference["convert_to_plain_variables"](state.params, state.batch_stats)

    def compute_loss(params: Any, images: jax.Array) -> jax.Array:
        logits, _ = network.apply(
            variables | {"params": params},
            images,
            True,
            rngs={"dropout": jax.random.key(0)},
            mutable="batch_stats",
        )
        return optax.softmax_cross_entropy_with_integer_labels(
            logits, setup.dataset.test.labels
        ).mean()

    serve_sgd(case, compute_loss, variables["params"])


def time_custom_model(case: dict[str, Any], _config: ConfigDict) -> None:
    """Times a custom NHWC model under `jax.jit`, with HopeConv or with pairs of nn.Conv."""
    layers: list[Any] = []
    for features in (32, 64, 128):
        pair = [nn.Conv(features // 2, (3, 3), use_bias=False), nn.Conv(features, (3, 3))]
        layers += pair if case["plain"] else [hopejax.HopeConv(features, features // 2)]
        layers += [nn.relu, lambda x: nn.avg_pool(x, (2, 2), (2, 2))]
    model = nn.Sequential(layers)
    params = model.init(jax.random.key(0), np.zeros((1, 8, 8, 3), np.float32))
    serve_sgd(case, lambda params, images: (model.apply(params, images) ** 2).mean(), params)


def time_matmul(case: dict[str, Any], _config: ConfigDict) -> None:
    """Times a large matrix product, in equivalent images/s of VGG-16 Single-HOPE-Block."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    operations_per_image = 110e9
    matrix = jax.random.normal(jax.random.key(0), (side, side), case["dtype"])
    images = {"batch_size": 2 * side**3 / operations_per_image, "steps": 20}
    serve_rounds(lambda: matrix @ matrix, wait_for_result, case | images, version=VERSION)


TASKS = {
    "train": time_training,
    "bare_steps": time_train_steps,
    "create_run": create_run,
    "predict": time_prediction,
    "losses": compute_losses,
    "plain_flax": time_plain_flax,
    "custom_model": time_custom_model,
    "matmul": time_matmul,
}

if __name__ == "__main__":
    case = parse_case()
    compilation_cache.enable_compilation_cache()
    TASKS[case["task"]](case, load_config(case["config"], **case["changes"]))

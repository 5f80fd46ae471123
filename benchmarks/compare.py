"""Benchmarks hopejax against PyTorch, ONNX Runtime and plain Flax: ratios and peak memory.

Each implementation runs in a separate process, and their rounds are interleaved so that all see the
same machine load. The same command runs on a GPU, if both JAX and PyTorch can use it.
"""

import argparse
import dataclasses
import itertools
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from worker_protocol import BenchmarkWorker

from hopejax.config import load_config
from hopejax.models import is_hope, layer_table
from hopejax.ops.hardware import has_nvidia_gpu

Case = dict[str, Any]
# A title, the cases by name, and the pairs of name prefixes to compare.
Comparison = tuple[str, dict[str, Case], list[tuple[str, str]]]
ON_GPU = has_nvidia_gpu()
DTYPES = ("float32", "bfloat16")
TORCH_MODES = ("eager", "default", *(["max-autotune-no-cudagraphs"] if ON_GPU else []))
CONCURRENT_RUN_COUNT = 3
LIN_VARIANTS = {"single_hope_block": "single_lin_block", "multi_hope_blocks": "multi_lin_blocks"}


def create_case(task: str, steps: int, config_name: str = "cifar10_hope", **changes: Any) -> Case:
    changes = {"dtype": "float32", "learning_rate": 1e-3} | changes
    config = load_config(config_name, **changes)
    classes = 1000 if config.network == "vgg16" else 10
    table = layer_table(
        config.network, config.variant, classes, width=config.width, dropout=config.dropout
    )
    return {
        **{name: config[name] for name in ("batch_size", "image_size", "dtype", "learning_rate")},
        "task": "bare_steps" if ON_GPU and task == "train" else task,
        "runs": 1,
        "steps": steps * (100 if ON_GPU and task != "losses" and config.image_size < 224 else 1),
        "config": config_name,
        "changes": changes,
        "classes": classes,
        "beta": config.beta / config.beta_batch_size if is_hope(config.variant) else 0,
        "layers": [{"kind": type(layer).__name__, **dataclasses.asdict(layer)} for layer in table],
    }


def add_torch_cases(jax_case: Case, dtypes: tuple[str, ...] = DTYPES[:1]) -> dict[str, Case]:
    cases = {}
    for dtype in dtypes:
        cases[f"hopejax {dtype}"] = jax_case | {"changes": jax_case["changes"] | {"dtype": dtype}}
        for mode in TORCH_MODES:
            name = f"torch {dtype} {'compiled' if mode == 'default' else mode}"
            cases[name] = jax_case | {"dtype": dtype, "mode": mode}
    return cases


def create_gpu_cases(cases: dict[str, Case]) -> dict[str, Case]:
    """Adds CUDA graphs and concurrent runs to `cases`, since small steps are launch-bound."""
    jax_case = cases["hopejax bfloat16"]
    torch_case = cases["torch bfloat16 compiled"]
    return {
        "torch bfloat16 CUDA graph": torch_case | {"graphs": 1},
        f"shared hopejax, {CONCURRENT_RUN_COUNT} runs": jax_case | {"runs": CONCURRENT_RUN_COUNT},
        f"shared torch, {CONCURRENT_RUN_COUNT} CUDA graphs": torch_case
        | {"graphs": CONCURRENT_RUN_COUNT},
    }


def list_cifar_comparisons(steps: int) -> Iterator[Comparison]:
    for variant in ("baseline", *LIN_VARIANTS):
        cases = add_torch_cases(create_case("train", steps, variant=variant), DTYPES)
        pairs = [("hopejax float32", "torch float32"), ("hopejax", "torch")]
        if ON_GPU:
            cases |= create_gpu_cases(cases)
            pairs.append(("shared hopejax", "shared torch"))
        else:  # On a CPU, its matrix products are float32 in both cases.
            del cases["hopejax bfloat16"]
        yield f"CIFAR {variant}", cases, pairs


def list_overhead_comparisons(steps: int) -> Iterator[Comparison]:
    for variant, lin_variant in LIN_VARIANTS.items():
        cases = {
            "HOPE": create_case("train", steps, variant=variant, dtype="auto"),
            "LIN": create_case("train", steps, variant=lin_variant, dtype="auto"),
        }
        pairs = [("HOPE", "LIN")]
        if variant == "single_hope_block":
            cases["augmented"] = create_case("train", steps, dtype="auto", augment=True)
            cases["4 microbatches"] = create_case("train", steps, dtype="auto", accumulation=4)
            pairs += [("augmented", "HOPE"), ("4 microbatches", "HOPE")]
        yield f"Overheads of {variant}", cases, pairs


def list_vgg_comparisons(steps: int) -> Iterator[Comparison]:
    batch_size, steps = (128, 20) if ON_GPU else (16, 1)
    jax_case = create_case("train", steps, "imagenet_vgg16_hope", batch_size=batch_size)
    cases = add_torch_cases(jax_case, (DTYPES[ON_GPU],))
    cases["matrix product"] = jax_case | {"task": "matmul", "dtype": DTYPES[ON_GPU]}
    yield f"VGG-16, batch {batch_size}", cases, [("hopejax", "torch"), ("hopejax", "matrix")]


def list_prediction_comparisons(steps: int) -> Iterator[Comparison]:
    vgg = "imagenet_vgg16_hope"
    for title, jax_case in {
        "batch 100": create_case("predict", steps, batch_size=100),
        "one image": create_case("predict", 100, batch_size=1),
        "VGG-16, batch 10": create_case("predict", 1, vgg, batch_size=10),
        "VGG-16, one image": create_case("predict", steps, vgg, batch_size=1),
    }.items():
        cases = add_torch_cases(jax_case)
        if not ON_GPU:
            cases["torch in ONNX Runtime"] = jax_case | {"mode": "eager", "onnx": True}
        yield f"Prediction, {title}", cases, [("hopejax", "torch")]


def list_shape_comparisons(steps: int) -> Iterator[Comparison]:
    shapes: list[dict[str, Any]] = [
        {"batch_size": 7},
        {"batch_size": 32},
        {"batch_size": 512, "width": 0.25},
        {"batch_size": 32, "image_size": 28},
        {"batch_size": 16, "image_size": 64},
        {"batch_size": 16, "image_size": 96},
        {"batch_size": 100, "width": 0.25},
        {"batch_size": 16, "width": 2.0},
    ]
    for shape in shapes:
        cases = {
            "hopejax": create_case("train", 3, **shape),
            "flax": create_case("plain_flax", 1, **shape),
        }
        yield str(shape), cases, [("hopejax", "flax")]
    for batch_size, image_size in ((32, 32), (7, 64)):
        custom_case = create_case("custom_model", 10, batch_size=batch_size, image_size=image_size)
        cases = {"hopejax": custom_case | {"plain": False}, "flax": custom_case | {"plain": True}}
        yield (
            f"HopeConv in a model, batch {batch_size}, {image_size} px",
            cases,
            [("hopejax", "flax")],
        )


SUITES = {
    "cifar": list_cifar_comparisons,
    "overheads": list_overhead_comparisons,
    "vgg": list_vgg_comparisons,
    "predict": list_prediction_comparisons,
    "shapes": list_shape_comparisons,
}


def start_worker(
    case: Case, options: argparse.Namespace, python: str = sys.executable
) -> BenchmarkWorker:
    case = case | {"temporary_directory": options.temporary_directory}
    if "mode" in case:
        return BenchmarkWorker(options.torch_python, "torch_worker.py", case)
    return BenchmarkWorker(python, "jax_worker.py", case)


def check_losses_match(options: argparse.Namespace) -> None:
    """Asserts that hopejax and PyTorch compute the same losses from the same weights."""
    jax_case = create_case("losses", 3, batch_size=32, dropout=0.0, learning_rate=0.01, beta=15.0)
    jax_case["file"] = f"{options.temporary_directory}/weights.npz"
    losses = []
    for case in (jax_case, jax_case | {"mode": "eager"}):
        worker = start_worker(case, options)
        losses.append(worker.last_result["losses"])
        worker.close()
    np.testing.assert_allclose(*losses, rtol=1e-3)
    print("Losses of hopejax and PyTorch:", *np.round(losses, 5))


def run_comparison(
    title: str, cases: dict[str, Case], pairs: list[tuple[str, str]], options: Any
) -> None:
    workers = {
        (name, python): start_worker(case, options, python)
        for name, case in cases.items()
        if not any(text in name for text in options.skip)
        for python in ([""] if "mode" in case else options.jax_python)
    }
    rounds = [{key: workers[key].run_round() for key in workers} for _ in range(options.rounds)]
    median = {key: statistics.median(speeds[key] for speeds in rounds) for key in workers}
    label = {key: f"{key[0]} ({workers[key].last_result['version']})" for key in workers}
    print(f"\n{title}")
    for key, worker in workers.items():
        print(
            f"  {label[key]:48} {median[key]:9.1f} images/s {worker.last_result['peak_mb']:7.0f} MB"
        )
        worker.close()
    for pair, python in itertools.product(pairs, options.jax_python):
        keys = [key for key in workers if key[1] in ("", python)]
        groups = [[key for key in keys if key[0].startswith(name)] for name in pair]
        if not all(groups):  # skipped
            continue
        # Each library's fastest case. Ratios are per round, because the machine's speed drifts.
        subject, peer = (max(group, key=median.get) for group in groups)
        ratios = [speeds[subject] / speeds[peer] for speeds in rounds]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(
            f"  {label[subject]} / {label[peer]}: {statistics.median(ratios):.3f} ({spread})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"Any of twin, {', '.join(SUITES)} (default: all)."
    )
    parser.add_argument("--torch-python", default=sys.executable, help="Interpreter with PyTorch.")
    parser.add_argument(
        "--jax-python",
        nargs="+",
        default=[sys.executable],
        help="One interpreter for each JAX version.",
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=5, help="Steps per round (x 100 on a GPU).")
    parser.add_argument(
        "--only", default="", help="Run only the comparisons whose title contains this."
    )
    parser.add_argument(
        "--skip", nargs="+", default=[], help="Skip the cases whose name contains one of these."
    )
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share one GPU.
    with tempfile.TemporaryDirectory() as options.temporary_directory:
        for name in options.suites or ["twin", *SUITES]:
            if name == "twin":
                check_losses_match(options)
                continue
            for title, cases, pairs in SUITES[name](options.steps):
                if options.only in title:
                    run_comparison(title, cases, pairs, options)


if __name__ == "__main__":
    main()

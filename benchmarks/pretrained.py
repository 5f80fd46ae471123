"""Measures the accuracy and the speed of converted networks.

python benchmarks/pretrained.py accuracy timm/resnet18.tv_in1k IMAGES TEST_IMAGES DIR --compute=0.5
python benchmarks/pretrained.py speed DIR/original DIR/converted

IMAGES holds the calibration images, and TEST_IMAGES other ImageNet images whose paths contain their
WordNet ids. `speed` needs hopejax's extra `onnx`.
"""

import argparse
import re
import resource
import time
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from hopejax import ops
from hopejax.analysis import export_onnx, load_model
from hopejax.conversion import convert
from hopejax.data import find_images
from hopejax.models.costs import count_multiply_adds

REDUCED_SIZE = 160  # This has about half the multiply-adds of 224 pixels.


def predict_at_reduced_size(model, pixels: np.ndarray) -> np.ndarray:
    """Returns the logits of the pretrained `model` on `pixels`, resized to `REDUCED_SIZE`."""
    size = (REDUCED_SIZE, REDUCED_SIZE)
    resized = np.stack([Image.fromarray(image).resize(size) for image in pixels])
    normalization = model.predictor.normalization
    images = (resized - normalization["mean"][0, 0]) / normalization["deviation"]
    apply_fn = jax.jit(model.adapter.module.apply)
    variables = jax.device_put(model.predictor.variables)
    batches = np.split(images, range(10, len(images), 10))
    return np.concatenate([apply_fn(variables, batch) for batch in batches])


def print_comparison(name: str, before: np.ndarray, after: np.ndarray, labels: np.ndarray) -> None:
    """Prints the accuracy of the predicted classes `after` against that of `before`."""
    change = 100 * ((after == labels).astype(int) - (before == labels))
    print(
        f"{name}: top-1 accuracy {np.mean(before == labels):.1%} before and "
        f"{np.mean(after == labels):.1%} after, on {len(labels)} images ({(change < 0).sum()} "
        f"lost, {(change > 0).sum()} won, standard error "
        f"{change.std(ddof=1) / len(labels) ** 0.5:.1f} points), "
        f"agreement {np.mean(before == after):.1%}",
        flush=True,
    )


def measure_accuracy(arguments: argparse.Namespace) -> None:
    """Converts a network on all the calibration images, and scores it on the test images."""
    source = arguments.source
    converted_path = arguments.directory / "converted"
    options = {name: getattr(arguments, name) for name in ("variant", "compute", "steps")}
    start_time = time.perf_counter()
    _, summary = convert(source, arguments.images, converted_path, holdout=0, **options)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(
        f"{summary.compute:.1%} of the multiply-adds, fitted on {summary.fitted_on} images in "
        f"{time.perf_counter() - start_time:.0f} s and {peak_gigabytes:.1f} GB",
        flush=True,
    )

    convert(source, arguments.images, arguments.directory / "original", compute=1, holdout=0)
    original = load_model(arguments.directory / "original")
    files = find_images(arguments.test_images)
    wordnet_ids = [re.findall(r"n\d{8}", str(file))[-1] for file in files]
    labels = np.array([original.class_names.index(name) for name in wordnet_ids])
    pixels = np.stack([original.read(file) for file in files])
    before = original(pixels).argmax(1)
    print_comparison("converted", before, load_model(converted_path)(pixels).argmax(1), labels)
    if arguments.compare_size:
        shape = (REDUCED_SIZE, REDUCED_SIZE, 3)
        multiply_adds = count_multiply_adds(original.adapter.module.layers, shape)
        name = f"at {REDUCED_SIZE} px ({multiply_adds / original.adapter.multiply_adds:.1%})"
        print_comparison(name, before, predict_at_reduced_size(original, pixels).argmax(1), labels)


def compare_speed(arguments: argparse.Namespace) -> None:
    """Times the predictions of two runs in interleaved rounds, and prints the median ratio."""
    import onnxruntime

    models = [load_model(run) for run in arguments.runs]
    options = onnxruntime.SessionOptions()
    # A session's spinning threads would slow the other session.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    sessions = [onnxruntime.InferenceSession(export_onnx(model), options) for model in models]
    onnx_fns = [
        lambda x, session=session: session.run(None, {"pixels": x})[0] for session in sessions
    ]
    for batch in (1, 8):
        shape = (batch, *models[0].image_shape)
        pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        max_difference = max(
            np.abs(a(pixels) - b(pixels)).max() for a, b in zip(models, onnx_fns, strict=True)
        )
        for name, pair in [("hopejax", models), ("ONNX Runtime", onnx_fns)]:
            seconds = np.zeros((20 if batch == 1 else 5, 2))
            for round_index, model_index in np.ndindex(seconds.shape):
                start_time = time.perf_counter()
                pair[model_index](pixels)
                seconds[round_index, model_index] = time.perf_counter() - start_time
            first, second = batch / np.median(seconds, 0)
            ratio = np.median(seconds[:, 0] / seconds[:, 1])
            print(f"batch {batch}, {name}: {first:.1f} and {second:.1f} images/s ({ratio:.2f})")
        print(
            f"batch {batch}: the logits of the two runtimes differ by at most {max_difference:.1e}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    accuracy = commands.add_parser("accuracy", help=measure_accuracy.__doc__)
    accuracy.set_defaults(function=measure_accuracy)
    for name in ("source", "images", "test_images", "--variant"):
        accuracy.add_argument(name)
    accuracy.add_argument("directory", type=Path, help="Parent of the two output run directories.")
    accuracy.add_argument("--compute", type=float)
    accuracy.add_argument("--steps", type=int)
    accuracy.add_argument(
        "--compare-size",
        action="store_true",
        help=f"Also score the unconverted network at {REDUCED_SIZE} pixels.",
    )
    speed = commands.add_parser("speed", help=compare_speed.__doc__)
    speed.set_defaults(function=compare_speed)
    speed.add_argument("runs", nargs=2)
    arguments = parser.parse_args()
    ops.keep_freed_memory()
    arguments.function(arguments)


if __name__ == "__main__":
    main()

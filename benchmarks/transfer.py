"""Measures few-shot transfer on tasks of 10 CIFAR-100 classes. It downloads pretrained networks.

python benchmarks/transfer.py commands
python benchmarks/transfer.py methods

`commands` runs whole commands. Its setting `pytorch` needs torchvision and transformers, here or in
the environment that --torch-python names. `methods` compares heads and adapters on one backbone.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from reporting import print_header, print_row
from transfer_methods import compare_methods

from hopejax.data import Dataset, open_dataset
from hopejax.runs.directory import RunDirectory

# The flags of `hopejax train DIRECTORY` for each setting.
SETTINGS = {"default": [], "fast": ["--config.image_size=98"], "small": ["--compute=0.5"]}


def write_task(cifar: Dataset, task: int, directory: Path) -> None:
    """Writes 20 training and 50 test images of each class whose label ends in the digit `task`."""
    for name, split, count in [("train", cifar.train, 20), ("test", cifar.test, 50)]:
        for label in range(task, 100, 10):
            class_directory = directory / name / cifar.class_names[label]
            class_directory.mkdir(parents=True)
            for index in np.flatnonzero(split.labels == label)[:count]:
                Image.fromarray(split.images[index]).save(class_directory / f"{index}.png")


def measure_command(command: list) -> tuple[str, str]:
    """Runs `command` without a compilation cache, and returns its output and its cost."""
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    start_time = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    seconds = time.perf_counter() - start_time
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return output, f"{seconds:.0f} s ({cpu_seconds:.0f} s of CPU), {usage.ru_maxrss / 1e6:.1f} GB"


def compare_commands(arguments: argparse.Namespace, directory: Path) -> dict[str, float]:
    """Returns the test error of each setting on `directory`/images, and prints its cost."""
    errors = {}
    for setting in arguments.settings:
        if setting == "pytorch":
            script = Path(__file__).with_name("torch_pretrained.py")
            output, cost = measure_command([arguments.torch_python, script, directory / "images"])
            errors[setting], errors["pytorch with the mean token"] = map(float, output.split())
        else:
            command = [sys.executable, Path(__file__).parents[1] / "main.py", "train"]
            flags = [f"--workdir={directory / setting}", *SETTINGS[setting]]
            _, cost = measure_command([*command, directory / "images", *flags])
            errors[setting] = RunDirectory(directory / setting).read_history()[-1]["test_error"]
        print(f"{setting}: {errors[setting]:.1f}% in {cost}", flush=True)
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("comparison", choices=["commands", "methods"])
    parser.add_argument("--data-dir", default="")
    parser.add_argument("--tasks", nargs="+", type=int, default=[0, 1, 2], choices=range(10))
    settings = [*SETTINGS, "pytorch"]
    parser.add_argument("--settings", nargs="+", default=settings, choices=settings)
    parser.add_argument("--torch-python", default=sys.executable)
    arguments = parser.parse_args()
    cifar = open_dataset("cifar100", data_dir=arguments.data_dir)
    results = []
    for task in arguments.tasks:
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            write_task(cifar, task, directory / "images")
            if arguments.comparison == "commands":
                results.append(compare_commands(arguments, directory))
            else:
                results.append(compare_methods(directory))
    print_header("test error, %", *(f"task {task}" for task in arguments.tasks), "mean")
    for name in results[0]:
        errors = [result[name] for result in results]
        print_row(name, *(f"{error:.1f}" for error in [*errors, np.mean(errors)]))


if __name__ == "__main__":
    main()

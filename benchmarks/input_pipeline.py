"""Measures the ImageNet input pipeline: speed, memory, and time to the first batch.

    python benchmarks/input_pipeline.py IMAGES [speed memory folders tars tfrecord ...]

IMAGES is a directory with some ImageNet-sized JPEG files. Larger datasets hard-link to them.
`speed` needs PyTorch, and tries 1, 2, 4 and more cores. The checks after `memory` time the start on
1.3 million entries in each format. The script needs Linux. Each figure comes from a fresh process.
"""

import argparse
import functools
import json
import multiprocessing
import os
import statistics
import struct
import tarfile
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from hopejax.data import Batch, Split, find_images, open_dataset
from hopejax.data.formats.record_files import compute_masked_crc
from hopejax.data.formats.tar_archives import TRAIN_TAR, VALIDATION_TAR
from hopejax.support.system import count_available_cores

BATCH_SIZE = 128
CROP_SIZE = 224
RESIZE_SIZE = 256
CLASS_COUNT = 1000


def open_train_split(root: Path) -> Split:
    return open_dataset(str(root), image_size=CROP_SIZE, resize_size=RESIZE_SIZE).train


def iterate_epoch(train: Split) -> Iterator[Batch]:
    order = np.random.default_rng(0).permutation(len(train))
    indices = order[: len(order) // BATCH_SIZE * BATCH_SIZE].reshape(-1, BATCH_SIZE)
    return train.batches(indices, training=True, crop_seed=(0, 0))


class PillowDataset:
    """A dataset with torchvision's Resize, RandomCrop and RandomHorizontalFlip, in uint8."""

    def __init__(self, root: Path) -> None:
        self.paths = find_images(root / "train")
        self.random = np.random.default_rng(0)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        image = Image.open(self.paths[index]).convert("RGB")
        width, height = (side * RESIZE_SIZE // min(image.size) for side in image.size)
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        left, top = (int(self.random.integers(side - CROP_SIZE + 1)) for side in image.size)
        image = image.crop((left, top, left + CROP_SIZE, top + CROP_SIZE))
        if self.random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.array(image), 0


def compare_loaders(root: Path, cores: int) -> dict[str, float]:
    """Returns each loader's median images/s, from interleaved epochs on `cores` cores.

    The keys that end in "serial" hold the main process's CPU milliseconds per image.
    """
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    import torch

    dataset: Any = PillowDataset(root)
    options: dict[str, Any] = {}  # On one core, a worker process would only add copying.
    if cores > 1:
        options = {"num_workers": cores, "persistent_workers": True}
        options["multiprocessing_context"] = "fork"
    loader = torch.utils.data.DataLoader(
        dataset, BATCH_SIZE, shuffle=True, drop_last=True, **options
    )
    train = open_train_split(root)
    measurements = defaultdict(list)
    for _ in range(4):
        for name, batches in {"hopejax": iterate_epoch(train), "DataLoader": loader}.items():
            start_time = time.perf_counter()
            start_cpu_time = time.process_time()
            images = sum(BATCH_SIZE for _ in batches)
            measurements[name].append(images / (time.perf_counter() - start_time))
            measurements[f"{name} serial"].append(
                1000 * (time.process_time() - start_cpu_time) / images
            )
    return {name: statistics.median(values[1:]) for name, values in measurements.items()}


def measure_memory_megabytes(root: Path) -> float:
    """Returns the PSS in MB of this process and its workers, late in an epoch over `root`."""
    train = open_train_split(root)
    batches = iterate_epoch(train)
    for _ in range(len(train) // BATCH_SIZE - 1):
        next(batches)
    processes = [psutil.Process(), *psutil.Process().children()]
    return sum(process.memory_full_info().pss for process in processes) / 1e6


def time_first_batch(root: Path) -> float:
    start_time = time.perf_counter()
    next(iterate_epoch(open_train_split(root)))
    return time.perf_counter() - start_time


def call_in_new_process(function: Callable, *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def write_image_directory(
    root: Path, image_files: list[Path], count: int, classes: int = CLASS_COUNT
) -> Path:
    root.mkdir()
    for i, image_file in enumerate(image_files):  # Hard links work only within one file system.
        (root / f".{i}").write_bytes(image_file.read_bytes())
    Image.new("L", (8, 8), 1).save(root / ".val", "JPEG")
    for i in range(count):
        name = f"n{i % classes:08}"
        if i < classes:
            for split in ("train", "val"):
                (root / split / name).mkdir(parents=True)
            os.link(root / ".val", root / "val" / name / "val.JPEG")
        os.link(f"{root}/.{i % len(image_files)}", f"{root}/train/{name}/{name}_{i}.JPEG")
    return root


def encode_tar_member(name: str, content: bytes) -> bytes:
    info = tarfile.TarInfo(name)
    info.size = len(content)
    return info.tobuf() + content + bytes(-len(content) % 512)


def write_tars(root: Path, image: bytes, count: int) -> Path:
    root.mkdir()
    end = bytes(1024)
    members = (encode_tar_member(f"n00000000_{i}.JPEG", image) for i in range(count // CLASS_COUNT))
    one_class = b"".join(members) + end
    with (root / TRAIN_TAR).open("wb") as file:
        file.writelines(
            encode_tar_member(f"n{label:08}.tar", one_class) for label in range(CLASS_COUNT)
        )
        file.write(end)
    members = (encode_tar_member(f"n00000000_val_{i}.JPEG", image) for i in range(50_000))
    (root / VALIDATION_TAR).write_bytes(b"".join(members) + end)
    return root


def write_tfds(root: Path, image: bytes, count: int, dataset_format: str) -> Path:
    from array_record.python.array_record_module import ArrayRecordWriter
    from tensorflow_datasets.proto import tf_example_pb2

    root.mkdir()
    example = tf_example_pb2.Example()
    example.features.feature["image"].bytes_list.value.append(image)
    example.features.feature["label"].int64_list.value.append(0)
    record = example.SerializeToString()
    length = count // 1024
    shard = root / "shard"
    if dataset_format == "tfrecord":  # The length's checksum is left as zeros.
        framed = (
            struct.pack("<Q4x", len(record))
            + record
            + struct.pack("<I", compute_masked_crc(record))
        )
        shard.write_bytes(framed * length)
    else:
        writer = ArrayRecordWriter(str(shard), "group_size:1")
        for _ in range(length):
            writer.write(record)
        writer.close()
    for i in range(1024):
        (root / f"set-train.{dataset_format}-{i:05}-of-01024").hardlink_to(shard)
    (root / f"set-test.{dataset_format}-00000-of-00001").hardlink_to(shard)
    splits = {"train": [length] * 1024, "test": [length]}
    info = {
        "fileFormat": dataset_format,
        "splits": [{"name": n, "shardLengths": splits[n]} for n in splits],
    }
    (root / "dataset_info.json").write_text(json.dumps(info))
    (root / "label.labels.txt").write_text("a\nb\n")
    return root


def measure_speed(core_counts: list[int], directory: Path, image_files: list[Path]) -> None:
    for cores in core_counts:
        root = write_image_directory(
            directory / f"speed{cores}", image_files, max(16, 4 * cores) * BATCH_SIZE, classes=8
        )
        speeds = call_in_new_process(compare_loaders, root, cores)
        hopejax_speed, torch_speed = speeds["hopejax"], speeds["DataLoader"]
        print(
            f"{cores:3} cores: {hopejax_speed:.0f} against {torch_speed:.0f} images/s, "
            f"{hopejax_speed / torch_speed:.2f}x; "
            f"{speeds['hopejax serial']:.3f} ms an image in the main process",
            flush=True,
        )


def measure_memory(directory: Path, image_files: list[Path]) -> None:
    for count in (10_000, 100_000):
        root = write_image_directory(directory / f"memory{count}", image_files, count)
        megabytes = call_in_new_process(measure_memory_megabytes, root)
        print(f"an epoch of {count:,} images: {megabytes:.0f} MB")


def time_identification(directory: Path, image_files: list[Path]) -> None:
    count = 10_000
    root = write_image_directory(directory / "identify", image_files, count, classes=8)
    first, cached = (call_in_new_process(time_first_batch, root) for _ in range(2))
    print(f"{count:,} images: first batch in {first:.1f} s, {cached:.1f} s again")


def measure_start_up(dataset_format: str, directory: Path, image_files: list[Path]) -> None:
    count = 1_300_480
    root = directory / dataset_format
    tiny = directory / "tiny.jpg"
    Image.new("L", (8, 8)).save(tiny)  # Saves 150 GB. `identify` times real images.
    if dataset_format == "folders":
        write_image_directory(root, [tiny] * 100, count)  # The hard links per file are limited.
    elif dataset_format == "tars":
        write_tars(root, tiny.read_bytes(), count)
    else:
        write_tfds(root, tiny.read_bytes(), count, dataset_format)
    first, cached = (call_in_new_process(time_first_batch, root) for _ in range(2))
    print(
        f"1.3 million entries as {dataset_format}: "
        f"first batch in {first:.1f} s, {cached:.1f} s again"
    )


def main() -> None:
    checks: dict[str, Callable[[Path, list[Path]], None]] = {
        "speed": lambda *arguments: measure_speed(args.cores, *arguments),
        "memory": measure_memory,
        "identify": time_identification,
    }
    for dataset_format in ("folders", "tars", "tfrecord", "array_record"):
        checks[dataset_format] = functools.partial(measure_start_up, dataset_format)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("checks", nargs="*", help=f"Any of {', '.join(checks)} (default: all).")
    powers_of_two = [2**power for power in range(count_available_cores().bit_length())]
    parser.add_argument(
        "--cores", type=int, nargs="+", default=powers_of_two, help="Core counts of `speed`."
    )
    args = parser.parse_args()
    for name in args.checks or checks:
        with tempfile.TemporaryDirectory() as directory:
            os.environ["XDG_CACHE_HOME"] = directory
            checks[name](Path(directory), find_images(args.images))


if __name__ == "__main__":
    main()

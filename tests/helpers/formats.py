"""Builds small datasets in the CIFAR, IDX, Parquet and WebDataset formats."""

import json
import struct

import numpy as np

from hopejax.data.formats.locate import locate_dataset
from tests.helpers.datasets import (
    create_smooth_image,
    create_tar_archive,
    encode_image,
    write_parquet,
)

CIFAR_IMAGES = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
CIFAR_LABELS = [index % 3 for index in range(12)]
CIFAR_RECORDS = [
    bytes([label]) + image.transpose(2, 0, 1).tobytes()
    for image, label in zip(CIFAR_IMAGES, CIFAR_LABELS, strict=True)
]
_CIFAR_BATCH_NAMES = [f"data_batch_{number}" for number in range(1, 6)] + ["test_batch"]
CIFAR_FILES = {
    f"cifar-10-batches-bin/{name}.bin": b"".join(CIFAR_RECORDS[2 * index : 2 * index + 2])
    for index, name in enumerate(_CIFAR_BATCH_NAMES)
} | {"cifar-10-batches-bin/batches.meta.txt": b"plane\ncar\nbird\n\n"}
CIFAR_ARCHIVE = create_tar_archive(CIFAR_FILES, "w:gz")
CIFAR_ARCHIVE_NAME = "cifar-10-binary.tar.gz"

IDX_IMAGES = np.random.default_rng(0).integers(0, 256, (9, 4, 4), np.uint8)
IDX_LABELS = np.arange(9, dtype=np.uint8) % 3 + 1

# They include duplicates, and distinct files with equal length and equal leading bytes.
PARQUET_RECORDS = [
    (encode_image(create_smooth_image(index % 7, 32, 32), "BMP"), index % 2) for index in range(12)
]
PARQUET_RECORDS += [(PARQUET_RECORDS[0][0][:-3] + bytes([value] * 3), 1) for value in (1, 2)]


def assert_is_cifar_sample(dataset):
    assert dataset.class_names == ("plane", "car", "bird")
    assert len(dataset.test) == 2
    images = np.concatenate([dataset.train.images, dataset.test.images])
    np.testing.assert_array_equal(images, CIFAR_IMAGES)
    assert [*dataset.train.labels, *dataset.test.labels] == CIFAR_LABELS


def create_idx_files(name_template="{}-{}-idx{}-ubyte", transform_fn=bytes):
    """Returns the four IDX files of `IDX_IMAGES`, with `transform_fn` applied to their bytes."""
    files = {}
    for split, rows in (("train", slice(6)), ("t10k", slice(6, 9))):
        for content, array in (("images", IDX_IMAGES[rows]), ("labels", IDX_LABELS[rows])):
            header = struct.pack(f">{array.ndim + 1}I", 2048 + array.ndim, *array.shape)
            name = name_template.format(split, content, array.ndim)
            files[name] = transform_fn(header + array.tobytes())
    return files


def write_parquet_dataset(root, train_records=PARQUET_RECORDS, **options):
    splits = {"train": train_records, "test": PARQUET_RECORDS[:3]}
    return write_parquet(root, ["cat", "dog"], splits, **options)


def read_train_records(root, labels=""):
    """Returns the encoded image and the label of each training record under `root`."""
    source = locate_dataset(str(root), "", labels).train
    return [source.read_record(index) for index in range(len(source))]


def create_webdataset_shard(labels, start=0, **options):
    """Returns a shard whose sample `i` has the image b"image i". A label of None is omitted."""
    members = {}
    for index, label in enumerate(labels, start):
        members[f"s{index}.jpg"] = b"image %d" % index
        members[f"s{index}.mask.png"] = b"mask"
        members[f"s{index}.json"] = json.dumps({"parity": ("even", "odd")[index % 2]}).encode()
        if label is not None:
            members[f"s{index}.cls"] = f"{label}\n".encode()
    return create_tar_archive(members, **options)


def read_webdataset_classes(root, labels=""):
    """Returns, for each split under `root`, the class name of each sample by its number."""
    dataset = locate_dataset(str(root), "", labels)
    return [
        {
            int(image.split()[1]): dataset.class_names[label]
            for image, label in map(source.read_record, range(len(source)))
        }
        for source in filter(None, (dataset.train, dataset.test))
    ]


def create_directory_tree(*directories):
    """Returns two distinct image files for each of `directories`."""
    return {
        f"{directory}/{index}.png": encode_image(create_smooth_image((seed, index), 4, 4))
        for seed, directory in enumerate(directories)
        for index in (0, 1)
    }

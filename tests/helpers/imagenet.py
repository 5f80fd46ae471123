"""Writes a three-class subset of ImageNet in each supported format."""

import functools
import importlib.resources
import json
import shutil
import tarfile

from hopejax.data import open_dataset
from hopejax.data.formats.tar_archives import TRAIN_TAR, VALIDATION_TAR
from tests.helpers.datasets import (
    create_smooth_image,
    create_tar_archive,
    encode_image,
    write_files,
    write_parquet,
    write_tfds,
)

_TFDS_PACKAGE = importlib.resources.files("tensorflow_datasets")
WORDNET_IDS = (_TFDS_PACKAGE / "datasets/imagenet2012/labels.txt").read_text().split()
# The first three validation images are a sea snake, an alp and a Shetland sheepdog.
LABELS = {"n01751748": 65, "n02105855": 230, "n09193705": 970}
# The WordNet ID and the content of each image, by file name.
_VALIDATION_IMAGES = {
    f"ILSVRC2012_val_{number:08}.JPEG": (
        wordnet_id,
        encode_image(create_smooth_image(number, 60, 45), "JPEG"),
    )
    for number, wordnet_id in ((1, "n01751748"), (3, "n02105855"), (2, "n09193705"))
}
_TRAIN_IMAGES = {
    f"{wordnet_id}_{index}.JPEG": (
        wordnet_id,
        encode_image(create_smooth_image((label, index), 45, 60), "JPEG"),
    )
    for wordnet_id, label in LABELS.items()
    for index in range(2)
}
_SPLITS = {"train": _TRAIN_IMAGES, "validation": _VALIDATION_IMAGES}


def open_imagenet(data_dir, workers=0):
    return open_dataset(
        "imagenet2012", data_dir=str(data_dir), image_size=28, resize_size=32, workers=workers
    )


def create_split_records():
    """Returns the (image, label) pairs of each split. The test labels are withheld."""
    splits = {
        split: [(image, LABELS[wordnet_id]) for wordnet_id, image in images.values()]
        for split, images in _SPLITS.items()
    }
    return splits | {"test": [(b"withheld", -1)] * 2}


def write_class_directories(root):
    _write_split_directory(root / "train", _TRAIN_IMAGES)
    _write_split_directory(root / "val", _VALIDATION_IMAGES)


def write_flat_validation(root):
    _write_split_directory(root / "train", _TRAIN_IMAGES)
    write_files(root / "val", {name: image for name, (_, image) in _VALIDATION_IMAGES.items()})


def write_tars(root, tar_format=tarfile.GNU_FORMAT):
    def create_archive(images, wordnet_ids):
        members = {"._hidden.JPEG": b"x"}
        for name, (wordnet_id, image) in reversed(images.items()):
            if wordnet_id in wordnet_ids:
                members[name] = image
        return create_tar_archive(members, format=tar_format)

    class_archives = {
        f"{wordnet_id}.tar": create_archive(_TRAIN_IMAGES, [wordnet_id])
        for wordnet_id in reversed(LABELS)
    }
    archives = {
        TRAIN_TAR: create_tar_archive(class_archives),
        VALIDATION_TAR: create_archive(_VALIDATION_IMAGES, LABELS),
    }
    write_files(root, archives)


def write_tfds_records(root, file_format="tfrecord"):
    return write_tfds(root, "imagenet2012", file_format, WORDNET_IDS, create_split_records())


def write_webdataset(root, prefix="imagenet1k", label_offset=0):
    """Writes the layout of timm/imagenet-1k-wds, with two shards for each split."""
    splits = {}
    for split, images in _SPLITS.items():
        samples = list(images.items())
        shards = {
            f"{prefix}-{split}-0000.tar": samples[:1],
            f"{prefix}-{split}-0001.tar": samples[1:],
        }
        for shard_name, shard in shards.items():
            members = {}
            for file_name, (wordnet_id, image) in shard:
                key = file_name.removesuffix(".JPEG")
                members[f"{key}.cls"] = b"%d" % (LABELS[wordnet_id] + label_offset)
                members[f"{key}.jpg"] = image
                members[f"{key}.json"] = json.dumps({"filename": file_name}).encode()
            write_files(root, {shard_name: create_tar_archive(members, format=tarfile.PAX_FORMAT)})
        splits[split] = {"filenames": list(shards), "shard_lengths": [1, len(samples) - 1]}
    write_files(root, {"_info.json": json.dumps({"splits": splits}).encode()})


def _write_split_directory(directory, images):
    files = {f"{wordnet_id}/{name}": image for name, (wordnet_id, image) in images.items()}
    write_files(directory, files)


def _write_kaggle_layout(root):
    write_flat_validation(root / "ILSVRC/Data/CLS-LOC")
    write_files(root, {"ILSVRC/Data/CLS-LOC/test/ILSVRC2012_test_00000001.JPEG": b"unlabeled"})


def _write_annotation_lists(root):
    """Writes image directories with the `path label` lists of Caffe and MMPreTrain."""
    write_flat_validation(root)
    train_list = "".join(
        f"{wordnet_id}/{name} {LABELS[wordnet_id]}\n"
        for name, (wordnet_id, _) in _TRAIN_IMAGES.items()
    )
    validation_list = "".join(
        f"{name} {LABELS[wordnet_id]}\n" for name, (wordnet_id, _) in _VALIDATION_IMAGES.items()
    )
    write_files(
        root, {"meta/train.txt": train_list.encode(), "meta/val.txt": validation_list.encode()}
    )


def _write_one_tar(root, archived_split):
    """Writes `archived_split` as a tar file, and the other split as a directory."""
    write_tars(root)
    write_flat_validation(root)
    (root / (VALIDATION_TAR if archived_split == "train" else TRAIN_TAR)).unlink()
    shutil.rmtree(root / archived_split)


def _write_parquet_shards(root):
    write_parquet(root, WORDNET_IDS, create_split_records())


FORMAT_WRITERS = {
    "class_directories": write_class_directories,
    "flat_validation": write_flat_validation,
    "kaggle": _write_kaggle_layout,
    "tars": write_tars,
    "pax_tars": functools.partial(write_tars, tar_format=tarfile.PAX_FORMAT),
    "tfrecord": write_tfds_records,
    "array_record": functools.partial(write_tfds_records, file_format="array_record"),
    "only_validation_tar": functools.partial(_write_one_tar, archived_split="val"),
    "only_train_tar": functools.partial(_write_one_tar, archived_split="train"),
    "webdataset": write_webdataset,
    "annotation_lists": _write_annotation_lists,
    "parquet": _write_parquet_shards,
}

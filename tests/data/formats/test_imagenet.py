"""Tests ImageNet's class names and validation labels."""

import tarfile

import pytest

from hopejax.data.formats.tar_archives import VALIDATION_TAR
from hopejax.errors import HopejaxError
from tests.helpers.datasets import assert_same_data, write_parquet
from tests.helpers.imagenet import (
    create_split_records,
    open_imagenet,
    write_class_directories,
    write_flat_validation,
    write_tars,
)


def test_apply_official_labels_with_english_names_requires_official_order(tmp_path):
    names = [f"class {label}" for label in range(1000)]
    names[0] = "tench, Tinca tinca"
    names[230] = "Shetland sheepdog, Shetland sheep dog, Shetland"
    names[970] = "alp"
    names[999] = "toilet tissue, toilet paper, bathroom tissue"
    write_class_directories(tmp_path / "reference")
    write_parquet(tmp_path / "hub/imagenet-1k", names, create_split_records())
    assert_same_data(open_imagenet(tmp_path / "hub"), open_imagenet(tmp_path / "reference"))
    with pytest.raises(HopejaxError, match="must be ImageNet's WordNet IDs"):
        open_imagenet(
            write_parquet(tmp_path / "sorted by name", sorted(names), create_split_records())
        )


@pytest.mark.parametrize(
    ("new_name", "message"),
    [
        ("image.JPEG", "cannot label 'image.JPEG'"),
        ("ILSVRC2012_val_00050001.JPEG", "cannot label"),
        ("ILSVRC2012_val_00000004.JPEG", "1 of the 3 images"),
    ],
)
def test_label_validation_images_with_renamed_files_raises(tmp_path, new_name, message):
    write_flat_validation(tmp_path)
    (tmp_path / "val/ILSVRC2012_val_00000001.JPEG").rename(tmp_path / "val" / new_name)
    with pytest.raises(HopejaxError, match=message):
        open_imagenet(tmp_path)


def test_label_validation_images_with_class_subset_selects_those_classes(tmp_path):
    write_tars(tmp_path)
    names = (f"ILSVRC2012_val_{number:08}.JPEG" for number in range(1, 50_001))
    headers = b"".join(tarfile.TarInfo(name).tobuf(tarfile.USTAR_FORMAT) for name in names)
    (tmp_path / VALIDATION_TAR).write_bytes(headers + bytes(1024))
    assert len(open_imagenet(tmp_path).test) == 3 * 50

"""Runs of formats 3 to 7 keep their split and fingerprint. The expected values are from 0.2.0."""

import numpy as np
import pytest

from hopejax.data import from_arrays, legacy_split, open_dataset
from hopejax.data.fingerprint import is_same_data
from tests.helpers.datasets import FORMAT_7_FINGERPRINT, write_files

CLASSES = ("n01440764", "n01443537")


def encode_pgm(value, comment=b""):
    return b"P5 " + comment + b"2 1 255\n" + bytes([value, value + 1])


def create_files(prefix, values):
    return {f"{prefix}{CLASSES[value % 2]}/{value}.pgm": encode_pgm(value) for value in values}


def write_held_out_dataset(root):
    files = create_files("", range(30))
    for value in range(30):
        files[f"{CLASSES[value % 2]}/{value}-tagged.pgm"] = encode_pgm(value, b"#tag\n")
    return write_files(root, files)


def write_overlapping_dataset(root):
    """Writes test images that duplicate training images: 0 exactly, 2 renamed, 4 retagged."""
    files = create_files("train/", range(12)) | create_files("val/", (0, 20, 21))
    files[f"val/{CLASSES[0]}/renamed.pgm"] = encode_pgm(2)
    files[f"val/{CLASSES[0]}/4.pgm"] = encode_pgm(4, b"#tag\n")
    return write_files(root, files)


def write_reinterpreted_dataset(root, kind):
    """Writes a dataset whose labels format 8 reads differently from format 7."""
    files = create_files("", range(30))
    names = list(files)
    if kind == "no_label":
        files |= {f"no_label/{value}.pgm": encode_pgm(value) for value in range(40, 50)}
    elif kind == "list":
        rows = [f"{name} {index % 3}\n" for index, name in enumerate(names)]
        files["meta/train.txt"] = "".join(rows).encode()
    else:
        files = {f"images/{index}.pgm": encode_pgm(index) for index in range(30)}
        rows = [f"{index}.pgm,{('a', 'b', 'N/A')[index % 3]},{index > 20}\n" for index in range(30)]
        files["labels.csv"] = ("file,label,is_valid\n" + "".join(rows)).encode()
    return write_files(root, files)


def open_with_file_hash(name, **options):
    return open_dataset(name, image_size=1, workers=0, **options).reopen(FORMAT_7_FINGERPRINT)


def test_file_hash_policy_without_test_split_holds_out_the_same_images(tmp_path):
    dataset = open_with_file_hash(write_held_out_dataset(tmp_path))
    assert dataset.fingerprint == "d805518052ac4ba0-21da6d6642daed7d"
    assert dataset.test.images[:, 0, 0, 0].tolist() == [11, 13, 19, 3, 29, 9, 26, 6]
    assert len(dataset.leaked_keys) == len(dataset.test)
    current = dataset.reopen("")
    assert not is_same_data(dataset.fingerprint, current.fingerprint)


@pytest.mark.parametrize(
    ("kind", "expected_fingerprint", "leaked_count"),
    [
        ("small", "87537fd67953c5e7-8d2ac7312cef2e94", 1),
        ("large", "c6ec61ea91021c2b-223b47b4312dd50a", 2),
        ("partial_imagenet", "92389f9bea66318f-8d2ac7312cef2e94", 3),
    ],
)
def test_file_hash_policy_with_test_split_keeps_the_same_duplicates(
    tmp_path, monkeypatch, kind, expected_fingerprint, leaked_count
):
    path = write_overlapping_dataset(tmp_path)
    if kind == "large":
        monkeypatch.setattr(legacy_split, "MAX_UNSAMPLED_IMAGES", 0)
    name = "imagenet2012" if kind == "partial_imagenet" else path
    dataset = open_with_file_hash(name, data_dir=path)
    assert dataset.fingerprint == expected_fingerprint
    assert len(dataset.train) == 9 + leaked_count
    assert f"{leaked_count} test images are also training images" in dataset.notes[-1]

    current = dataset.reopen("")
    assert (len(current.train), len(current.test), len(current.leaked_keys)) == (9, 5, 0)


@pytest.mark.parametrize(
    ("kind", "fingerprint"),
    [
        ("no_label", "13aacaefa1df4985-954b1b297ce1aaf1"),
        ("list", "53c91aa4d6df4427-801c8a9a1dcaa403"),
        ("table", "281c0a5253facf1b-72bcd9ae9073614b"),
    ],
)
def test_reopen_with_legacy_fingerprint_selects_legacy_label_options(tmp_path, kind, fingerprint):
    path = write_reinterpreted_dataset(tmp_path, kind)
    current = open_dataset(path, image_size=1, workers=0)
    legacy = current.reopen(fingerprint)
    assert legacy.fingerprint == fingerprint
    assert legacy.class_names != current.class_names


def test_fingerprint_with_unchanged_split_matches_legacy_fingerprint():
    bundled = open_dataset("fashion_mnist_subset", image_size=28)
    assert is_same_data(bundled.fingerprint, "0afc8c3035018ec7-7779b52edfc0ab85")
    images = np.arange(120, dtype=np.uint8).reshape(30, 2, 2)
    assert is_same_data(
        from_arrays((images, np.arange(30) % 2)).fingerprint, "5fa1026803b50f92-06d3596f1c7495bb"
    )

"""Tests that the splits are disjoint, and that different data has a different fingerprint."""

import shutil

import pytest

from hopejax.data import fingerprint, image_keys, open_dataset
from hopejax.errors import HopejaxError
from tests.helpers.datasets import (
    create_class_files,
    create_smooth_image,
    encode_image,
    write_files,
)


def write_and_open_dataset(root, files=None, **options):
    return open_dataset(write_files(root, files or {}), image_size=4, workers=0, **options)


def get_image_set(split):
    return {image.tobytes() for image in split.images}


def create_bmp_files(split, count, seed):
    """Returns BMP files of equal size, with the same names in each class directory."""
    return {
        f"{split}/{name}/{split}{index}.bmp": encode_image(
            create_smooth_image((seed, label, index), 4, 4), "BMP"
        )
        for label, name in enumerate("abc")
        for index in range(count)
    }


@pytest.fixture(params=["uncached", "cached"])
def key_cache_mode(request, monkeypatch):
    if request.param == "cached":
        monkeypatch.setattr(image_keys, "_MAX_UNCACHED_RECORDS", 0)
    monkeypatch.setattr(fingerprint, "_SAMPLE_SIZE", 1)


def test_holdout_after_adding_renaming_and_copying_files_is_stable(tmp_path, key_cache_mode):
    files = create_class_files(count=60)
    before = write_and_open_dataset(tmp_path / "a", files)
    renamed = {}
    copies = {}
    for index, (name, content) in enumerate(files.items()):
        reversed_class_name = name[:3][::-1]
        renamed[f"{reversed_class_name}/x{index}.png"] = content
        if index % 2:
            copies[f"{reversed_class_name}/copy{index}.png"] = content
    after = write_and_open_dataset(
        tmp_path / "b", renamed | copies | create_class_files(classes=["ant"], seed=1)
    )
    assert 5 < len(before.test) < 20
    assert get_image_set(before.test) <= get_image_set(after.test)
    assert get_image_set(before.train) <= get_image_set(after.train)
    assert not get_image_set(after.train) & get_image_set(after.test)
    assert get_image_set(before.test) < get_image_set(
        write_and_open_dataset(tmp_path / "a", validation=0.3).test
    )


def test_open_dataset_duplicates_of_test_images_are_not_in_train(tmp_path, key_cache_mode):
    test = create_bmp_files("test", 2, seed=1)
    copies = {name.replace("test/", "train/"): test[name] for name in list(test)[:3]}
    dataset = write_and_open_dataset(tmp_path, create_bmp_files("train", 4, seed=0) | test | copies)
    assert (len(dataset.train), len(dataset.test)) == (
        12,
        6,
    ) and "Not training on 3" in dataset.notes[0]
    assert not get_image_set(dataset.train) & get_image_set(dataset.test)


@pytest.mark.parametrize("copy_fn", [shutil.copytree, lambda target, link: link.symlink_to(target)])
def test_open_dataset_test_split_equal_to_train_raises(tmp_path, key_cache_mode, copy_fn):
    write_files(tmp_path, create_class_files("train/"))
    copy_fn(tmp_path / "train", tmp_path / "val")
    with pytest.raises(HopejaxError, match=r"splits must be disjoint|must differ from the"):
        write_and_open_dataset(tmp_path)


def test_fingerprint_depends_on_every_file_but_not_on_root(tmp_path, key_cache_mode):
    files = create_bmp_files("train", 5, seed=0) | create_bmp_files("test", 2, seed=1)
    swapped = {
        name.replace("/b/", "/?/").replace("/c/", "/b/").replace("/?/", "/c/"): content
        for name, content in files.items()
    }
    edited = files | {"train/b/train3.bmp": encode_image(create_smooth_image(9, 5, 4), "BMP")}
    fingerprints = [
        write_and_open_dataset(tmp_path / str(index), version).fingerprint
        for index, version in enumerate([files, files, swapped, edited])
    ]
    assert fingerprints[0] == fingerprints[1] and len(set(fingerprints)) == 3
    assert not fingerprint.is_same_data(fingerprints[0], fingerprints[2])


def test_fingerprint_after_overwriting_a_file_changes(tmp_path, key_cache_mode):
    before = write_and_open_dataset(
        tmp_path, create_bmp_files("train", 50, seed=0) | create_bmp_files("test", 2, seed=1)
    )
    assert write_and_open_dataset(tmp_path).fingerprint == before.fingerprint
    after = write_and_open_dataset(
        tmp_path, {"train/b/train3.bmp": encode_image(create_smooth_image(9, 4, 4), "BMP")}
    )
    assert after.fingerprint != before.fingerprint


def test_reopen_format_1_fingerprint_reproduces_split(tmp_path):
    """The expected values are from hopejax 0.1.0."""
    files = {
        f"{'ab'[index % 2]}/{index:02}.pgm": b"P5 2 1 255\n" + bytes([index, index])
        for index in range(30)
    }
    dataset = open_dataset(write_files(tmp_path, files), image_size=1, workers=0)
    dataset = dataset.reopen("f27f034515a75ee3")
    assert dataset.test.images[:, 0, 0, 0].tolist() == [4, 11, 19]
    assert dataset.fingerprint == "f27f034515a75ee3"
    bundled = open_dataset("fashion_mnist_subset", image_size=28, validation=0.1)
    assert fingerprint.is_same_data(bundled.fingerprint, "41eba8c4443b19d1")

"""Tests reading images from tar files."""

import tarfile

import pytest

from hopejax.data.formats.tar_archives import iterate_members
from tests.helpers.datasets import create_tar_archive
from tests.helpers.imagenet import open_imagenet, write_flat_validation, write_tars


def test_open_train_tar_fingerprint_matches_extracted_files(tmp_path):
    write_tars(tmp_path / "a/downloads/manual")
    write_flat_validation(tmp_path / "b")
    assert open_imagenet(tmp_path / "a").fingerprint == open_imagenet(tmp_path / "b").fingerprint


@pytest.mark.parametrize(
    "tar_format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
)
def test_iterate_members_with_long_names_matches_tarfile(tmp_path, tar_format):
    members = {f"{'d' * 120}/{'é' * 40}.jpg": b"long", "short.jpg": b"x" * 513}
    path = tmp_path / "a.tar"
    path.write_bytes(create_tar_archive(members, format=tar_format))
    with tarfile.open(path) as archive:
        expected = [(member.name, member.offset_data, member.size) for member in archive]
    assert list(iterate_members(path)) == expected

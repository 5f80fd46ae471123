import pytest

from hopejax.data import find_images
from hopejax.errors import HopejaxError
from tests.helpers.datasets import create_smooth_image, encode_image, write_files


def test_find_images_mixed_directory_lists_only_visible_images(tmp_path):
    jpeg = encode_image(create_smooth_image(0), "JPEG")
    names = ["a.jpg", "no_suffix", "sub/b.PNG"]
    write_files(tmp_path, dict.fromkeys([*names, "._a.jpg", ".git/c.png", "raw.nef"], jpeg))
    write_files(tmp_path, {"notes.txt": b"text", "README": b"text", "empty/x.xml": b""})
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / name for name in names]
    assert find_images(tmp_path / "a.jpg") == [tmp_path / "a.jpg"]
    with pytest.raises(HopejaxError, match="empty contains no images"):
        find_images(tmp_path / "empty")
    with pytest.raises(HopejaxError, match="absent: No such file"):
        find_images(tmp_path / "absent")

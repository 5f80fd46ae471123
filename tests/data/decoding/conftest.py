import pytest

from hopejax.data import read_image


@pytest.fixture
def image_reader(tmp_path):
    """Returns a function that calls `read_image` on file contents, saved under a JPEG name."""

    def read_content(content, shape=(48, 48, 3), resize_size=0):
        path = tmp_path / "image.JPEG"
        path.write_bytes(content)
        return read_image(path, shape, resize_size)

    return read_content

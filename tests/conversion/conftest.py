import pytest

from hopejax.conversion import convert
from tests.helpers.conversion import write_smooth_images
from tests.helpers.torch_checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def calibration_directory(tmp_path_factory):
    return write_smooth_images(tmp_path_factory.mktemp("images") / "ant", 20)


@pytest.fixture(scope="session")
def resnet_checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("models") / "resnet")


@pytest.fixture(scope="session")
def resnet_conversion(tmp_path_factory, resnet_checkpoint, calibration_directory):
    """The run directory and the result of a conversion. Tests must not modify the directory."""
    workdir = tmp_path_factory.mktemp("runs") / "factorized"
    return workdir, convert(resnet_checkpoint, calibration_directory, workdir, compute=0.6, steps=0)

import numpy as np
import pytest
from PIL import Image

from hopejax import recipes
from hopejax.analysis import load_model
from hopejax.training import train_and_evaluate

CLASSES = ("<b>&$x^$", "Coat", "t shirt", "犬")


def write_images(root, classes=CLASSES, count=10, seed=0):
    """Noisy 8 x 8 pictures whose class shows as a bright quarter, so that a few steps learn it."""
    random = np.random.default_rng(seed)
    for quarter, name in enumerate(classes):
        if name is None:
            continue
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels = random.integers(0, 130, (8, 8, 3), np.uint8)
            row, column = 4 * (quarter // 2), 4 * (quarter % 2)
            pixels[row : row + 4, column : column + 4] += 120
            Image.fromarray(pixels).save(root / name / f"{seed}-{index}.png")
    return root


@pytest.fixture(scope="session")
def images():
    return write_images


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("data") / "shapes", count=40)


@pytest.fixture(scope="session")
def run(tmp_path_factory, folder):
    """A small Single-HOPE-Block, trained on `folder` with a tenth held out. Do not change it."""
    config = recipes.fast(dataset=str(folder), image_size=8, width=0.05, augment=False)
    config.update(input_projection=24, batch_size=16, epochs=3, learning_rate=0.02, beta=1.5)
    workdir = tmp_path_factory.mktemp("runs") / "shapes"
    train_and_evaluate(config, workdir)
    return workdir


@pytest.fixture(scope="session")
def model(run):
    return load_model(run)

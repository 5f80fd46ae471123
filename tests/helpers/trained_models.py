"""A small trained run and its images, and untrained models, for tests of inference and plots."""

import functools

import jax
import numpy as np
import pytest
from PIL import Image

from hopejax import recipes
from hopejax.analysis import TrainedModel, load_model
from hopejax.factory import create_model_adapter
from hopejax.models import specs
from hopejax.runs.checkpoints import Checkpoint
from hopejax.runs.metadata import RunMetadata
from hopejax.runs.restore import RestoredRun
from hopejax.runs.train_state import InferenceState, split_variables
from hopejax.support.locks import acquire_file_lock
from hopejax.training import train_and_evaluate
from tests.helpers.paths import get_shared_directory

CLASS_NAMES = ("<b>&$x^$", "Coat", "t shirt", "犬")

_load_cached_model = functools.cache(load_model)


def write_quadrant_images(root, class_names=CLASS_NAMES, count=10, seed=0):
    """Writes `count` noisy 8 x 8 images per class, each with its class's quadrant brightened.

    A class name of None skips that quadrant.
    """
    rng = np.random.default_rng(seed)
    for quadrant, name in enumerate(class_names):
        if name is None:
            continue
        (root / name).mkdir(parents=True, exist_ok=True)
        top = 4 * (quadrant // 2)
        left = 4 * (quadrant % 2)
        for index in range(count):
            pixels = rng.integers(0, 130, (8, 8, 3), np.uint8)
            pixels[top : top + 4, left : left + 4] += 120
            Image.fromarray(pixels).save(root / name / f"{seed}-{index}.png")
    return root


def create_random_pixels(count):
    return np.random.default_rng(0).integers(0, 256, (count, 8, 8, 3), np.uint8)


def create_random_model(network, factory=None, **fields):
    """Creates a model whose batch norm is far from the identity, so that folding it matters."""
    config = recipes.cifar(network=network, **fields)
    rng = np.random.default_rng(0)

    def sample_variable(leaf):
        if leaf.ndim == 1:
            return rng.uniform(0.5, 1.5, leaf.shape).astype(np.float32)
        return np.float32(rng.normal(size=leaf.shape) * np.prod(leaf.shape[:-1]) ** -0.5)

    adapter = create_model_adapter(config, 3, (8, 8, 3), factory)
    variables = jax.tree.map(sample_variable, adapter.shapes)
    mean = np.float32(create_random_pixels(2)[1])
    normalization = {"mean": mean, "deviation": np.float32([50, 60, 70])}
    state = InferenceState(**split_variables(variables), normalization=normalization)
    metadata = RunMetadata(config, ("a", "b", "c"), (8, 8, 3), "", {})
    restored_run = RestoredRun(metadata, state, Checkpoint({"step": 0}, [], []))
    return TrainedModel(restored_run, "unsaved", factory)


def train_quadrant_run(tmp_path_factory):
    """Trains a small Single-HOPE-Block once for all pytest workers, and returns its directory."""
    directory = get_shared_directory(tmp_path_factory)
    workdir = directory / "quadrant_runs" / "quadrants"
    completion_marker = directory / "quadrant_run.complete"
    with acquire_file_lock(directory / "quadrant_run.lock", wait=True):
        if not completion_marker.exists():
            dataset = write_quadrant_images(directory / "quadrant_data" / "quadrants", count=40)
            config = recipes.fast(dataset=str(dataset), image_size=8, width=0.05, augment=False)
            config.update(
                input_projection=24, batch_size=16, epochs=3, learning_rate=0.02, beta=1.5
            )
            train_and_evaluate(config, workdir)
            completion_marker.touch()
    return workdir


@pytest.fixture
def quadrant_run(tmp_path_factory, monkeypatch):
    """A run on `quadrant_images` with a tenth held out. Tests must not modify it.

    During the test, "cifar" has 6 convolutions instead of 13, because the repeated ones only add
    compilation time. The run can therefore not be loaded in a subprocess.
    """
    monkeypatch.setattr(specs, "VGG_DEPTHS", {"vgg16": (2, 1, 1, 1, 1)})
    return train_quadrant_run(tmp_path_factory)


@pytest.fixture
def quadrant_images(quadrant_run):
    """The dataset of `quadrant_run`. Tests must not modify it."""
    return quadrant_run.parents[1] / "quadrant_data" / "quadrants"


@pytest.fixture
def quadrant_model(quadrant_run):
    return _load_cached_model(quadrant_run)

"""Images, source runs and assertions for the tests of conversion."""

import jax
import numpy as np
from PIL import Image

from hopejax import ops, recipes
from hopejax.config import validate_config
from hopejax.factory import create_model_adapter, open_configured_dataset
from hopejax.models import Network
from hopejax.runs.directory import RunDirectory
from hopejax.runs.metadata import ImageKeys, RunMetadata
from hopejax.runs.train_state import InferenceState
from tests.helpers.torch_checkpoints import sample_low_rank_kernel


def write_smooth_images(directory, count, seed=0, color_offset=0):
    """Writes `count` smooth random images of different sizes."""
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        image = Image.fromarray(np.uint8(rng.integers(0, 150, (5, 5, 3)) + color_offset))
        image.resize(rng.integers(30, 70, 2).tolist()).save(directory / f"{seed}-{index}.png")
    return directory


def write_two_class_dataset(directory, count, seed=0):
    """Writes `count` images for each of the classes "dark" and "red"."""
    write_smooth_images(directory / "dark", count, seed)
    write_smooth_images(directory / "red", count, seed + 1, color_offset=[100, 0, 0])
    return directory


def write_random_run(workdir, dataset_directory, weight_seed=0, **fields):
    """Writes a baseline run with random weights, which avoids compiling a training step."""
    config = recipes.fast(dataset=str(dataset_directory), variant="baseline", workers=0, **fields)
    config = validate_config(config)
    dataset = open_configured_dataset(config)
    image_shape = dataset.image_shape
    rng = np.random.default_rng(weight_seed)

    def sample_variable(leaf):
        if leaf.ndim == 1:
            return np.float32(rng.uniform(0.2, 0.4, leaf.shape))
        filters = sample_low_rank_kernel(rng, leaf.shape[-1], *leaf.shape[:-1])
        return np.ascontiguousarray(np.moveaxis(filters, 0, -1))

    variables = jax.tree.map(sample_variable, create_model_adapter(config, 2, image_shape).shapes)
    normalization = {"mean": np.full(image_shape, 90, "f4"), "deviation": np.full(3, 50, "f4")}
    state = InferenceState(**variables, normalization=normalization)
    metadata = RunMetadata(config, dataset.class_names, image_shape, dataset.fingerprint, {})
    run_directory = RunDirectory(workdir)
    with run_directory.lock_empty_directory():
        run_directory.write_converted_run(metadata, ImageKeys.create(dataset), state)
    return workdir


def read_pixels(model, directory):
    return np.stack([model.read(file) for file in sorted(directory.rglob("*.png"))])


def create_random_pixels(image_size):
    return np.random.default_rng(0).integers(0, 256, (3, image_size, image_size, 3), np.uint8)


def assert_source_logits_match(source_model, pixels, expected, platform="portable"):
    assert expected.std(0).max() > 1e-3
    normalization = source_model.normalization
    images = (pixels - normalization["mean"]) / normalization["deviation"]
    network = Network(source_model.layers, folded=True)
    with ops.use_target_platform(platform):
        logits = jax.jit(network.apply)({"params": source_model.params}, images)
    np.testing.assert_allclose(logits, expected, rtol=1e-4, atol=1e-5)


def compute_relative_error(logits, expected_logits):
    """Returns the mean squared error, relative to the variance across the images."""
    return np.square(logits - expected_logits).mean() / expected_logits.var(0).mean()


def assert_projections_orthonormal(model):
    assert model.projections
    for kernel in model.projections.values():
        filters = kernel.reshape(-1, kernel.shape[-1])
        np.testing.assert_allclose(filters.T @ filters, np.eye(filters.shape[1]), atol=1e-5)

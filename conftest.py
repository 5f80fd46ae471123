"""Set-up of the doctests. Each runs on the CPU, in a temporary directory with private caches.

A doctest that mentions `runs/example` (a trained run) or `clothes` (an image directory with two
classes) finds a copy of both in its working directory.
"""

import os
import shutil

import pytest

_EXAMPLE_PATHS = ("runs/example", "clothes")


def pytest_itemcollected(item):
    if isinstance(item, pytest.DoctestItem):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def isolate_doctest(request):
    if not isinstance(request.node, pytest.DoctestItem):
        return
    request.getfixturevalue("doctest_environment")
    directory = request.getfixturevalue("tmp_path")
    monkeypatch = request.getfixturevalue("monkeypatch")
    monkeypatch.chdir(directory)
    monkeypatch.setenv("XDG_CACHE_HOME", str(directory / "cache"))
    source = "".join(example.source for example in request.node.dtest.examples)
    if any(path in source for path in _EXAMPLE_PATHS):
        shutil.copytree(request.getfixturevalue("example_directory"), directory, dirs_exist_ok=True)
    if "dry_run(" in source:
        monkeypatch.setattr("hopejax.training.resource_estimate._TIMED_SECONDS", 0.1)


@pytest.fixture(scope="session")
def doctest_environment():
    """Selects the CPU and fast compilation. As a fixture, it leaves the benchmarks unaffected."""
    import jax

    os.environ["XLA_FLAGS"] = (
        f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
    )
    jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS") or "cpu")


@pytest.fixture(scope="session")
def example_directory(tmp_path_factory):
    """A directory with `runs/example` and `clothes`."""
    from PIL import Image

    from hopejax.config import load_config
    from hopejax.data import open_dataset
    from hopejax.training import train_and_evaluate

    directory = tmp_path_factory.mktemp("examples")
    config = load_config(
        "mlp_hope", variant="hope_input", input_projection=8, width=0.125, epochs=1
    )
    train_and_evaluate(config, directory / "runs/example")

    dataset = open_dataset(config.dataset, image_size=config.image_size)
    for class_name in ("Bag", "Trouser"):
        class_directory = directory / "clothes" / class_name
        class_directory.mkdir(parents=True)
        images = dataset.test.images[dataset.test.labels == dataset.class_names.index(class_name)]
        for index, image in enumerate(images[:10]):
            # Mirrored, because a conversion skips the test images of its source run.
            Image.fromarray(image[:, ::-1, 0]).save(class_directory / f"{index}.png")
    return directory

import numpy as np
import pytest

from hopejax.analysis import evaluate, load_model
from hopejax.config import load_config
from hopejax.core.masks import flatten_with_paths
from hopejax.models import NETWORKS
from hopejax.runs.directory import RunDirectory
from hopejax.training import train_and_evaluate
from tests.helpers.conversion import (
    assert_projections_orthonormal,
    compute_relative_error,
    read_pixels,
    write_random_run,
    write_two_class_dataset,
)

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def truncate_cifar_network(monkeypatch):
    """Keeps only the layers that a conversion to a variant changes."""
    create_layers = NETWORKS["cifar"]

    def create_first_layers(settings):
        return list(create_layers(settings))[: 7 if settings.layout else 5]

    monkeypatch.setitem(NETWORKS, "cifar", create_first_layers)


def test_convert_command_with_variant_distills_a_trainable_network(run_cli, tmp_path, caplog):
    caplog.set_level("INFO", "hopejax")
    images = write_two_class_dataset(tmp_path / "data", 20)
    source = write_random_run(tmp_path / "source", images, width=1 / 4, image_size=8)
    source_model = load_model(source)
    pixels = read_pixels(source_model, write_two_class_dataset(tmp_path / "unseen", 8, seed=7))
    errors = {}
    for steps in (0, 150):
        workdir = tmp_path / f"steps_{steps}"
        flags = ["--variant=single_hope_block", f"--steps={steps}", f"--images={images}"]
        status, output, _ = run_cli("convert", source, *flags, "--workdir", workdir)
        assert status == 0
        model = load_model(workdir)
        errors[steps] = compute_relative_error(model(pixels), source_model(pixels))
        assert_projections_orthonormal(model)
    assert errors[150] < errors[0] / 4
    ranks = [row.split()[2] for row in output.splitlines()[1:4]]
    assert ranks == ["20", "12", "32"]
    test_count = len(RunDirectory(source).read_image_keys().tested_on)
    assert f"Excluding {test_count} test images" in caplog.text
    assert evaluate(model).scored == test_count

    # Training continues from the converted weights, including the classifier.
    fields = {name: source_model.config[name] for name in ("dataset", "network", "width")}
    config = load_config("imagenet_vgg16_hope_pretrained", init_from=workdir, **fields)
    config.update(image_size=8, resize_size=0, augment=False, epochs=1, batch_size=16, workers=0)
    config.dynamics_every = 0  # Recording them would compile two more programs.
    train_and_evaluate(config, tmp_path / "trained")
    converted_params = flatten_with_paths(model.predictor.params)
    trained_params = flatten_with_paths(load_model(tmp_path / "trained").predictor.params)
    max_change = max(
        np.abs(trained_params[path] - array).max() for path, array in converted_params.items()
    )
    assert 0 < max_change < 0.05

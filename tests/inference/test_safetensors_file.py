import json

import numpy as np
import pytest
import safetensors

from hopejax.conversion.sources import load_source_model
from hopejax.core.masks import flatten_with_paths

pytestmark = pytest.mark.slow


def test_export_command_with_safetensors_suffix_stores_weights_and_replaces_earlier_export(
    run_cli, quadrant_run, quadrant_model, tmp_path
):
    path = tmp_path / "net.safetensors"
    for _ in range(2):
        assert run_cli("export", quadrant_run, "--output", path)[0] == 0
    with safetensors.safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["class_names"]) == list(quadrant_model.class_names)
        for name, array in flatten_with_paths(quadrant_model.predictor).items():
            np.testing.assert_array_equal(file.get_tensor(name), array)
    assert load_source_model(path).layers == quadrant_model.network.layers


@pytest.mark.parametrize("filename", ["other.safetensors", "other.onnx"])
def test_export_command_with_unrelated_output_file_preserves_it(
    run_cli, quadrant_run, tmp_path, filename
):
    path = tmp_path / filename
    path.write_text("user data")
    assert "is not an export" in run_cli("export", quadrant_run, "--output", path)[2]
    assert path.read_text() == "user data"

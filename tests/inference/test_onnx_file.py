import json
import sys

import numpy as np
import onnxruntime
import pytest
from flax import nnx

from hopejax.analysis import export_onnx, load_model
from hopejax.errors import HopejaxError
from hopejax.inference import onnx_file
from hopejax.inference.export import compute_export_logits
from tests.helpers.paths import FIXTURES_DIRECTORY
from tests.helpers.trained_models import create_random_model

pytestmark = pytest.mark.slow


def assert_logits_match(session, model):
    # `export_onnx` has compiled `model` for a batch of 4.
    pixels = np.random.default_rng(0).integers(0, 256, (12, *model.image_shape), np.uint8)
    logits = [session.run(["logits"], {"pixels": batch})[0] for batch in np.split(pixels, [1, 5])]
    expected = [model(batch) for batch in np.split(pixels, 3)]
    np.testing.assert_allclose(np.concatenate(logits), np.concatenate(expected), rtol=0, atol=1e-4)


def test_export_command_with_onnx_suffix_writes_graph_for_any_batch_with_class_names(
    run_cli, tmp_path
):
    source = FIXTURES_DIRECTORY / "exports/format_2.safetensors"
    assert run_cli("export", source, "--output", tmp_path / "net.ONNX")[0] == 0
    session = onnxruntime.InferenceSession((tmp_path / "net.ONNX").read_bytes())
    assert_logits_match(session, load_model(source))
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["class_names"]) == ["dark", "red"]
    assert [path.name for path in tmp_path.iterdir()] == ["net.ONNX"]


@pytest.mark.parametrize(("network", "ranks"), [("resnet18", "1:5+2:3+6:4"), ("mlp", "2:9")])
def test_export_onnx_with_factorized_network_preserves_logits(network, ranks):
    model = create_random_model(network, variant="hope", width=0.125, ranks=ranks)
    assert_logits_match(onnxruntime.InferenceSession(export_onnx(model)), model)


def test_export_onnx_with_bridged_nnx_network_preserves_logits():
    class Net(nnx.Module):
        def __init__(self, classes, rngs):
            self.linear = nnx.Linear(192, classes, rngs=rngs)

        def __call__(self, x, train):
            return self.linear(x.reshape(x.shape[0], 192))

    model = create_random_model("own", lambda classes: nnx.bridge.to_linen(Net, classes))
    assert_logits_match(onnxruntime.InferenceSession(export_onnx(model)), model)


def test_export_onnx_with_incorrect_graph_raises(monkeypatch):
    model = create_random_model("mlp", variant="hope", width=0.125, ranks="2:9")
    monkeypatch.setattr(
        onnx_file, "compute_export_logits", lambda *args: 1.01 * compute_export_logits(*args)
    )
    with pytest.raises(HopejaxError, match=r"must match the model's within .*, got a difference"):
        export_onnx(model)


def test_export_onnx_without_extra_raises(quadrant_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    with pytest.raises(HopejaxError, match=r"pip install .*\[onnx\]"):
        export_onnx(quadrant_model)

import functools
import json
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from hopejax.analysis import export_model
from hopejax.inference.export import compute_export_logits, prepare_model_for_export
from tests.helpers.trained_models import create_random_model, create_random_pixels

pytestmark = pytest.mark.slow

JAX_ONLY_SCRIPT = """
import sys
sys.modules.update(hopejax=None, flax=None, optax=None)  # Importing these now fails.
import jax, numpy as np
exported = jax.export.deserialize(bytearray(open("out/net", "rb").read()))
batches = np.split(np.load("pixels.npy"), [1])
np.save("logits.npy", np.concatenate([exported.call(batch) for batch in batches]))
"""


def test_export_command_writes_file_that_runs_with_jax_alone_at_any_batch_size(
    run_cli, quadrant_run, quadrant_model, tmp_path
):
    assert run_cli("export", quadrant_run, "--output", tmp_path / "out" / "net")[0] == 0
    pixels = create_random_pixels(100)
    np.save(tmp_path / "pixels.npy", pixels)
    subprocess.run([sys.executable, "-c", JAX_ONLY_SCRIPT], cwd=tmp_path, check=True)
    assert_allclose(np.load(tmp_path / "logits.npy"), quadrant_model(pixels), rtol=0, atol=1e-4)
    metadata = json.loads((tmp_path / "out" / "net.json").read_text())
    assert metadata["class_names"] == list(quadrant_model.class_names)
    assert (metadata["image_shape"], metadata["resize_size"]) == ([8, 8, 3], 8)
    assert (metadata["hopejax_format_version"], metadata["interpolation"]) == (3, "fast")
    assert "8 rows and 8 columns with OpenCV's INTER_LINEAR" in " ".join(metadata["preprocessing"])


@pytest.mark.parametrize("network", ["resnet", "mlp"])
def test_export_model_with_other_network_preserves_logits(network):
    model = create_random_model(network, variant="multi_hope_blocks", width=0.125, dtype="bfloat16")
    pixels = create_random_pixels(4)
    assert_allclose(export_model(model).call(pixels), model(pixels), rtol=0, atol=1e-4)


def test_export_model_with_wide_network_folds_collapses_input_and_stores_weights_once():
    model = create_random_model("cifar", width=0.5, input_projection=24)
    exported = export_model(model)
    weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(model.predictor))
    assert len(exported.serialize()) == pytest.approx(weight_bytes, rel=0.05)
    assert exported.platforms == ("cpu", "cuda")

    pixels = create_random_pixels(2)
    adapter, state = prepare_model_for_export(model)
    gpu_fn = jax.jit(functools.partial(compute_export_logits, "gpu", adapter))
    lowered = gpu_fn.lower(state, pixels)
    assert "rsqrt" not in lowered.as_text()
    assert re.findall(r"convolution.*tensor<5x5x(\w+)xf32>", lowered.as_text()) == ["3x32"]
    expected = model(pixels)
    assert_allclose(lowered.compile()(state, pixels), expected, rtol=0, atol=1e-4)
    assert_allclose(exported.call(pixels), expected, rtol=0, atol=1e-4)

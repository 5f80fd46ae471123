"""Training, resuming, loading and exporting runs of NNX networks."""

import signal

import jax
import numpy as np
import onnxruntime
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import hopejax
from hopejax.analysis import export_model, export_onnx, load_model
from hopejax.models.custom import create_custom_adapter
from hopejax.training import Interrupted, train_and_evaluate
from hopejax.training.input_pipeline import shuffle_epoch
from tests.helpers.nnx_networks import ConvNet, IrregularNet
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.processes import digest_run
from tests.helpers.runs import create_tiny_array_dataset, create_tiny_config

pytestmark = pytest.mark.slow

DATASET = create_tiny_array_dataset()
CONFIG = create_tiny_config(epochs=2, augment=False, penalty="operator")


@pytest.fixture(scope="module")
def nnx_model(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("nnx")
    train_and_evaluate(CONFIG, workdir, DATASET, network=ConvNet)
    return load_model(workdir, network=ConvNet)


def test_train_stores_batch_statistics_of_final_weights_without_dropout(nnx_model):
    images = nnx_model.predictor.normalize(DATASET.train.images[shuffle_epoch(67, 8, 0, 2)])
    features = np.asarray(jax.jit(jax.vmap(nnx_model.network.first))(images))
    stats = nnx_model.predictor.batch_stats["norm"]
    assert_allclose(stats["mean"], features.mean((0, 1, 2, 3)), atol=1e-4)
    assert_allclose(stats["var"], features.var((1, 2, 3)).mean(0), rtol=1e-3)
    assert nnx_model.predictor.collections is None
    assert nnx_model.history[-1]["test_error"] < 40  # Random guessing gives 67.


def test_signal_stats_match_those_of_projection_inputs(nnx_model):
    images = nnx_model.predictor.normalize(DATASET.test.images)
    expected = hopejax.signal_stats(nnx_model.projections["first/projection"], images, strides=2)
    actual = nnx_model.signal_stats(DATASET.test.images)["first/projection"]
    assert actual.variance_kept == pytest.approx(expected.variance_kept, rel=1e-3)


def test_train_after_sigterm_resumes_bit_for_bit(tmp_path, nnx_model):
    def send_sigterm(*_):
        signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Interrupted):
        train_and_evaluate(CONFIG, tmp_path, DATASET, callback=send_sigterm, network=ConvNet)
    reference = f"{REPOSITORY_ROOT}/tests/helpers/nnx_networks.py:ConvNet"
    train_and_evaluate(CONFIG, tmp_path, DATASET, network=reference)
    assert digest_run(tmp_path) == digest_run(nnx_model.run_directory.path)


def test_exports_and_network_attribute_reproduce_logits(nnx_model):
    pixels = DATASET.test.images[:4]
    expected = nnx_model(pixels)
    session = onnxruntime.InferenceSession(export_onnx(nnx_model))
    assert_allclose(session.run(None, {"pixels": pixels})[0], expected, atol=1e-4)
    assert_allclose(export_model(nnx_model).call(pixels), expected, atol=1e-4)
    logits = jax.jit(nnx_model.network.__call__)(nnx_model.predictor.normalize(pixels))
    assert_allclose(logits, expected, atol=1e-4)


def test_irregular_network_matches_direct_call_with_same_seed():
    adapter = create_custom_adapter(IrregularNet, 3, (4, 4, 3))
    variables = adapter.init_variables(seed=1)
    images = np.float32(DATASET.test.images / 255)

    @jax.jit
    def call_directly(key):
        with nnx.use_eager_sharding(False), jax.ensure_compile_time_eval():
            module = IrregularNet(3, rngs=nnx.Rngs(key))
        return module(images, train=False)

    expected = call_directly(jax.random.key(1))
    # Within one program, XLA may skip the rounding of the initial weights to bfloat16.
    assert_allclose(jax.jit(adapter.predict)(variables, images), expected, atol=5e-3)
    assert set(variables["params"]) == {"blocks", "embed", "head", "shared"}
    assert adapter.classifier_paths == {"params/head/kernel", "params/head/bias"}
    assert adapter.kernel_axes == IrregularNet.kernel_axes
    _, updates = jax.jit(adapter.train)(variables, images, jax.random.key(0), 0)
    assert updates["state"]["calls"] == 1

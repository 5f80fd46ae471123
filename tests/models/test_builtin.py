import pytest

from hopejax.core.masks import flatten_with_paths
from hopejax.factory import resolve_network
from hopejax.models import Network, layer_table
from hopejax.models.builtin import BuiltinModelAdapter
from hopejax.training.distributed import DeviceMesh
from hopejax.training.setup import TrainingSetup
from tests.helpers.runs import create_tiny_array_dataset, create_tiny_config

pytestmark = pytest.mark.slow


def test_init_variables_for_cifar_network_has_specified_stddevs():
    network = Network(layer_table("cifar", "hope_input", 10, width=0.5))
    params = BuiltinModelAdapter("cifar", network, (32, 32, 3)).init_variables(0)["params"]
    expected_stddevs = {
        "model_3": (2 / (9 * 64)) ** 0.5,
        "model_13": 0.01,
        "model_14": 0.01,
        "model_15": 1e-3,
    }
    for name, stddev in expected_stddevs.items():
        assert params[name]["kernel"].std() == pytest.approx(stddev, rel=0.03)
    assert (params["model_3"]["scale"] == 1).all()
    assert not params["model_3"]["bias"].any()


def test_builtin_network_passed_as_custom_network_has_same_kernels_and_distribution():
    """The built-in adapter samples with NumPy, and the custom one calls `Network.init`."""
    config = create_tiny_config(width=0.1, input_projection=40)
    dataset = create_tiny_array_dataset()
    layers = layer_table(
        "mlp", config.variant, 3, width=0.1, input_projection=40, block_projection=400
    )
    builtin_setup = TrainingSetup.create(config, dataset, DeviceMesh())
    custom_config, factory = resolve_network(config, lambda _: Network(layers))
    custom_setup = TrainingSetup.create(custom_config, dataset, DeviceMesh(), factory)
    assert builtin_setup.kernels == custom_setup.kernels != {}
    expected = flatten_with_paths(builtin_setup.adapter.init_variables(0))
    actual = flatten_with_paths(custom_setup.adapter.init_variables(0))
    assert actual.keys() == expected.keys()
    for path, value in expected.items():
        assert actual[path].std() == pytest.approx(value.std(), rel=0.15), path
        assert actual[path].mean() == pytest.approx(value.mean(), abs=float(value.std())), path

import math

import jax
import numpy as np
import pytest

from hopejax import ops
from hopejax.core.masks import flatten_with_paths
from hopejax.models import Network, layer_table, specs

pytestmark = pytest.mark.slow


def get_kernel_shapes(network, variant, num_classes, image_size, **options):
    module = Network(layer_table(network, variant, num_classes, **options))
    images = jax.ShapeDtypeStruct((1, image_size, image_size, 3), np.float32)
    # The plain operations are the fastest to trace, and have the same parameters.
    with ops.use_target_platform("portable"):
        params = jax.eval_shape(module.init, jax.random.key(0), images)["params"]
    return {
        path: leaf.shape for path, leaf in flatten_with_paths(params).items() if "kernel" in path
    }


@pytest.mark.parametrize(
    ("variant", "cifar_count", "vgg16_count"),
    [
        ("baseline", 14_977_728, 138_344_128),
        ("hope_input", 14_988_060, 138_354_460),
        ("single_hope_block", 15_112_988, 138_479_388),
        ("multi_hope_blocks", 30_104_348, 153_470_748),
    ],
)
def test_layer_table_for_each_variant_has_expected_weight_count(variant, cifar_count, vgg16_count):
    assert sum(map(math.prod, get_kernel_shapes("cifar", variant, 10, 32).values())) == cifar_count
    assert (
        sum(map(math.prod, get_kernel_shapes("vgg16", variant, 1000, 224).values())) == vgg16_count
    )


@pytest.mark.parametrize("network", ["cifar", "vgg16"])
@pytest.mark.parametrize("variant", ["hope_input", "single_hope_block", "multi_hope_blocks"])
def test_layer_table_for_lin_variant_equals_hope_variant(network, variant):
    lin_variant = variant.replace("hope", "lin")
    assert layer_table(network, lin_variant, 10) == layer_table(network, variant, 10)


def test_layer_table_with_width_scales_all_projections_except_input():
    shapes = get_kernel_shapes("cifar", "single_hope_block", 10, 32, width=0.25)
    actual = [shapes[f"projection_{number}/projection_kernel"] for number in (1, 2, 3)]
    assert actual == [(3, 3, 3, 20), (3, 3, 16, 12), (2, 2, 16, 32)]


@pytest.mark.parametrize(
    ("network", "projections", "expected"),
    [
        ("cifar", "2", [(3, 3, 64, 64), (2, 2, 64, 128)]),
        ("cifar", "2:96:40, input:7", [(3, 3, 3, 7), (3, 3, 64, 48), (2, 2, 64, 20)]),
        ("vgg16", "3:10", [(3, 3, 128, 5), (3, 3, 128, 5), (2, 2, 128, 256)]),
        ("resnet", "3", [(2, 2, 128, 256)]),
        ("mlp", "input+2:100", [(192, 20), (512, 50)]),
    ],
)
def test_layer_table_with_custom_layout_has_specified_projections(network, projections, expected):
    shapes = get_kernel_shapes(network, "hope", 10, 8, width=0.5, projections=projections)
    assert [shape for path, shape in shapes.items() if path.startswith("projection")] == expected


def test_layer_table_with_equivalent_layout_equals_paper_variant():
    for variant, projections in [
        ("single_hope_block", "input+1"),
        ("multi_lin_blocks", "input 1 2 3 4 5"),
    ]:
        assert layer_table("cifar", variant, 10) == layer_table(
            "cifar", "lin", 10, projections=projections
        )


def test_layer_table_for_cifar_has_dropout_except_after_last_layer_of_block():
    layers = layer_table("cifar", "baseline", 10)
    rates = [layer.dropout for layer in layers if isinstance(layer, specs.ModelLayerSpec)]
    assert rates == [0.3, 0, 0.4, 0, 0.4, 0.4, 0, 0.4, 0.4, 0, 0.4, 0.4, 0, 0.5, 0]
    assert layers[-3] == specs.DropoutSpec(0.5)


def test_layer_table_for_resnet_has_projections_at_input_and_in_three_shortcuts():
    shapes = get_kernel_shapes("resnet", "multi_hope_blocks", 10, 32)
    actual = [shape for path, shape in shapes.items() if path.startswith("projection")]
    assert actual == [(3, 3, 3, 20), (2, 2, 64, 128), (2, 2, 128, 256), (2, 2, 256, 512)]

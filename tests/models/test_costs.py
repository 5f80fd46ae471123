import pytest

from hopejax.errors import HopejaxError
from hopejax.models import layer_table
from hopejax.models.costs import count_multiply_adds


def test_count_multiply_adds_for_imagenet_networks_matches_published_counts():
    vgg16 = layer_table("vgg16", "baseline", 1000)
    resnet18 = layer_table("resnet18", "baseline", 1000)
    assert count_multiply_adds(vgg16, (224, 224, 3)) == 15_470_264_320
    assert count_multiply_adds(resnet18, (224, 224, 3)) == 1_814_073_344


def test_count_multiply_adds_for_cifar_resnet_matches_published_count():
    count = count_multiply_adds(layer_table("resnet", "baseline", 10), (32, 32, 3))
    assert round(count, -5) == 555_400_000


@pytest.mark.parametrize(
    ("network", "billions"),
    [
        ("vgg11", 7.609),
        ("vgg13", 11.308),
        ("vgg19", 19.632),
        ("resnet34", 3.664),
        ("resnet50", 4.089),
        ("resnet101", 7.801),
        ("resnet152", 11.514),
    ],
)
def test_count_multiply_adds_for_each_family_matches_torchvision(network, billions):
    count = count_multiply_adds(layer_table(network, "baseline", 1000), (224, 224, 3))
    assert round(count / 1e9, 3) == billions


def test_count_multiply_adds_for_vit_omits_only_the_last_blocks_unused_tokens():
    layers = layer_table("vit", "baseline", 1000)
    token_cost = 768 * 768 + 2 * 768 * 3072 + 2 * 197 * 768
    count = count_multiply_adds(layers, (224, 224, 3))
    assert round((count + 196 * token_cost) / 1e9, 3) == 17.564  # torchvision's count


def test_count_multiply_adds_with_image_smaller_than_patch_raises():
    with pytest.raises(HopejaxError, match="image_size must be >= the transformer's patch_size=16"):
        count_multiply_adds(layer_table("vit", "baseline", 10), (8, 8, 3))

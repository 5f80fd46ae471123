import numpy as np
import pytest

from hopejax import recipes
from hopejax.conversion.input_size import choose_extraction_size, choose_finetuning_size
from hopejax.conversion.source_model import SourceModel
from hopejax.data.sources import ArraySource, RawDataset

DINOV2_BASE = {
    "network": "vit",
    "transformer": "patch_size:14+tokens:5+pooling:token_and_mean",
    "image_size": 224,
}
RESNET = {"network": "resnet18", "image_size": 224}


def create_source_model(fields):
    config = recipes.imagenet(variant="baseline", **fields)
    return SourceModel("source", config, ("a", "b"), (config.image_size,) * 2 + (3,), {}, {})


def create_source(count, size=1):
    images = np.broadcast_to(np.uint8(0), (count, size, size, 3))
    return ArraySource(images, np.zeros(count, np.int32))


@pytest.mark.parametrize(
    ("fields", "train_count", "test_count", "expected"),
    [
        (DINOV2_BASE, 20, 0, 224),
        (DINOV2_BASE, 200, 0, 224),
        (DINOV2_BASE, 200, 500, 126),
        (DINOV2_BASE, 20_000, 0, 112),
        (DINOV2_BASE | {"transformer": "patch_size:14+antialias:false"}, 20_000, 0, 224),
        (RESNET, 3000, 0, 224),
        (RESNET, 20_000, 0, 128),
        (RESNET | {"image_size": 64}, 10**6, 0, 64),
    ],
)
def test_choose_extraction_size_with_more_images_is_smaller(
    fields, train_count, test_count, expected
):
    test = create_source(test_count) if test_count else None
    dataset = RawDataset(create_source(train_count), test, ("a", "b"))
    assert choose_extraction_size(create_source_model(fields), dataset) == expected


@pytest.mark.parametrize(("image_size", "expected"), [(128, 128), (129, 224)])
def test_choose_finetuning_size_with_small_images_is_smaller(image_size, expected):
    dataset = RawDataset(create_source(5, image_size), None, ("a", "b"))
    assert choose_finetuning_size(create_source_model(RESNET), dataset, 0.0) == expected

import pytest

from hopejax import choices
from hopejax.augment import AUGMENTATIONS
from hopejax.models import NETWORKS
from hopejax.penalty import PENALTIES


@pytest.mark.parametrize(
    ("names", "registry"),
    [
        (choices.NETWORK_NAMES, NETWORKS),
        (choices.AUGMENTATION_NAMES, AUGMENTATIONS),
        (choices.PENALTY_NAMES, PENALTIES),
    ],
    ids=["networks", "augmentations", "penalties"],
)
def test_choices_each_name_list_equals_registry_keys(names, registry):
    assert names == tuple(registry)

import re

from hopejax import recipes
from tests.helpers.paths import REPOSITORY_ROOT


def test_fields_each_name_is_documented():
    manual = (REPOSITORY_ROOT / "docs" / "configs.md").read_text()
    assert set(recipes.cifar()) <= set(re.findall(r"`(\w+)`", manual))

import pytest

from hopejax.errors import HopejaxError
from hopejax.inference.adaptation import match_classes


def test_match_classes_prefers_exact_names_and_normalizes_others():
    assert match_classes(["t-shirt_top", "a", "A"], ["A", "a", "T-shirt/top"]) == [2, 1, 0]


@pytest.mark.parametrize(
    ("names", "model_names"), [(["a b"], ["a-b", "a_b"]), (["a", "A"], ["a"]), (["C++"], ["C"])]
)
def test_match_classes_with_ambiguous_or_unknown_name_raises(names, model_names):
    with pytest.raises(HopejaxError, match="has no class"):
        match_classes(names, model_names)

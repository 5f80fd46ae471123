"""Runs the examples in docs/surgery.md."""

import re

import numpy as np
import pytest
from flax import nnx

from hopejax.core.masks import flatten_with_paths
from tests.helpers.paths import REPOSITORY_ROOT

pytestmark = pytest.mark.slow

PAGE = (REPOSITORY_ROOT / "docs/surgery.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def namespace(tmp_path_factory):
    names = {"__name__": __name__}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("surgery"))
        for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
            exec(block, names)
    return names


def get_shapes(model):
    return {path: leaf.shape for path, leaf in flatten_with_paths(nnx.state(model)).items()}


@pytest.mark.parametrize(
    "names",
    [
        ("resnet", "small", "plain", "images"),
        ("transformer", "student", "plain_transformer", "sequences"),
    ],
)
def test_nnx_examples_restore_and_collapse_the_trained_model(namespace, names):
    original, trained, collapsed, inputs = (namespace[name] for name in names)
    assert get_shapes(collapsed) == get_shapes(original) != get_shapes(trained)
    call_models = nnx.jit(lambda first, second: (first(inputs), second(inputs)))
    np.testing.assert_allclose(*call_models(collapsed, trained), atol=1e-4)


def test_linen_example_returns_kernels_of_the_requested_rank(namespace):
    for layer in namespace["variables"]["params"].values():
        assert np.linalg.matrix_rank(layer["kernel"], tol=1e-5) == 4

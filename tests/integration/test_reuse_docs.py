"""Runs the examples in docs/reuse.md."""

import re

import pytest

import hopejax
from tests.helpers.paths import REPOSITORY_ROOT

pytestmark = pytest.mark.slow


DOCS = REPOSITORY_ROOT / "docs"


MANUAL = (DOCS / "reuse.md").read_text(encoding="utf-8")


BLOCKS = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)


def run_blocks(blocks, namespace):
    assert blocks
    for block in blocks:
        exec(block, namespace)
    return namespace


@pytest.fixture(scope="module")
def namespace(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("reuse"))
        return run_blocks([block for block in BLOCKS if "nnx" not in block], {"__name__": __name__})


def test_linen_examples_run_and_constrain_kernels(namespace):
    before = hopejax.orthogonality_report(namespace["start"], "Conv_0/kernel")["Conv_0/kernel"]
    assert namespace["stats"].mean_cosine < before.mean_cosine / 5
    layer = namespace["nn"].Conv(8, (3, 3))
    original = layer.apply({"params": namespace["conv"]}, namespace["images"])
    mean_squared_error = ((namespace["outputs"] - original) ** 2).mean()
    relative_error = mean_squared_error / original.var((0, 1, 2)).mean()
    assert namespace["split"].rank < 8 and relative_error < 0.1


def test_equinox_and_lora_examples_train_and_constrain_kernels(namespace):
    mlp = namespace["mlp"]
    adapter = namespace["adapter"]
    assert hopejax.mutual_coherence(mlp.layers[0].weight.T) < 0.03
    assert hopejax.soft_orthogonality(adapter["lora_a"]) < 1e-10
    untrained = adapter | {"lora_b": 0 * adapter["lora_b"]}
    assert namespace["lora_loss"](adapter) < 0.6 * namespace["lora_loss"](untrained)


def test_nnx_examples_run_one_optimizer_step(namespace):
    run_blocks([block for block in BLOCKS if "nnx" in block], namespace)
    assert namespace["optimizer"].step[...] == 1


def test_manual_mentions_every_exported_name():
    other_pages = (DOCS / "unsupervised.md", DOCS / "surgery.md", DOCS / "optimize-for-cpu.md")
    pages = MANUAL + "".join(page.read_text(encoding="utf-8") for page in other_pages)
    assert [name for name in hopejax.__all__ if f"`{name}" not in pages] == []

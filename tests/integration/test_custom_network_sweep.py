"""The examples of docs/own-network.md, from the network file to the paired sweep."""

import csv
import io
import re
import shlex
from pathlib import Path

import pytest

from hopejax.config import load_config
from hopejax.models.custom import create_custom_adapter, load_network_factory
from hopejax.models.kernels import select_constrained_kernels
from hopejax.runs.directory import RunDirectory
from hopejax.sweeps import timing
from tests.helpers.paths import REPOSITORY_ROOT

pytestmark = pytest.mark.slow

# Replacements that make the examples cheaper than those in the page.
COST_REDUCTIONS = {
    "epochs=10": "epochs=1, dynamics_every=0, labelled_images=1200, batch_size=20, beta=0.3",
    # With as many classes and training images as the config, the script reuses its programs.
    "% 4": "% 10",
    "500": "1300",
    "400": "1200",
    "range(2)": "range(1)",
    "Dense(64)": "Dense(32)",
    "Dense(128)": "Dense(32)",
    "--seeds=5": "--seeds=1",
}


def extract_code_blocks(language):
    page = (REPOSITORY_ROOT / "docs/own-network.md").read_text("utf-8")
    for original, replacement in COST_REDUCTIONS.items():
        assert original in page
        page = page.replace(original, replacement)
    return re.findall(f"```{language}\n(.*?)```", page, re.DOTALL)


def read_final_metrics(pattern):
    (workdir,) = Path().glob(pattern)
    return RunDirectory(workdir).read_history()[-1]


def test_custom_network_page_nnx_example_fits_page_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, config_source, _, network_source = extract_code_blocks("python")
    Path("net.py").write_text(network_source)
    Path("vit_config.py").write_text(config_source)
    config = load_config("vit_config.py")
    factory = load_network_factory("net.py:Net")
    adapter = create_custom_adapter(factory, 10, (config.image_size, config.image_size, 1))
    kernels = select_constrained_kernels(adapter.shapes["params"], "projection")
    assert list(kernels) == ["conv/projection/projection_kernel"]


def test_custom_network_page_examples_train_compare_and_detect_edits(
    run_cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "measure_throughput", lambda _setup: 100.0)
    network_source, config_source, script, _ = extract_code_blocks("python")
    Path("vit.py").write_text(network_source)
    Path("vit_config.py").write_text(config_source)
    command_lines = "".join(extract_code_blocks("sh")).splitlines()
    commands = [shlex.split(line)[1:] for line in command_lines]
    for argv in commands:
        status, _, messages = run_cli(*argv)
        assert status == 0, messages

    # An added comment is no edit of the network, so the sweep prints its existing results.
    Path("vit.py").write_text(f"# A comment.\n{network_source}")
    sweep_argv = next(argv for argv in commands if argv[0] == "sweep")
    status, output, messages = run_cli(*sweep_argv, "--format=csv")
    assert status == 0, messages
    lin_row, hope_row, difference_row = list(csv.DictReader(io.StringIO(output)))[:3]
    assert (lin_row["variant"], hope_row["variant"]) == ("lin", "hope")
    assert (difference_row["measure"], difference_row["seeds"]) == ("HOPE - LIN", "1")
    expected_difference = float(hope_row["mean"]) - float(lin_row["mean"])
    assert float(difference_row["mean"]) == pytest.approx(expected_difference)
    assert float(hope_row["mean"]) < 50  # Random guessing has an error of 90%.

    lin_metrics = read_final_metrics("runs/vit-sweep/lin-*0")
    hope_metrics = read_final_metrics("runs/vit-sweep/hope-*0")
    query_cosine = "cosine/block_0/attention/query"
    assert hope_metrics[query_cosine] < 0.8 * lin_metrics[query_cosine]
    assert hope_metrics["test_loss"] == read_final_metrics("runs/vit")["test_loss"]
    assert not any(str(tmp_path) in path.read_text() for path in Path().glob("runs/*/results/*"))

    monkeypatch.syspath_prepend(tmp_path)
    namespace = {}
    exec(script, namespace)
    assert namespace["model"].config.dataset == "(arrays)"
    assert namespace["model"].history[-1]["test_count"] == 100

    Path("vit.py").write_text(network_source.replace("gelu", "relu"))
    _, _, messages = run_cli(*sweep_argv)
    assert "two different networks named vit.py:ViT" in messages

"""Runs the Python examples in the pages on trained models, reports and training dynamics."""

import shutil
import sys
from unittest import mock

import matplotlib
import numpy as np
import pytest

from tests.helpers.pages import extract_python_blocks
from tests.helpers.trained_models import quadrant_run  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def convolutional_quickstart_run(quadrant_run, tmp_path):  # noqa: F811
    """Substitutes a small convolutional run with recorded dynamics for `runs/quickstart`."""
    shutil.copytree(quadrant_run, tmp_path / "runs/quickstart")


@pytest.fixture(autouse=True)
def reduce_plot_resolution(monkeypatch):
    monkeypatch.setitem(matplotlib.rcParams, "savefig.dpi", 30)


def run_examples(page_name):
    """Executes the Python blocks of a page in order, and returns their global variables."""
    namespace = {}
    for block in extract_python_blocks(f"docs/{page_name}"):
        exec(block, namespace)
    return namespace


def test_trained_models_page_examples_give_equal_logits_in_every_format(
    run_cli, reference_run, image_directory
):
    shutil.copytree(reference_run, "runs/quickstart")
    shutil.copytree(image_directory, "clothes")
    run_cli("export", "runs/quickstart")
    run_cli("export", "runs/quickstart", "--output=model.onnx")
    variables = run_examples("trained-models.md")
    exported_logits = variables["exported"].call(variables["pixels"])
    np.testing.assert_allclose(exported_logits, variables["logits"], rtol=0, atol=1e-4)
    np.testing.assert_allclose(variables["scores"], variables["logits"], rtol=0, atol=1e-4)
    assert len(variables["history"]) == 2


@pytest.mark.usefixtures("convolutional_quickstart_run")
def test_reports_page_examples_write_the_plots_and_the_report(tmp_path):
    run_examples("reports.md")
    assert len(list(tmp_path.glob("*.png"))) == 4
    assert (tmp_path / "quickstart.html").exists()


@pytest.mark.usefixtures("convolutional_quickstart_run")
def test_dynamics_page_examples_record_and_log_the_documented_steps(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", mock.MagicMock())
    variables = run_examples("dynamics.md")
    assert [record["step"] for record in variables["records"]] == list(range(0, 200, 10))
    logged_steps = [call.kwargs["step"] for call in variables["run"].log.call_args_list]
    assert logged_steps == sorted(logged_steps)
    assert (logged_steps[0], logged_steps[-1]) == (0, 65)
    assert 3e-4 < variables["dynamics"].mean_cosines(variables["trace"][-100:]).mean() < 3e-3

import base64
import io
import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib import colormaps
from PIL import Image

from hopejax.analysis import curve_sections, report, report_data
from hopejax.training import train_and_evaluate
from tests.helpers.networks import PlainNet
from tests.helpers.paths import FIXTURES_DIRECTORY
from tests.helpers.runs import create_tiny_config
from tests.helpers.trained_models import CLASS_NAMES, write_quadrant_images

pytestmark = pytest.mark.slow

RUNS = FIXTURES_DIRECTORY / "runs"
MARKUP = '<img src=x onerror="a()">$_$'


class ParsedPage(HTMLParser):
    """The start tags and the text nodes of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.texts = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def get_image_urls(self, css_class):
        return [
            attributes["src"]
            for tag, attributes in self.tags
            if tag == "img" and attributes.get("class") == css_class
        ]


@pytest.fixture
def render_report(tmp_path, monkeypatch):
    """A function that returns the report on its arguments as a string, without the slow charts."""
    monkeypatch.setattr(curve_sections, "build_chart", lambda *_: "")

    def render_page(*workdirs, **options):
        report.write_report(workdirs, tmp_path / "page.html", **options)
        return (tmp_path / "page.html").read_text("utf-8")

    return render_page


def test_report_command_with_one_run_shows_its_error_and_cosines(
    run_cli, quadrant_run, quadrant_model, tmp_path
):
    workdir = shutil.copytree(quadrant_run, tmp_path / "moved")
    assert run_cli("report", workdir)[:2] == (0, f"Report: {workdir / 'report.html'}\n")
    page = ParsedPage(workdir / "report.html")
    assert f"{quadrant_model.history[-1]['test_error']:.2f}%" in page.texts
    # 7 training curves, and for each of 3 kernels a mean cosine and 5 charts of dynamics.
    assert len(page.get_image_urls(None)) == 7 + 3 + 3 * 5
    heatmap_urls = page.get_image_urls("matrix")
    assert len(heatmap_urls) == 3

    cosines = []
    for kernel in quadrant_model.projections.values():
        filters = kernel.reshape(-1, kernel.shape[-1]).astype(np.float64)
        filters /= np.linalg.norm(filters, axis=0)
        cosines.append(np.triu(np.abs(filters.T @ filters), 1))
    expected = colormaps["magma"](cosines[0] / max(map(np.max, cosines)), bytes=True)
    png_bytes = base64.b64decode(heatmap_urls[0].partition(",")[2])
    actual = np.asarray(Image.open(io.BytesIO(png_bytes)), int)
    upper_triangle = np.triu_indices(24, 1)
    np.testing.assert_allclose(actual[upper_triangle], expected[upper_triangle], atol=3)


def test_report_command_with_different_runs_compares_them_and_escapes_names(
    run_cli, quadrant_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    first_run = shutil.copytree(quadrant_run, tmp_path / "a" / MARKUP)
    second_run = shutil.copytree(
        quadrant_run, tmp_path / "b" / MARKUP, ignore=shutil.ignore_patterns("checkpoints")
    )
    metadata = json.loads((second_run / "config.json").read_text())
    metadata["config"]["dataset"] = "</table><script>"
    metadata["data_fingerprint"] = "other"
    (second_run / "config.json").write_text(json.dumps(metadata))

    def load_with_confusions(run, max_kernel_count):
        report_data.load_run_details(run, max_kernel_count)
        run.confusions = [[0, 3, 77]]

    monkeypatch.setattr(report, "load_run_details", load_with_confusions)

    assert run_cli("report", first_run, second_run, first_run)[0] == 0
    page = ParsedPage(tmp_path / "comparison.html")
    expected_texts = {"Comparison of 2 runs", f"a/{MARKUP}", f"b/{MARKUP}", "</table><script>"}
    assert expected_texts <= set(page.texts)
    assert "\0<b>&$x^$\0犬\00077\0" in "\0".join(page.texts)
    assert any("use different data" in text for text in page.texts)
    assert not {"script", "link", "b"} & {tag for tag, _ in page.tags}
    urls = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert all(url.startswith("data:") for url in urls)


@pytest.mark.parametrize("has_features", [False, True], ids=["custom", "streamed_features"])
def test_write_report_embeds_mislabelled_image_only_on_request(
    render_report, tmp_path, has_features, caplog
):
    dataset = tmp_path / "data"
    write_quadrant_images(dataset / "train", count=16)
    write_quadrant_images(dataset / "test", count=5, seed=1)
    (dataset / "test" / CLASS_NAMES[0] / "0-unreadable.png").write_bytes(b"truncated")
    mislabelled_file = dataset / "test" / "Coat" / f"{MARKUP}.png"
    pixels = np.zeros((8, 8, 3), np.uint8)
    pixels[:4, :4] = 255  # The quadrant of the first class.
    Image.fromarray(pixels).save(mislabelled_file)
    config = create_tiny_config(
        dataset=str(dataset), image_size=8, variant="baseline", augment=False, workers=0
    )
    if has_features:  # The cached features omit the unreadable image, which shifts the indices.
        config.update(network="linear", resize_size=8, features="kmeans", components=8)
        config.update(patch_size=3, dropout=0.0)
    train_and_evaluate(config, tmp_path / "run", network=None if has_features else PlainNet)

    render_report(tmp_path / "run", images=True)
    page = ParsedPage(tmp_path / "page.html")
    locations = [text for text in page.texts if text.endswith(".png")]
    url = page.get_image_urls("mistake")[locations.index(f"test/Coat/{MARKUP}.png")]
    png_bytes = base64.b64decode(url.partition(",")[2])
    np.testing.assert_array_equal(Image.open(io.BytesIO(png_bytes)).convert("RGB"), pixels)
    assert "b" not in {tag for tag, _ in page.tags}
    if not has_features:
        multiply_adds = 8 * 8 * 3 * 6 + 6 * 4
        assert f"{multiply_adds + 6 + 4:,}\0{multiply_adds:,}" in "\0".join(page.texts)

    mislabelled_file.unlink()
    assert url not in render_report(tmp_path / "run", images=True)
    assert "lacks 1 of the misclassified images" in caplog.text
    shutil.rmtree(dataset)
    render_report(tmp_path / "run")
    page = ParsedPage(tmp_path / "page.html")
    assert f"test/Coat/{MARKUP}.png" in page.texts
    assert not page.get_image_urls("mistake")


def test_write_report_of_earlier_formats_counts_only_builtin_multiply_adds(render_report):
    assert re.search(r"<td>[\d,]+</td><td>[\d,]+</td></tr>", render_report(RUNS / "format_1"))
    page = render_report(RUNS / "format_4")
    assert re.search(r"<td>[\d,]+</td><td>unknown</td>", page)
    assert "Error analysis" not in page


def test_report_command_without_finished_epoch_fails(run_cli, quadrant_run, tmp_path):
    shutil.copy(quadrant_run / "config.json", tmp_path)
    assert "has not finished an epoch" in run_cli("report", tmp_path)[2]


def test_write_report_within_first_epoch_shows_dynamics(render_report, quadrant_run, tmp_path):
    for name in ("config.json", "dynamics.jsonl"):
        shutil.copy(quadrant_run / name, tmp_path)
    assert "<h2>Training dynamics</h2>" in render_report(tmp_path)


def copy_as_trial(run_directory, parent, digest, **fields):
    """Copies the logs of a run to a trial's directory in `parent`, with other config `fields`."""
    path = parent / f"hope-{digest:012x}-seed{fields['seed']}"
    shutil.copytree(run_directory, path, ignore=shutil.ignore_patterns("checkpoints"))
    metadata = json.loads((path / "config.json").read_text())
    metadata["config"] |= fields
    (path / "config.json").write_text(json.dumps(metadata))


def test_write_report_of_sweep_names_configs_and_groups_seeds(
    render_report, quadrant_run, tmp_path
):
    for digest, beta in enumerate([10.0, 2.0, 2.0]):
        for seed in (10, 2):
            copy_as_trial(quadrant_run, tmp_path, digest, beta=beta, seed=seed, workers=digest)
    legend = re.search(r'class="legend">(.*?)</div>', render_report(tmp_path))[1]
    expected_names = ["beta=2.0 (hope-000000000001)", "beta=2.0 (hope-000000000002)", "beta=10.0"]
    assert re.findall("<bdi>(.*?)</bdi>", legend) == expected_names
    texts = ParsedPage(tmp_path / "page.html").texts
    assert texts.index("beta=10.0, seed=2") < texts.index("beta=10.0, seed=10")


def test_write_report_with_more_configs_than_line_styles_states_sample(
    render_report, quadrant_run, tmp_path, monkeypatch
):
    monkeypatch.setattr(report_data, "LINE_STYLES", report_data.LINE_STYLES[:2])
    for digest in range(3):
        copy_as_trial(quadrant_run, tmp_path, digest, beta=digest + 1.0, seed=0)
    page = render_report(tmp_path)
    assert "sample of 2 of 3 configs" in page
    assert set(re.findall(r"<bdi>(beta=[\d.]+)", page)) == {"beta=1.0", "beta=3.0"}


def test_write_report_with_unevaluated_sweep_run_names_it(render_report, quadrant_run, tmp_path):
    shutil.copytree(quadrant_run, tmp_path / "sweep/seed0")
    assert "Omitted" not in render_report(tmp_path / "sweep")
    (tmp_path / "sweep/seed1").mkdir()
    shutil.copy(quadrant_run / "config.json", tmp_path / "sweep/seed1")
    page = render_report(tmp_path / "sweep")
    assert "Omitted" in page
    assert "<bdi>seed1</bdi>" in page


def test_write_report_with_different_test_counts_warns(render_report, quadrant_run, tmp_path):
    other_run = shutil.copytree(
        quadrant_run, tmp_path / "other", ignore=shutil.ignore_patterns("checkpoints")
    )
    assert "not comparable" not in render_report(quadrant_run, other_run)
    metrics = json.loads((other_run / "metrics.jsonl").read_text().splitlines()[-1])
    metrics["test_count"] -= 1
    (other_run / "metrics.jsonl").write_text(json.dumps(metrics))
    assert "not comparable" in render_report(quadrant_run, other_run)


def test_write_report_with_many_kernels_summarizes_them_and_states_totals(
    render_report, quadrant_run, monkeypatch
):
    monkeypatch.setattr(report, "_MAX_HEATMAPS", 2)
    monkeypatch.setattr(curve_sections, "_MAX_COSINE_KERNELS", 2)
    monkeypatch.setattr(curve_sections, "_MAX_DYNAMICS_KERNELS", 2)
    monkeypatch.setattr(curve_sections, "build_chart", lambda title, *_: f"[{title}]")
    monkeypatch.setattr(report_data, "_MAX_FILTERS", 5)
    page = render_report(quadrant_run)
    assert "[Mean and range of 3 kernels][By kernel, after the last epoch]" in page
    assert page.count("[Singular values]") == 1
    assert "gray. These are 2 evenly spaced kernels of 3." in page
    assert "the first 5 of 24 filters" in page

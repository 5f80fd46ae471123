import re
import shutil
from pathlib import Path

import pytest

from hopejax.analysis import curve_sections
from hopejax.commands.dispatch import run_command
from tests.helpers.paths import FIXTURES_DIRECTORY
from tests.helpers.sweeps import RESULTS_DIRECTORY, write_results

pytestmark = pytest.mark.slow


def read_table_rows(page):
    rows = [re.findall(r"<td>(.*?)</td>", row) for row in re.findall(r"<tr>(.*?)</tr>", page)]
    return [[re.sub("<.*?>", "", cell) for cell in row] for row in rows if row]


def test_report_command_with_only_result_files_ranks_configs_with_paired_differences():
    write_results({0: 10.0, 1: 20.0, 2: 30.0}, variant="single_lin_block")
    write_results({0: 9.0, 1: 18.0, 2: 27.0}, beta=0.03)
    write_results({0: 40.0, 1: None, 3: 50.0}, beta=3.0)
    assert run_command(["report", str(RESULTS_DIRECTORY)]) == 0
    page = (RESULTS_DIRECTORY / "report.html").read_text("utf-8")
    assert re.findall("<figcaption>(.*?)<", page) == ["Error against beta"]
    # The t quantile is 4.303 for three seeds, and 12.706 for two.
    assert read_table_rows(page) == [
        ["single_hope_block, beta=0.03", "18.00 ± 22.36", "3", "-2.00 ± 2.48", ""],
        ["single_lin_block", "20.00 ± 24.84", "3", "", "+2.00 ± 2.48"],
        [
            "single_hope_block, beta=3.0",
            "45.00 ± 63.53",
            "2 (1 diverged)",
            "+30.00 (n=1)",
            "+31.00 (n=1)",
        ],
    ]


def test_report_command_with_sweep_directory_shows_results_before_selected_runs(monkeypatch):
    monkeypatch.setattr(curve_sections, "build_chart", lambda *_: "")
    for dataset in ("<b>$x^$", "cifar100"):
        write_results({0: 1.0}, dataset=dataset)
    for path in RESULTS_DIRECTORY.iterdir():
        ignore_fn = shutil.ignore_patterns("checkpoints")
        shutil.copytree(
            FIXTURES_DIRECTORY / "runs/format_6", f"runs/sweep/{path.stem}", ignore=ignore_fn
        )
    assert run_command(["report", "runs/sweep", "--config.dataset=<b>$x^$"]) == 0
    page = Path("runs/sweep/report.html").read_text("utf-8")
    assert re.findall("<h2>(.*?)<", page)[:2] == ["Test error on &lt;b&gt;$x^$", "Runs"]
    assert 'class="legend"' not in page  # Only one of the two runs is selected.


def test_report_command_with_plot_writes_only_images(capsys):
    for variant in ("baseline", "hope_input"):
        write_results({0: 1.0}, variant=variant)
    assert run_command(["report", "runs/sweep", "--plot=variant"]) == 0
    assert Path("variant.png").read_bytes().startswith(b"\x89PNG")
    assert run_command(["report", "runs/sweep", "--plot=variant", "--output=notes.txt"]) == 1
    assert "must be an image file" in capsys.readouterr().err

"""An HTML report on one or several runs, without scripts or external resources."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from hopejax.analysis import curve_sections, error_sections, kernel_sections, table_sections
from hopejax.analysis.markup import Html, build_element, build_page
from hopejax.analysis.report_data import (
    find_runs,
    is_trial_directory,
    list_runs,
    load_run_details,
    load_run_groups,
    name_run_groups,
)
from hopejax.data import Dataset
from hopejax.errors import HopejaxError
from hopejax.runs.paths import REPORT_FILE, validate_output_path
from hopejax.support.sampling import sample_evenly

_MAX_DETAILED_TRIALS = 3  # The details require reading a checkpoint.
_MAX_HEATMAPS = 24  # A single run's heat maps share one grid.
_MAX_COMPARED_HEATMAPS = 6  # In a comparison, each kernel has a grid.
_RESULT_FILES_HINT = (
    "For this sweep's errors with their intervals, also give hopejax report the directory of its "
    "result files."
)
_DOCTYPE_PREFIX = b"<!doctype"


def write_report(
    workdirs: Sequence[str | Path], output: str | Path, *, images: bool | Dataset = False
) -> None:
    """Writes a self-contained HTML report on one run, or a comparison of several.

    Args:
        workdirs: Run directories, or sweep directories that contain them.
        output: Output file. Missing parent directories are created.
        images: Whether to embed the test images of the most confident mistakes, which are read from
            each run's dataset. For a run on in-memory arrays, pass that `Dataset`.

    Raises:
        TypeError: If `workdirs` is a single path.
        HopejaxError: If a directory has no run with records or converted weights, `output` is an
            existing file that is not HTML, or `images` is True and a dataset cannot be opened.

    Examples:
        >>> from pathlib import Path
        >>> write_report(["runs/example"], "report.html")
        >>> Path("report.html").is_file()
        True
    """
    output = validate_report_paths(workdirs, output)
    run_paths, omitted_paths = find_runs(workdirs)
    if not run_paths:
        raise HopejaxError(
            "workdirs must contain a run that has finished an epoch with an evaluation, got 0 of "
            f"{len(omitted_paths)} runs."
        )
    title = run_paths[0].name if len(run_paths) == 1 else f"Comparison of {len(run_paths)} runs"
    elements = list(render_runs(run_paths, omitted_paths, images))
    if sum(map(is_trial_directory, run_paths)) > 1:
        elements.insert(0, build_element("p", _RESULT_FILES_HINT))
    write_page(title, elements, output)


def validate_report_paths(directories: Sequence[str | Path], output: str | Path) -> Path:
    """Checks that `directories` is a sequence and that a report may be written to `output`.

    Returns:
        `output`, with "~" expanded.
    """
    if isinstance(directories, str | Path):
        raise TypeError(
            f"workdirs must be a sequence of paths, got the single path {str(directories)!r}."
        )
    output = validate_output_path(output, may_replace=REPORT_FILE)
    if output.is_file() and not _is_html_or_empty(output):
        raise HopejaxError(
            f"output must be a new path or an HTML file, got the existing non-HTML file {output}, "
            "which would be overwritten."
        )
    return output


def _is_html_or_empty(path: Path) -> bool:
    if path.suffix.lower() in (".html", ".htm"):
        return True
    with path.open("rb") as file:
        return file.read(len(_DOCTYPE_PREFIX)).lower() in (b"", _DOCTYPE_PREFIX)


def write_page(title: str, elements: Iterable[Html], output: Path) -> None:
    """Writes an HTML page with the heading `title` and the body `elements` to `output`."""
    page = build_page(title, elements)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(page, encoding="utf-8")


def render_runs(
    run_paths: Sequence[Path], omitted_paths: Sequence[Path], images: bool | Dataset
) -> Iterator[Html]:
    """Yields the elements of all sections that have data for the runs, in page order.

    Args:
        run_paths: The run directories to show.
        omitted_paths: The run directories without a result, which are only listed.
        images: As in `write_report`.
    """
    if omitted_paths:
        reason = "Omitted, because they diverged or have not reached their first evaluation: "
        names = ", ".join(path.name for path in omitted_paths)
        yield build_element("p", build_element("strong", reason), build_element("bdi", names))
    if not run_paths:
        return
    paths_by_name = name_run_groups(run_paths)
    groups = load_run_groups(paths_by_name)
    if len(groups) < len(paths_by_name):
        note = f"This is an evenly spaced sample of {len(groups)} of {len(paths_by_name)} configs."
        yield build_element("p", build_element("strong", note))
    runs = list_runs(groups)
    detailed_runs = [group.runs[0] for group in groups]
    if all(map(is_trial_directory, run_paths)):
        detailed_runs = sample_evenly(detailed_runs, _MAX_DETAILED_TRIALS)
    for run in detailed_runs:
        load_run_details(run, _MAX_HEATMAPS if len(runs) == 1 else _MAX_COMPARED_HEATMAPS)

    results = table_sections.render_results(runs)
    if len(runs) > len(groups):  # A row for each seed would push the charts far down the page.
        yield build_element("details", build_element("summary", "Each run's result"), *results)
    else:
        yield from results
    yield from curve_sections.render_training_curves(groups)
    yield from curve_sections.render_mean_cosines(groups)
    yield from curve_sections.render_dynamics(groups)
    yield from table_sections.render_conversions(runs)
    yield from table_sections.render_model_sizes(detailed_runs, len(runs))
    yield from error_sections.render_confusions(detailed_runs)
    yield from error_sections.render_error_analyses(detailed_runs, images)
    yield from kernel_sections.render_unsupervised_filters(detailed_runs)
    yield from kernel_sections.render_pairwise_cosines(detailed_runs)
    yield from kernel_sections.render_signal_stats(detailed_runs)
    yield from table_sections.render_config(groups)

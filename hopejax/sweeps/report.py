"""An HTML report on a sweep: its errors against each swept field, and then its runs."""

import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from hopejax.analysis.markup import Html, build_element, build_svg_image, render_long_table
from hopejax.analysis.report import render_runs, validate_report_paths, write_page
from hopejax.analysis.report_data import find_runs
from hopejax.analysis.report_elements import build_label
from hopejax.analysis.run_plots import get_metric_title
from hopejax.config.fields import ConfigValues
from hopejax.errors import HopejaxError
from hopejax.runs.config_names import format_fields, list_varied_fields
from hopejax.runs.directory import RunDirectory
from hopejax.sweeps.curves import Curves, find_curves, get_rank
from hopejax.sweeps.experiments import (
    ConfigResults,
    Experiment,
    find_result_directory,
    load_experiments,
)
from hopejax.sweeps.formatting import format_interval
from hopejax.sweeps.grid import compute_settings_digest, format_trial_name
from hopejax.sweeps.plots import draw_sweep_curves, get_curve_styles
from hopejax.sweeps.results import get_values_by_seed
from hopejax.sweeps.summary import (
    compute_confidence_interval,
    compute_paired_differences,
    get_control_digests,
)

_METRIC = "test_error"
_LOWEST = "lowest"
_MAX_NAME_FIELDS = 4  # With more, a name omits the fields that have their most common value.
_DESCRIPTION = (
    "Errors are the last epoch's top-1 errors, as the mean over seeds with its 95% t interval. One "
    "seed has no interval. A dashed line is a variant on which the field has no effect, and a "
    "cross marks a diverged seed, which the mean excludes. Differences are between trials with the "
    "same seed, in percentage points. If an interval contains 0, the trials do not show which "
    "config is better."
)


def write_sweep_report(
    workdirs: Sequence[str | Path],
    output: str | Path,
    *,
    filters: Mapping[str, Any] | None = None,
    images: bool = False,
) -> None:
    """Writes an HTML report with a sweep's errors and paired differences, followed by its runs.

    Args:
        workdirs: Sweep directories, directories of result files, or run directories. The run
            directories are optional.
        output: Output file. Missing parent directories are created.
        filters: The value that each of these config fields must have, if it has an effect.
        images: Whether to embed the test images of the runs' most confident mistakes.

    Raises:
        TypeError: If `workdirs` is a single path.
        HopejaxError: If no result file matches `filters`, a directory has neither result files nor
            runs, or `output` is an existing file that is not HTML.

    Examples:
        >>> write_sweep_report(["runs/sweep"], "sweep.html")  # doctest: +SKIP
    """
    output = validate_report_paths(workdirs, output)
    result_directories = list(dict.fromkeys(filter(None, map(find_result_directory, workdirs))))
    if not result_directories:
        raise HopejaxError(
            f"workdirs must contain a sweep's result files, got {', '.join(map(str, workdirs))}."
        )
    elements = [build_element("p", _DESCRIPTION)]
    configs = []
    for directory in result_directories:
        location = f" in {directory}" if len(result_directories) > 1 else ""
        for experiment in load_experiments(directory, filters or {}):
            heading = f"{experiment.split_name.capitalize()} error on {experiment.dataset}"
            elements += [build_element("h2", heading, location), *_render_experiment(experiment)]
            configs += experiment.configs
    results = [result for config in configs for result in config.results]

    run_paths, omitted_paths = find_runs(list(filter(_may_contain_runs, workdirs)))
    if filters:
        trial_names = {format_trial_name(result.config, result.seed) for result in results}
        run_paths = [path for path in run_paths if path.name in trial_names]
        omitted_paths = [path for path in omitted_paths if path.name in trial_names]
    if run_paths:
        elements.append(build_element("h2", "Runs"))
    title = f"Sweep of {len(configs):,} configs and {len(results):,} trials"
    run_elements = render_runs(run_paths, omitted_paths, images)
    write_page(title, itertools.chain(elements, run_elements), output)


def _may_contain_runs(workdir: str | Path) -> bool:
    """Returns False if `workdir` has result files but no run directories."""
    return not find_result_directory(workdir) or bool(RunDirectory(workdir).list_nested_runs())


def _render_experiment(experiment: Experiment) -> Iterator[Html]:
    """Yields a chart for each swept field of `experiment`, and the table of its configs."""
    configs = experiment.configs
    fields = list_varied_fields(config.settings for config in configs)
    swept_fields = [field for field in fields if field != "variant"]
    all_curves = list(filter(None, (find_curves(configs, field) for field in swept_fields)))
    if not all_curves:  # Otherwise the variants are already compared in each chart.
        all_curves = list(filter(None, [find_curves(configs, "variant")]))
    charts = [_build_sweep_chart(curves, experiment.split_name) for curves in all_curves]
    yield build_element("div", *charts, class_="charts wide")
    yield from _render_config_table(configs)


def _build_sweep_chart(curves: Curves, split_name: str) -> Html:
    figure = Figure(figsize=(4.6, 3.2), layout="constrained")
    axes = figure.add_subplot(ylabel=get_metric_title(_METRIC, split_name))
    draw_sweep_curves(axes, curves, _METRIC)
    title = f"Error against {curves.field}"
    labels = [build_label(name, style) for name, style in get_curve_styles(curves).items() if name]
    return build_element(
        "figure",
        build_element("figcaption", title),
        build_svg_image(figure, f"Chart: {title}"),
        build_element("div", *labels, class_="legend"),
        build_element("small", curves.note),
    )


def _render_config_table(configs: Sequence[ConfigResults]) -> Iterator[Html]:
    """Yields a table of `configs` by ascending error, with their paired differences."""
    configs = sorted(configs, key=get_rank)
    configs_by_digest = {compute_settings_digest(config.settings): config for config in configs}
    differences: list[dict[str, Html]] = []
    for config in configs:
        controls = {_LOWEST: configs[0]} if config is not configs[0] else {}
        for label, digest in get_control_digests(config.settings).items():
            if digest in configs_by_digest:
                controls[label] = configs_by_digest[digest]
        differences.append(
            {label: _format_difference(config, control) for label, control in controls.items()}
        )
    labels = [
        label for label in ("LIN", "baseline", _LOWEST) if any(label in row for row in differences)
    ]

    fields = list_varied_fields(config.settings for config in configs) or ["variant"]
    common_values = _find_common_values(configs, fields)
    if common_values:
        yield build_element("p", f"Unless a row differs: {format_fields(common_values, fields)}.")
    rows = []
    for config, cells in zip(configs, differences, strict=True):
        name = format_fields(dict(config.settings.items() - common_values.items()), fields)
        interval = config.compute_interval(_METRIC)
        error = format_interval(interval) if interval.seed_count else "diverged"
        seeds = str(interval.seed_count)
        if config.diverged_count:
            seeds += f" ({config.diverged_count} diverged)"
        row = [build_element("bdi", name, class_="config"), build_element("strong", error), seeds]
        rows.append(row + [cells.get(label, "") for label in labels])
    header = ["Config", "Error (%)", "Seeds", *(f"Minus {label}" for label in labels)]
    yield from render_long_table(header, rows, "configs")


def _find_common_values(configs: Sequence[ConfigResults], fields: Sequence[str]) -> ConfigValues:
    """Returns the most common value in `configs` of each of `fields`, if there are many fields."""
    if len(fields) <= _MAX_NAME_FIELDS:
        return {}
    return {
        field: statistics.mode(c.settings[field] for c in configs if field in c.settings)
        for field in fields
        if field != "variant"
    }


def _format_difference(config: ConfigResults, control: ConfigResults) -> Html:
    """Formats the error of `config` minus that of `control`, paired by seed."""
    errors = get_values_by_seed(config.results, _METRIC)
    differences = compute_paired_differences(errors, get_values_by_seed(control.results, _METRIC))
    if not differences:
        return Html()
    text = format_interval(compute_confidence_interval(differences), "+.2f")
    if len(differences) < len(errors):
        text += f" (n={len(differences)})"
    return build_element("span", text, class_="count")

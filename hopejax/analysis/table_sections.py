"""The sections of the HTML report that are tables with a row or a column for each run."""

from collections.abc import Iterator, Sequence

import numpy as np

from hopejax.analysis.markup import Html, build_element, build_table, render_long_table
from hopejax.analysis.report_data import RunGroup, RunSummary
from hopejax.analysis.report_elements import build_run_label, get_split_name, should_show_top5_error
from hopejax.config.fields import get_active_fields
from hopejax.data.fingerprint import is_same_data
from hopejax.inference.statistics import compute_error_interval


def render_results(runs: Sequence[RunSummary]) -> Iterator[Html]:
    """Yields a table of the last evaluation of each of `runs` that has one."""
    runs = [run for run in runs if run.history]
    if not runs:
        return
    include_top5 = should_show_top5_error(runs)
    split_name = get_split_name(runs).capitalize()
    header = ["Run", f"{split_name} error", "95% interval"]
    if include_top5:
        header.append("Top-5 error")
    header += [f"{split_name} images", "Epoch", "Network", "Training throughput (images/s)"]
    rows = [_build_result_row(run, include_top5) for run in runs]
    yield from render_long_table(header, rows, "runs")
    yield build_element(
        "p",
        "Errors are from the last epoch, not the best epoch. The interval covers the sampling of "
        "the images, not the variation between seeds.",
    )

    # A fine-tuned run skips the test images that its source trained on, under the same fingerprint.
    image_counts = {run.history[-1]["test_count"] for run in runs}
    fingerprints = [run.metadata.data_fingerprint for run in runs]
    if len(image_counts) > 1 or not is_same_data(*fingerprints):
        warning = "These runs use different data, so their errors are not comparable."
        yield build_element("p", build_element("strong", warning))


def _build_result_row(run: RunSummary, include_top5: bool) -> list[object]:
    config = run.metadata.config
    metrics = run.history[-1]
    lower, upper = compute_error_interval(metrics["test_error"], metrics["test_count"])
    row: list[object] = [
        build_run_label(run),
        build_element("strong", f"{metrics['test_error']:.2f}%"),
        build_element("span", f"{lower:.2f} to {upper:.2f}%", class_="count"),
    ]
    if include_top5:
        row.append(f"{metrics['test_top5_error']:.2f}%")
    split_suffix = " (validation)" if config.validation else ""
    fingerprint = run.metadata.network.signature
    network_name = fingerprint.name if fingerprint else config.network
    throughput = np.median([record["images_per_second"] for record in run.history])
    row += [
        f"{metrics['test_count']:,}{split_suffix}",
        f"{metrics['epoch']} of {config.epochs}",
        f"{network_name} {config.variant}",
        f"{throughput:,.0f}",
    ]
    return row


def render_conversions(runs: Sequence[RunSummary]) -> Iterator[Html]:
    """Yields a table of those `runs` that are converted networks."""
    rows = []
    for run in runs:
        conversion = run.metadata.conversion
        if conversion is None:
            continue
        agreement = ""
        if conversion.agreement is not None:
            agreement = f"{conversion.agreement:.1f}% of {conversion.held_out:,}"
        rows.append(
            [
                build_run_label(run),
                conversion.source,
                f"{conversion.compute:.0%}",
                f"{conversion.fitted_on:,}",
                agreement,
            ]
        )
    if not rows:
        return
    header = [
        "Run",
        "Source",
        "Multiply-adds / source",
        "Calibration images",
        "Top-1 agreement on held-out images",
    ]
    yield build_element("h2", "Converted networks, before fine-tuning")
    yield build_table(header, rows)


def render_model_sizes(runs: Sequence[RunSummary], total_count: int) -> Iterator[Html]:
    """Yields a table of the sizes of `runs`, which are a sample of the report's `total_count`."""
    rows = []
    for run in runs:
        counts = (run.parameter_count, run.multiply_adds)
        cells = ["unknown" if count is None else f"{count:,}" for count in counts]
        rows.append([build_run_label(run), *cells])
    yield build_element("h2", "Model size")
    if len(runs) < total_count:
        yield build_element(
            "p",
            f"From here on, the page shows {len(runs)} of the {total_count} runs. For another, "
            "run hopejax report on its directory.",
        )
    yield build_table(["Run", "Parameters", "Multiply-adds per image"], rows)


def render_config(groups: Sequence[RunGroup]) -> Iterator[Html]:
    """Yields the config fields and library versions of `groups`, with their differences first."""
    fields_by_group = [_format_group_fields(group) for group in groups]
    differing_rows = []
    common_rows = []
    for name in dict.fromkeys(name for fields in fields_by_group for name in fields):
        values = [fields.get(name, "") for fields in fields_by_group]
        if len(set(values)) > 1:
            differing_rows.append([name, *values])
        else:
            common_rows.append([name, values[0]])
    yield build_element("h2", "Config")
    if differing_rows:
        yield build_table(["Differences", *map(build_run_label, groups)], differing_rows)
    summary = "Config and library versions" + (" in common" if len(groups) > 1 else "")
    common_table = build_table(["Field", "Value"], common_rows)
    yield build_element("details", build_element("summary", summary), common_table)


def _format_group_fields(group: RunGroup) -> dict[str, str]:
    """Lists the distinct values of each config field and library version in the runs of `group`."""
    values_by_field: dict[str, list[str]] = {}
    for run in group.runs:
        fields = get_active_fields(run.metadata.config.to_dict()) | run.metadata.versions
        for name, value in fields.items():
            values_by_field.setdefault(name, []).append(str(value))
    return {name: ", ".join(dict.fromkeys(values)) for name, values in values_by_field.items()}

"""Regenerates the tables of docs/results.md from the result files in results/, without training.

Each table shows the sweep configs of the commands in the code block above it. With --check, the
script writes nothing, and fails if a table is out of date or a result file is in no table.
"""

import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from hopejax.commands import dispatch
from hopejax.commands.sweep import parse_sweep_arguments
from hopejax.config.fields import ConfigValues
from hopejax.models import is_hope
from hopejax.runs.metrics import COSINE_PREFIX, get_kernel_metrics
from hopejax.sweeps.formatting import find_varied_fields, format_interval, format_markdown_table
from hopejax.sweeps.grid import SweepConfig, Trial, compute_settings_digest
from hopejax.sweeps.results import ResultStore, TrialResult
from hopejax.sweeps.summary import (
    ConfidenceInterval,
    SummaryRow,
    compute_confidence_interval,
    compute_paired_differences,
    summarize_results,
)

Record = dict[str, Any]  # One row of a Markdown table, keyed by column name.

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGE_PATH = REPOSITORY_ROOT / "docs" / "results.md"
_METHODS = ("baseline", "LIN", "rescaling alone", "penalty alone", "exact", "HOPE")
_OPTIMIZER_LABELS = {"sgd": "SGD", "nesterov": "SGD", "adamw": "Adam", "muon": "Muon"}
_SECTION_PATTERN = re.compile(
    r"(?P<header>```sh\n(?P<script>[^`]*)```\n\n<!-- table(?:: (?P<layout>\w+))? -->\n)"
    r".*?(?P<footer><!-- end -->)",
    re.DOTALL,
)


class SweepGroup:
    """The combined sweeps of the shell script `script`, with their results in `store`.

    Attributes:
        trial_names: Names of all trials of the sweeps.
        rows: The summary rows of the sweeps.
        error_rows: The elements of `rows` that hold the error of a sweep config.
    """

    def __init__(self, script: str, store: ResultStore) -> None:
        self._store = store
        self._configs_by_digest: dict[str, SweepConfig] = {}
        self._seeds = range(0)
        # The shell expands the script, with a `python` function that only prints its arguments.
        shell_command = ["sh", "-ec", f'python() {{ shift; echo "$@"; }}\n{script}']
        for line in subprocess.check_output(shell_command, text=True).splitlines():
            _, arguments = dispatch.parse_arguments(line.split())
            sweep_configs, seeds = parse_sweep_arguments(arguments)
            for config in sweep_configs:
                self._configs_by_digest[compute_settings_digest(config.settings)] = config
            self._seeds = max(self._seeds, seeds, key=len)
            table = arguments.table

        all_configs = list(self._configs_by_digest.values())
        self.trial_names = {
            Trial(config, seed).name for config in all_configs for seed in self._seeds
        }
        self.rows = summarize_results(all_configs, self._seeds, store, table)
        self.error_rows = [row for row in self.rows if row.measure == "error"]

    def get_results(self, row: SummaryRow) -> list[TrialResult]:
        """Returns the results of the finished trials that `row` aggregates."""
        sweep_config = self._configs_by_digest[compute_settings_digest(row.settings)]
        return self._store.get_results(Trial(sweep_config, seed) for seed in self._seeds)


def _format_mean(interval: ConfidenceInterval, format_spec: str = ".2f") -> str:
    return "not run" if interval.mean is None else format_interval(interval, format_spec)


def _format_training_time(results: Sequence[TrialResult]) -> str:
    """Formats the median time that `results` spent in training steps, excluding evaluation."""
    if not results:
        return ""
    seconds = statistics.median(
        result.last_epoch["step"] * result.config["batch_size"] / result.images_per_second
        for result in results
    )
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.1f} min"


def _format_mean_cosine(results: Iterable[TrialResult]) -> str:
    cosines = []
    for result in results:
        cosines += get_kernel_metrics(result.last_epoch, COSINE_PREFIX).values()
    return f"{statistics.fmean(cosines):.1g}" if cosines else ""


def _format_hardware(results: Iterable[TrialResult]) -> str:
    return "; ".join(sorted({result.hardware.removeprefix("1 x NVIDIA ") for result in results}))


def _build_variant_records(sweeps: SweepGroup) -> list[Record]:
    """Returns a record for each variant in `sweeps`, with its error and paired differences."""
    records = []
    for row in sweeps.error_rows:
        results = sweeps.get_results(row)
        is_reproduction = row.paper_value is not None and not row.recipe_differences
        record: Record = {
            "variant": row.settings["variant"],
            row.metric: _format_mean(row.interval),
            "paper": f"{row.paper_value:.2f}" if is_reproduction else "",
            "HOPE - LIN": "",
            "HOPE - baseline": "",
            "seeds": row.interval.seed_count,
            "cosine": _format_mean_cosine(results),
            "time": _format_training_time(results),
            "hardware": _format_hardware(results),
        }
        for other_row in sweeps.rows:
            if other_row.settings == row.settings and other_row.measure.startswith("HOPE"):
                record[other_row.measure] = _format_mean(other_row.interval, "+.2f")
        records.append(record)
    return records


def _format_changed_settings(row: SummaryRow, reference_row: SummaryRow) -> str:
    """Formats the fields other than `variant` in which `row` differs from `reference_row`."""
    changed_fields = find_varied_fields([row, reference_row])[1:]
    return ", ".join(
        f"{name}={value}" for name, value in row.settings.items() if name in changed_fields
    )


def _build_setting_records(sweeps: SweepGroup) -> list[Record]:
    """Returns a record for each combination of settings in `sweeps`, with a column per variant."""
    rows_by_label: dict[str, list[SummaryRow]] = {}
    for row in sweeps.error_rows:
        label = _format_changed_settings(row, sweeps.error_rows[0])
        rows_by_label.setdefault(label, []).append(row)

    records = []
    for label, rows in rows_by_label.items():
        record = {"change from the first row": label or "none"}
        all_results = []
        for row in rows:
            results = sweeps.get_results(row)
            all_results += results
            time_suffix = f" in {_format_training_time(results)}" if results else ""
            record[row.settings["variant"]] = _format_mean(row.interval) + time_suffix
        record["cosine"] = _format_mean_cosine(sweeps.get_results(rows[0]))
        record["hardware"] = _format_hardware(all_results)
        records.append(record)
    return records


def _get_method_label(settings: ConfigValues) -> str:
    if not is_hope(settings["variant"]):
        return "baseline" if settings["variant"] == "baseline" else "LIN"
    if settings["constraint"] == "stiefel":
        return "exact"
    if not settings["beta"]:
        return "rescaling alone"
    return "HOPE" if settings["normalize_filters"] else "penalty alone"


def _get_recipe_label(settings: ConfigValues) -> str:
    label = _OPTIMIZER_LABELS[settings["optimizer"]]
    if settings["batch_norm"]:
        label += ", batch norm"
    if settings["augment"]:
        label += ", augmented"
    return label


def _group_errors(sweeps: SweepGroup) -> dict[str, dict[str, dict[int, float]]]:
    """Returns the errors in `sweeps` by recipe, method and seed.

    The methods of one recipe may differ in their tuned hyperparameters.
    """
    errors: dict[str, dict[str, dict[int, float]]] = {}
    for row in sweeps.error_rows:
        errors_by_method = errors.setdefault(_get_recipe_label(row.settings), {})
        errors_by_method[_get_method_label(row.settings)] = {
            result.seed: result.last_epoch["test_error"] for result in sweeps.get_results(row)
        }
    return errors


def _build_method_records(sweeps: SweepGroup) -> list[Record]:
    """Returns each method's errors in `sweeps`, followed by HOPE's paired differences."""
    errors_by_recipe = _group_errors(sweeps)
    values_by_label: dict[str, dict[str, str]] = {}
    for method in _METHODS:
        for recipe, errors in errors_by_recipe.items():
            if method in errors:
                interval = compute_confidence_interval(list(errors[method].values()))
                values_by_label.setdefault(method, {})[recipe] = _format_mean(interval)
    for control in ("LIN", "baseline"):
        for recipe, errors in errors_by_recipe.items():
            if control in errors:
                differences = compute_paired_differences(errors["HOPE"], errors[control])
                values = values_by_label.setdefault(f"HOPE - {control}", {})
                values[recipe] = _format_mean(compute_confidence_interval(differences), "+.2f")
    return [{"": label, **values} for label, values in values_by_label.items()]


def _build_paper_comparison_records(
    sweeps: SweepGroup,
    row_label_fn: Callable[[ConfigValues], str],
    column_label_fn: Callable[[ConfigValues], str],
) -> list[Record]:
    """Pivots the errors in `sweeps` by the two label functions, with the paper's in parentheses."""
    records: dict[str, Record] = {}
    for row in sweeps.error_rows:
        label = row_label_fn(row.settings)
        record = records.setdefault(label, {"": label})
        column = column_label_fn(row.settings)
        record[column] = f"{_format_mean(row.interval)} ({row.paper_value:.2f})"
    return list(records.values())


def _build_feature_records(sweeps: SweepGroup) -> list[Record]:
    """Returns the errors in `sweeps` by feature learning method and number of components."""
    return _build_paper_comparison_records(
        sweeps,
        row_label_fn=lambda settings: settings["features"],
        column_label_fn=lambda settings: f"K = {settings['components']:,}",
    )


def _get_classifier_label(settings: ConfigValues) -> str:
    if settings["features"] == "none":
        return "a plain network on pixels"
    classifier = "linear classifier" if settings["network"] == "linear" else "HOPE network"
    return f"a {classifier} on HOPE's features"


def _build_label_count_records(sweeps: SweepGroup) -> list[Record]:
    """Returns the errors in `sweeps` by classifier and number of labelled images."""
    return _build_paper_comparison_records(
        sweeps,
        row_label_fn=_get_classifier_label,
        column_label_fn=lambda settings: f"{settings['labelled_images'] or 60000:,} labels",
    )


def _aggregate_metric(
    results: Sequence[TrialResult], key: str, scale: float = 1
) -> ConfidenceInterval:
    """Returns the mean and interval over `results` of the final metric `key`, times `scale`."""
    return compute_confidence_interval([scale * result.last_epoch[key] for result in results])


def _build_signal_records(sweeps: SweepGroup) -> list[Record]:
    """Returns a record of signal statistics for each projection and sweep config in `sweeps`."""
    first_metrics = sweeps.get_results(sweeps.error_rows[0])[0].last_epoch
    records = []
    for number, kernel in enumerate(get_kernel_metrics(first_metrics, COSINE_PREFIX), 1):
        for row in sweeps.error_rows:
            results = sweeps.get_results(row)
            cosine = _aggregate_metric(results, COSINE_PREFIX + kernel)
            correlation = _aggregate_metric(results, f"mean_correlation/{kernel}")
            variance = _aggregate_metric(results, f"variance_kept/{kernel}", scale=100)
            pca_variance = _aggregate_metric(results, f"pca_variance_kept/{kernel}", scale=100)
            random_variance = 100 * first_metrics[f"random_variance_kept/{kernel}"]
            record = {
                "projection": number,
                "method": "HOPE" if is_hope(row.settings["variant"]) else "LIN",
                "cosine": f"{cosine.mean:.1g}",
                "correlation": _format_mean(correlation),
                "variance kept, %": _format_mean(variance, ".0f"),
                "by PCA": f"{pca_variance.mean:.1f}",
                "at random": f"{random_variance:.0f}",
            }
            records.append(record)
    return records


# The keys are the names that a comment `<!-- table: NAME -->` in the page can have.
_LAYOUT_FNS = {
    "signal": _build_signal_records,
    "methods": _build_method_records,
    "features": _build_feature_records,
    "labels": _build_label_count_records,
}


def _format_table(sweeps: SweepGroup, layout: str | None) -> str:
    """Formats `sweeps` as a Markdown table with `layout`, omitting any empty column."""
    variants = [row.settings["variant"] for row in sweeps.error_rows]
    if layout:
        records = _LAYOUT_FNS[layout](sweeps)
    elif len(set(variants)) == len(variants):
        records = _build_variant_records(sweeps)
    else:
        records = _build_setting_records(sweeps)
    all_columns = dict.fromkeys(column for record in records for column in record)
    columns = [
        column for column in all_columns if any(record.get(column, "") != "" for record in records)
    ]
    return format_markdown_table(
        [{column: record.get(column, "") for column in columns} for record in records]
    )


def main() -> None:
    """Rewrites the tables of the page, or only verifies them if --check is given."""
    store = ResultStore(REPOSITORY_ROOT / "results")
    page = PAGE_PATH.read_text("utf-8")
    listed_trial_names = set()

    def render_section(match: re.Match) -> str:
        sweeps = SweepGroup(match["script"], store)
        listed_trial_names.update(sweeps.trial_names)
        return f"{match['header']}{_format_table(sweeps, match['layout'])}\n\n{match['footer']}"

    updated_page, section_count = _SECTION_PATTERN.subn(render_section, page)
    table_count = page.count("<!-- table")
    if section_count != table_count:
        sys.exit(
            f"Each of the {table_count} tables in {PAGE_PATH} must directly follow an sh code "
            f"block, but only {section_count} do."
        )
    if "--check" not in sys.argv:
        PAGE_PATH.write_text(updated_page, "utf-8")
    elif updated_page != page:
        sys.exit(f"{PAGE_PATH} is out of date. Run scripts/results_page.py without --check.")
    unlisted_names = sorted({path.stem for path in store.directory.iterdir()} - listed_trial_names)
    if unlisted_names:
        sys.exit(
            f"Each file in {store.directory} must be in a table of {PAGE_PATH}, but these are in "
            f"none: {', '.join(unlisted_names)}."
        )


if __name__ == "__main__":
    main()

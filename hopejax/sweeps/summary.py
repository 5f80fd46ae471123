"""Aggregation of trial results into errors, paired differences and throughputs."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from scipy.special import stdtrit

from hopejax.config.fields import ConfigValues
from hopejax.runs.metrics import get_eval_split_name
from hopejax.sweeps import mnist_paper, paper
from hopejax.sweeps.consistency import get_input_fingerprints, validate_consistent_inputs
from hopejax.sweeps.grid import SweepConfig, Trial, compute_settings_digest
from hopejax.sweeps.results import ResultStore, TrialResult, get_values_by_seed
from hopejax.variants import get_lin_variant, is_hope


class ConfidenceInterval(NamedTuple):
    """A mean over seeds, with its 95% confidence interval.

    Attributes:
        mean: The mean, or None without any seed.
        margin: Half the width of the interval, or None with fewer than two seeds.
        seed_count: Number of seeds.
    """

    mean: float | None
    margin: float | None
    seed_count: int


class SummaryRow(NamedTuple):
    """One row of a sweep's output.

    Attributes:
        settings: The config fields that affect the result.
        measure: "error", "HOPE - LIN", "HOPE - baseline" or "speed".
        metric: Name of the aggregated quantity, such as "validation top-1 error".
        interval: The mean of that quantity, with its confidence interval.
        diverged_count: Number of seeds that are excluded from `interval` because they diverged.
        paper_value: The corresponding value in the paper, or None.
        paper_dataset: Label of the dataset of `paper_value`, or "".
        recipe_differences: Descriptions of the differences from the recipe of `paper_value`.
        hardware: The hardware and dtypes of the trials.
    """

    settings: ConfigValues
    measure: str
    metric: str
    interval: ConfidenceInterval
    diverged_count: int
    paper_value: float | None
    paper_dataset: str
    recipe_differences: tuple[str, ...]
    hardware: str


def compute_confidence_interval(values: Sequence[float]) -> ConfidenceInterval:
    """Computes the mean of `values` and its 95% Student's t confidence interval."""
    count = len(values)
    if count < 2:
        return ConfidenceInterval(values[0] if values else None, None, count)
    margin = float(stdtrit(count - 1, 0.975)) * statistics.stdev(values) / math.sqrt(count)
    return ConfidenceInterval(statistics.fmean(values), margin, count)


def compute_paired_differences(
    errors: dict[int, float], control_errors: dict[int, float]
) -> list[float]:
    """Returns `errors[seed] - control_errors[seed]` for each seed that both contain."""
    return [errors[seed] - control_errors[seed] for seed in errors if seed in control_errors]


def get_control_digests(settings: ConfigValues) -> dict[str, str]:
    """Returns the digests of the "LIN" and "baseline" controls of `settings`, if it is HOPE."""
    if not is_hope(settings["variant"]):
        return {}
    control_variants = {"LIN": get_lin_variant(settings["variant"]), "baseline": "baseline"}
    return {
        label: compute_settings_digest(settings | {"variant": variant})
        for label, variant in control_variants.items()
    }


def _format_hardware(results: Sequence[TrialResult]) -> str:
    return "; ".join(sorted({f"{result.hardware}, {result.dtype}" for result in results}))


class _ConfigSummary:
    """Aggregates the results of one sweep config, and compares them with the paper's.

    Args:
        settings: The config fields that affect the result.
        results: Results of its finished trials.
        table: Name of the paper's table that the sweep reproduces, or None.
    """

    def __init__(
        self, settings: ConfigValues, results: list[TrialResult], table: str | None
    ) -> None:
        self.settings = settings
        self.results = results
        self._paper_result = paper.find_nearest_result(settings, table)
        if self._paper_result:
            self._uses_top5 = self._paper_result.is_imagenet
        else:
            self._uses_top5 = table == paper.IMAGENET_TABLE

    def build_error_row(self) -> SummaryRow:
        """Builds the summary row with the mean error over the seeds that did not diverge."""
        top_k = 5 if self._uses_top5 else 1
        errors = self._get_errors_by_seed(self._uses_top5)
        return SummaryRow(
            settings=self.settings,
            measure="error",
            metric=f"{get_eval_split_name(self.settings)} top-{top_k} error",
            interval=compute_confidence_interval(list(errors.values())),
            diverged_count=sum(result.diverged for result in self.results),
            paper_value=self._paper_result.error if self._paper_result else None,
            paper_dataset=self._paper_result.dataset_label if self._paper_result else "",
            recipe_differences=tuple(self._list_recipe_differences()),
            hardware=_format_hardware(self.results),
        )

    def build_difference_row(self, control: "_ConfigSummary", measure: str) -> SummaryRow:
        """Builds the row of this config's mean error minus that of `control`, paired by seed.

        Args:
            control: Summary of the config whose errors are subtracted.
            measure: Label of the row, such as "HOPE - LIN".
        """
        differences = compute_paired_differences(
            self._get_errors_by_seed(self._uses_top5), control._get_errors_by_seed(self._uses_top5)
        )
        common_seeds = {result.seed for result in self.results}
        common_seeds &= {result.seed for result in control.results}
        paired_results = [
            result for result in self.results + control.results if result.seed in common_seeds
        ]
        row = self.build_error_row()._replace(
            measure=measure,
            interval=compute_confidence_interval(differences),
            diverged_count=len(common_seeds) - len(differences),
            hardware=_format_hardware(paired_results),
        )
        if not (self._paper_result and control._paper_result):
            return row._replace(paper_value=None, paper_dataset="")
        recipe_differences = [*row.recipe_differences, *control._list_recipe_differences()]
        return row._replace(
            paper_value=round(self._paper_result.error - control._paper_result.error, 2),
            recipe_differences=tuple(dict.fromkeys(recipe_differences)),
        )

    def build_throughput_rows(self) -> list[SummaryRow]:
        """Builds one row with the mean throughput for each combination of hardware and dtype.

        If no trial has a throughput, the result is a single row whose mean is None.
        """
        throughputs_by_hardware: dict[str, list[float]] = {}
        for result in self.results:
            if result.images_per_second and not result.diverged:
                throughputs = throughputs_by_hardware.setdefault(_format_hardware([result]), [])
                throughputs.append(result.images_per_second)
        row = self.build_error_row()._replace(measure="speed", metric="images/s")
        if self._paper_result:
            # The paper reports one throughput for both CIFAR datasets.
            row = row._replace(
                paper_value=self._paper_result.images_per_second,
                paper_dataset=self._paper_result.dataset_label.partition("-")[0],
            )
        return [
            row._replace(interval=compute_confidence_interval(throughputs), hardware=hardware)
            for hardware, throughputs in (throughputs_by_hardware or {"": []}).items()
        ]

    def _get_errors_by_seed(self, uses_top5: bool) -> dict[int, float]:
        return get_values_by_seed(self.results, "test_top5_error" if uses_top5 else "test_error")

    def _list_recipe_differences(self) -> list[str]:
        paper_result = self._paper_result
        if not paper_result:
            return []
        differences = [mnist_paper.RECIPE_DIFFERENCE] if paper_result.is_mnist else []
        fields = paper_result.find_differing_fields(self.settings)
        for name in fields:
            differences.append(
                f"{name}={self.settings[name]} (paper: {paper_result.settings[name]})"
            )
        # A dataset with the paper's name may still be a subset of the paper's dataset.
        if self.results and "dataset" not in fields and "validation" not in fields:
            train_count = self.results[0].train_images
            test_count = self.results[0].test_images
            if not paper_result.matches_image_counts(train_count, test_count):
                expected_train_count, expected_test_count = paper_result.image_counts
                differences.append(
                    f"{train_count} training and {test_count} test images "
                    f"(paper: {expected_train_count} and {expected_test_count})"
                )
        return differences


def summarize_results(
    sweep_configs: Sequence[SweepConfig], seeds: range, store: ResultStore, table: str | None = None
) -> list[SummaryRow]:
    """Aggregates the results of a sweep over its seeds.

    Args:
        sweep_configs: Configs of the sweep.
        seeds: Seeds to aggregate.
        store: Results of the finished trials.
        table: Name of the paper's table that the sweep reproduces, if any.

    Returns:
        The error of each config, then the differences between each HOPE config and its
        unconstrained (LIN) and baseline variants in `sweep_configs`, and then the throughputs.

    Raises:
        HopejaxError: If the results used different inputs with the same name.
    """
    summaries_by_digest = {}
    for sweep_config in sweep_configs:
        results = store.get_results(Trial(sweep_config, seed) for seed in seeds)
        digest = compute_settings_digest(sweep_config.settings)
        summaries_by_digest[digest] = _ConfigSummary(sweep_config.settings, results, table)
    summaries = summaries_by_digest.values()
    validate_consistent_inputs(
        get_input_fingerprints(result) for summary in summaries for result in summary.results
    )

    rows = [summary.build_error_row() for summary in summaries]
    for summary in summaries:
        for label, digest in get_control_digests(summary.settings).items():
            control = summaries_by_digest.get(digest)
            if control:
                rows.append(summary.build_difference_row(control, f"HOPE - {label}"))
    for summary in summaries:
        rows += summary.build_throughput_rows()
    return rows

"""Discovery and loading of the runs that a report shows."""

import dataclasses
import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from hopejax.analysis.kernel_plots import compute_off_diagonal_cosines
from hopejax.analysis.plot_style import LINE_STYLES, LineStyle
from hopejax.config.fields import (
    ConfigValues,
    FieldRole,
    get_active_fields,
    get_fields_with_role,
    has_features,
    is_builtin_network,
)
from hopejax.errors import HopejaxError
from hopejax.factory import create_model_adapter
from hopejax.models.features import COLLECTION, MODULE_NAME
from hopejax.models.traced_costs import count_network_multiply_adds
from hopejax.runs.config_names import format_config_names, get_config_sort_key
from hopejax.runs.directory import RunDirectory
from hopejax.runs.error_analysis import ErrorAnalysis, read_error_analysis
from hopejax.runs.metadata import RunMetadata
from hopejax.runs.paths import is_run_directory
from hopejax.runs.restore import get_projections, restore_run
from hopejax.support.sampling import sample_evenly

_MAX_FILTERS = 1024
_MAX_RECORDS = 4000  # Of each log, for all runs together. Parsing them dominates a large report.
_TRIAL_NAME = re.compile(r"(\w+-[0-9a-f]{12})-seed\d+")

logger = logging.getLogger("hopejax")


@dataclasses.dataclass
class RunSummary:
    """Holds the data of one run that a report displays.

    Attributes:
        name: Display name of the run.
        line_style: Style of its lines in all charts.
        directory: The run directory.
        metadata: The contents of config.json.
        dynamics: Evenly spaced records of dynamics.jsonl.
        history: Evenly spaced records of metrics.jsonl, including the last.
        error_analysis: The details of the last evaluation in `history`, if they are stored. This
            and the following fields are set by `load_run_details`.
        multiply_adds: Multiply-adds in the forward pass of one image, or None if unknown.
        confusions: [true label, predicted label, count] of the most frequent errors. This and the
            following fields are empty without a checkpoint.
        parameter_count: Number of trainable parameters.
        cosines: The absolute cosine matrix by kernel name, for a sample of the kernels and at most
            `_MAX_FILTERS` filters of each.
        filter_counts: Number of filters of every kernel, including those that `cosines` omits.
        feature_params: Variables of the unsupervised feature layer, if the network has one.
    """

    name: str
    line_style: LineStyle
    directory: RunDirectory
    metadata: RunMetadata
    dynamics: list[dict[str, Any]]
    history: list[dict[str, Any]]
    error_analysis: ErrorAnalysis | None = None
    multiply_adds: int | None = None
    confusions: list[list[int]] = dataclasses.field(default_factory=list)
    parameter_count: int | None = None
    cosines: dict[str, np.ma.MaskedArray] = dataclasses.field(default_factory=dict)
    filter_counts: dict[str, int] = dataclasses.field(default_factory=dict)
    feature_params: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)


class RunGroup(NamedTuple):
    """Holds the runs that share a line in each chart: a sweep config's seeds, or one other run.

    Attributes:
        name: Display name of the group.
        line_style: Style of its lines in all charts.
        runs: The runs, by ascending seed.
    """

    name: str
    line_style: LineStyle
    runs: list[RunSummary]


def list_runs(groups: Sequence[RunGroup]) -> list[RunSummary]:
    """Returns the runs of all `groups`."""
    return [run for group in groups for run in group.runs]


def is_trial_directory(path: Path) -> bool:
    """Returns whether `path` has the name "VARIANT-HASH-seedN" of a sweep's trial."""
    return bool(_TRIAL_NAME.fullmatch(path.name))


def find_runs(workdirs: Sequence[str | Path]) -> tuple[list[Path], list[Path]]:
    """Expands the sweep directories among `workdirs` into their run directories.

    Returns:
        Two lists of distinct run directories: those to include in the report, and the sweep runs
        that are omitted because they have neither an evaluation nor converted weights.
    """
    run_paths: list[Path] = []
    omitted_paths: list[Path] = []
    for workdir in workdirs:
        directory = RunDirectory(workdir)
        nested_paths = [] if is_run_directory(directory.path) else directory.list_nested_runs()
        if not nested_paths:
            run_paths.append(directory.path)
        for path in nested_paths:
            paths = run_paths if _has_result(RunDirectory(path)) else omitted_paths
            paths.append(path)
    return list(dict.fromkeys(run_paths)), list(dict.fromkeys(omitted_paths))


def _has_result(directory: RunDirectory) -> bool:
    if directory.has_metrics():
        return True
    return bool(directory.checkpoints.all_steps() and directory.read_metadata().conversion)


def name_run_groups(run_paths: Sequence[Path]) -> dict[str, list[Path]]:
    """Groups the trials among `run_paths` by config, and returns the groups by display name.

    A config is named by the fields in which it differs from the others. A run that is not a sweep's
    trial is a group of its own, and is named by its path.
    """
    common_parent = os.path.commonpath([path.parent for path in run_paths])
    groups = {}
    paths_by_prefix: dict[Path, list[Path]] = {}
    for path in run_paths:
        relative_path = path.relative_to(common_parent)
        match = _TRIAL_NAME.fullmatch(path.name)
        if match:
            paths_by_prefix.setdefault(relative_path.with_name(match[1]), []).append(path)
        else:
            groups[str(relative_path)] = [path]

    configs = {prefix: _read_trial_fields(paths[0]) for prefix, paths in paths_by_prefix.items()}
    prefixes = sorted(configs, key=lambda prefix: get_config_sort_key(configs[prefix]))
    names = format_config_names([configs[prefix] for prefix in prefixes])
    name_counts = Counter([*groups, *names])
    for prefix, name in zip(prefixes, names, strict=True):
        # config.json does not tell two custom networks or parts apart.
        unique_name = name if name_counts[name] == 1 else f"{name} ({prefix})"
        groups[unique_name] = paths_by_prefix[prefix]
    return groups


def _read_trial_fields(path: Path) -> ConfigValues:
    """Reads the config fields that affect the result of the run at `path`, except for the seed."""
    fields = get_active_fields(RunDirectory(path).read_metadata().config.to_dict())
    excluded_fields = ("seed", *get_fields_with_role(FieldRole.LOCAL))
    return {name: value for name, value in fields.items() if name not in excluded_fields}


def load_run_groups(paths_by_name: dict[str, list[Path]]) -> list[RunGroup]:
    """Loads the logs of the runs in `paths_by_name`, a result of `name_run_groups`.

    If there are more groups than distinct line styles, it loads an evenly spaced sample.

    Raises:
        HopejaxError: If a run is unreadable.
    """
    names = sample_evenly(list(paths_by_name), len(LINE_STYLES))
    run_count = sum(len(paths_by_name[name]) for name in names)
    max_record_count = max(10, _MAX_RECORDS // run_count)
    groups = []
    for name, line_style in zip(names, LINE_STYLES, strict=False):
        runs = []
        for directory in map(RunDirectory, paths_by_name[name]):
            metadata = directory.read_metadata()
            is_trial = is_trial_directory(directory.path)
            run = RunSummary(
                name=f"{name}, seed={metadata.config.seed}" if is_trial else name,
                line_style=line_style,
                directory=directory,
                metadata=metadata,
                dynamics=directory.dynamics.read_records(max_record_count),
                history=directory.read_history(max_record_count),
            )
            runs.append(run)
        runs.sort(key=lambda run: run.metadata.config.seed)
        groups.append(RunGroup(name, line_style, runs))
    return groups


def load_run_details(run: RunSummary, max_kernel_count: int) -> None:
    """Reads the latest checkpoint and the error analysis of `run` into its remaining fields.

    `run.history` is replaced by that of the checkpoint, so that all fields describe one step.
    `run.cosines` gets at most `max_kernel_count` evenly spaced kernels.

    Raises:
        HopejaxError: If the checkpoints are corrupt, or if the run has neither records nor
            converted weights.
    """
    metadata = run.metadata
    path = run.directory.path
    has_checkpoint = bool(run.directory.checkpoints.all_steps())
    if has_checkpoint:
        _, inference_state, checkpoint = restore_run(path)
        run.history = checkpoint.history
        run.confusions = checkpoint.confusions
        run.parameter_count = sum(array.size for array in jax.tree.leaves(inference_state.params))
        kernels = get_projections(metadata, inference_state)
        run.filter_counts = {name: kernel.shape[-1] for name, kernel in kernels.items()}
        for name in sample_evenly(list(kernels), max_kernel_count):
            run.cosines[name] = compute_off_diagonal_cosines(kernels[name][..., :_MAX_FILTERS])
        if has_features(metadata.config):
            run.feature_params = inference_state.collections[COLLECTION][MODULE_NAME]
    elif run.history:
        logger.warning("%s has no checkpoint, so the report omits its weights.", path)
    if not (run.history or run.dynamics or (metadata.conversion and has_checkpoint)):
        raise HopejaxError(
            f"A report requires an evaluation or a dynamics record, got neither for the run in "
            f"{path}, which has not finished an epoch yet. Continue training it first."
        )
    if run.history:
        run.error_analysis = read_error_analysis(path, run.history[-1]["step"])
    run.multiply_adds = _find_multiply_adds(run)


def _find_multiply_adds(run: RunSummary) -> int | None:
    """Returns the stored count of `run`, or else computes it if that needs no custom code."""
    if run.error_analysis:
        return run.error_analysis.multiply_adds or None
    metadata = run.metadata
    if not is_builtin_network(metadata.config):
        return None
    adapter = create_model_adapter(metadata.config, len(metadata.class_names), metadata.image_shape)
    return count_network_multiply_adds(adapter)

"""The schema of a run's error_analysis.npz, and its serialization.

The file holds what the report cannot compute without the dataset or a custom network's code. It has
its own format version, because a run is complete without it. It has no pixels, so that sharing a
run does not disclose test images.
"""

import io
import logging
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hopejax.runs.paths import ERROR_ANALYSIS_FILE
from hopejax.support.disk import write_atomically

FORMAT_VERSION = 2

logger = logging.getLogger("hopejax")


class ErrorAnalysis(NamedTuple):
    """Holds the details of one evaluation. The field names are part of the file format.

    Attributes:
        step: Number of training steps at the evaluation.
        multiply_adds: Multiply-adds in the forward pass of one image, or 0 if unknown.
        confusion_counts: The nonzero entries of the confusion matrix, as in `EvalMetrics`.
        mistake_classes: The true and predicted class (M, 2) of the most confident mistakes.
        mistake_confidences: Their predicted classes' probabilities (M,), in descending order.
        mistake_locations: Their file names or other locations (M,) in the dataset.
        mistake_keys: The hashes (M,) of their pixels, as in `Split.keys`. None in format 1.
        mistake_thumbnails: Their uint8 RGB images (M, H, W, 3), which only format 1 has.
    """

    step: int
    multiply_adds: int
    confusion_counts: np.ndarray
    mistake_classes: np.ndarray
    mistake_confidences: np.ndarray
    mistake_locations: np.ndarray
    mistake_keys: np.ndarray | None = None
    mistake_thumbnails: np.ndarray | None = None


def write_error_analysis(run_path: Path, analysis: ErrorAnalysis) -> None:
    """Writes `analysis` to the run directory at `run_path`, replacing the previous one."""
    buffer = io.BytesIO()
    arrays = {name: value for name, value in analysis._asdict().items() if value is not None}
    np.savez(buffer, format_version=FORMAT_VERSION, **arrays)
    write_atomically(run_path / ERROR_ANALYSIS_FILE, buffer.getvalue())


def read_error_analysis(run_path: Path, step: int) -> ErrorAnalysis | None:
    """Reads the analysis of the evaluation at `step` from the run directory at `run_path`.

    Returns:
        The analysis, or None if the file is missing or describes another step. An unreadable file
        also gives None, with a logged warning.
    """
    path = run_path / ERROR_ANALYSIS_FILE
    if not path.exists():
        return None
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            version = arrays["format_version"]
            if version > FORMAT_VERSION:
                raise ValueError(f"format_version must be <= {FORMAT_VERSION}, got {version}")
            # Indexing with () converts an array without axes to a scalar.
            fields = {name: arrays[name][()] for name in ErrorAnalysis._fields if name in arrays}
            analysis = ErrorAnalysis(**fields)
    except (ValueError, EOFError, KeyError, TypeError, zipfile.BadZipFile) as error:
        logger.warning("Skipping %s, which is corrupt or from a newer hopejax: %s", path, error)
        return None
    return analysis if analysis.step == step else None

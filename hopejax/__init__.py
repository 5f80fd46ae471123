"""Hybrid Orthogonal Projection and Estimation (HOPE) in JAX and Flax.

Exports and submodules are imported on first use, so that the processes that decode images do not
import JAX.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

_EXPORTS_BY_MODULE = {
    "hopejax.core.axes": ["KernelAxes"],
    "hopejax.core.diagnostics": ["KernelStats", "orthogonality_report"],
    "hopejax.core.factorization": ["SplitKernel", "split_kernel"],
    "hopejax.core.operator": ["OperatorPenalty"],
    "hopejax.core.penalties": [
        "filter_correlations",
        "mutual_coherence",
        "orthogonal_penalty",
        "orthogonal_penalty_grad",
        "soft_orthogonality",
        "srip",
    ],
    "hopejax.core.signal_statistics": ["SignalStats", "signal_stats"],
    "hopejax.layers": ["HopeConv", "HopeDense", "Projection"],
    "hopejax.rewriter.optimize": ["optimize_for_cpu"],
    "hopejax.surgery.distillation": ["distill_model"],
    "hopejax.surgery.linen": ["collapse_model", "factorize_model"],
    "hopejax.transforms": [
        "TooManyFiltersWarning",
        "add_orthogonal_penalty",
        "hope",
        "normalize_filters",
        "orthonormalize",
        "record_dynamics",
        "recorded_dynamics",
        "stiefel",
    ],
    "hopejax.unsupervised.fitting": ["fit_mixture"],
    "hopejax.unsupervised.mixture": ["HopeMixture"],
}

if TYPE_CHECKING:  # Type checkers and editors cannot evaluate the table, so it is repeated here.
    from hopejax.core.axes import KernelAxes as KernelAxes
    from hopejax.core.diagnostics import KernelStats as KernelStats
    from hopejax.core.diagnostics import orthogonality_report as orthogonality_report
    from hopejax.core.factorization import SplitKernel as SplitKernel
    from hopejax.core.factorization import split_kernel as split_kernel
    from hopejax.core.operator import OperatorPenalty as OperatorPenalty
    from hopejax.core.penalties import filter_correlations as filter_correlations
    from hopejax.core.penalties import mutual_coherence as mutual_coherence
    from hopejax.core.penalties import orthogonal_penalty as orthogonal_penalty
    from hopejax.core.penalties import orthogonal_penalty_grad as orthogonal_penalty_grad
    from hopejax.core.penalties import soft_orthogonality as soft_orthogonality
    from hopejax.core.penalties import srip as srip
    from hopejax.core.signal_statistics import SignalStats as SignalStats
    from hopejax.core.signal_statistics import signal_stats as signal_stats
    from hopejax.layers import HopeConv as HopeConv
    from hopejax.layers import HopeDense as HopeDense
    from hopejax.layers import Projection as Projection
    from hopejax.rewriter.optimize import optimize_for_cpu as optimize_for_cpu
    from hopejax.surgery.distillation import distill_model as distill_model
    from hopejax.surgery.linen import collapse_model as collapse_model
    from hopejax.surgery.linen import factorize_model as factorize_model
    from hopejax.transforms import TooManyFiltersWarning as TooManyFiltersWarning
    from hopejax.transforms import add_orthogonal_penalty as add_orthogonal_penalty
    from hopejax.transforms import hope as hope
    from hopejax.transforms import normalize_filters as normalize_filters
    from hopejax.transforms import orthonormalize as orthonormalize
    from hopejax.transforms import record_dynamics as record_dynamics
    from hopejax.transforms import recorded_dynamics as recorded_dynamics
    from hopejax.transforms import stiefel as stiefel
    from hopejax.unsupervised.fitting import fit_mixture as fit_mixture
    from hopejax.unsupervised.mixture import HopeMixture as HopeMixture
else:
    __all__ = sorted(name for names in _EXPORTS_BY_MODULE.values() for name in names)


def __getattr__(name: str) -> Any:
    """Imports and returns the export or submodule `name`."""
    if name == "__version__":
        return importlib.import_module("hopejax.versions").VERSION
    for module_name, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(module_name), name)
            return globals()[name]
    if name.isidentifier() and importlib.util.find_spec(f"hopejax.{name}"):
        return importlib.import_module(f"hopejax.{name}")
    raise AttributeError(f"module 'hopejax' has no attribute {name!r}")


def __dir__() -> list[str]:
    """Lists the module's attributes, including the exports that are not imported yet."""
    return sorted(set(globals()).union(*_EXPORTS_BY_MODULE.values()))

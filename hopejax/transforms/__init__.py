"""Optax transformations that constrain, monitor or orthogonalize kernels and their updates."""

from hopejax.transforms._hope import FilterLengthsState, hope, normalize_filters
from hopejax.transforms._monitoring import record_dynamics, recorded_dynamics
from hopejax.transforms._muon import scale_by_muon
from hopejax.transforms._penalty import (
    OrthogonalPenaltyState,
    PenaltySpec,
    TooManyFiltersWarning,
    add_orthogonal_penalty,
)
from hopejax.transforms._stiefel import orthonormalize, stiefel

__all__ = [
    "FilterLengthsState",
    "OrthogonalPenaltyState",
    "PenaltySpec",
    "TooManyFiltersWarning",
    "add_orthogonal_penalty",
    "hope",
    "normalize_filters",
    "orthonormalize",
    "record_dynamics",
    "recorded_dynamics",
    "scale_by_muon",
    "stiefel",
]

"""HOPE for Flax NNX."""

from hopejax.nnx.distillation import distill_model
from hopejax.nnx.factorized import FactorizedLayer
from hopejax.nnx.layers import HopeConv, HopeDense, ModelLayer, Projection
from hopejax.nnx.surgery import collapse_model, factorize_model, get_ranks

__all__ = [
    "FactorizedLayer",
    "HopeConv",
    "HopeDense",
    "ModelLayer",
    "Projection",
    "collapse_model",
    "distill_model",
    "factorize_model",
    "get_ranks",
]

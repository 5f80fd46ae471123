"""Conversion of a trained network to a HOPE network, without labels."""

from hopejax.conversion.pipeline import ConversionResult, convert
from hopejax.conversion.transfer import plan_transfer

__all__ = ["ConversionResult", "convert", "plan_transfer"]

"""Factorizing, distilling and collapsing the layers of any Flax model."""

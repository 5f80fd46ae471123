"""Inference with trained models. Users import these functions from `hopejax.analysis`."""

"""Trains networks: the train step, the training loop, and their distribution over devices."""

from hopejax.training.resource_estimate import dry_run
from hopejax.training.stopping import Interrupted
from hopejax.training.trainer import train_and_evaluate

__all__ = ["Interrupted", "dry_run", "train_and_evaluate"]

"""The run directory: its metadata, checkpoints and metrics."""

"""Decodes batches in parallel, in worker processes."""

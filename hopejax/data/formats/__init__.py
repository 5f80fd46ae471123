"""Readers for dataset formats: archives, record files, image directories and label tables."""

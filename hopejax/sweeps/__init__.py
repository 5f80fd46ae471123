"""Sweeps over configs and seeds: expansion, training, result files and summary tables.

A *sweep config* is one combination of config fields. A *trial* trains one sweep config with one
seed. A *worker* trains trials one after another, concurrently with the other workers.
"""

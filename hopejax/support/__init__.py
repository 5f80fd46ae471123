"""Provides general utilities: paths, atomic writes, locks, host queries and string escaping."""

"""Scoring and building pages, in NumPy, over an engine."""

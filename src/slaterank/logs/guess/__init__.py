"""Guessing a config from a log."""

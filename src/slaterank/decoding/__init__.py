"""Filling a page slot by slot, over any backend."""

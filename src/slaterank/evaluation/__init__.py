"""Metrics with intervals, the report, and the A/B read-out."""

"""Simulated shops whose true rates are known. A released preset is frozen: figures are compared across releases."""

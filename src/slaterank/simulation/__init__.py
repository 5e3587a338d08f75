"""Simulated shops whose true rates are known. Their behaviour is frozen: figures are compared across releases."""

"""A simulated shop whose true rates are known. Its behaviour is frozen: figures are compared across releases."""

"""Derived inputs, one module per family. Each has `fields`, `views` and `compute`, as `family.Family` says."""

"""One module per file format. Each yields `RawBatch`es of untyped columns."""

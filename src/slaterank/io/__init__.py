"""Bytes to typed tables and back: finding files, one module per format, object storage and atomic writes."""

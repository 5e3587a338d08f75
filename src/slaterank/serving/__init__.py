"""The HTTP server: parse, call the library, format."""

"""Tables to validated, ordered pages."""

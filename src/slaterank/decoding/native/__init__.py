"""The loop over slots in C, for int8. The `step` graph and `decode.py` are its reference, and do whatever it cannot."""

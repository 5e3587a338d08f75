"""The int8 network and the greedy search in C. ONNX Runtime and `decode.py` are their reference in the tests."""

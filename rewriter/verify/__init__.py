"""Equivalence checking: the only users of ONNX Runtime."""

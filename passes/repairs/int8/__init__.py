"""Passes that make a quantized model run in INT8."""

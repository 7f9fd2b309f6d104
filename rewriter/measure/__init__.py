"""Timing on the GPU. TensorRT is imported only in worker processes."""

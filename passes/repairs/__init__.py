"""Exact rewrites of what TensorRT's parser refuses. docs/building.md has the sources."""

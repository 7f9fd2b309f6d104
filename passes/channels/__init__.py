"""Passes that pad, reorder or regroup channels by changing the weights."""

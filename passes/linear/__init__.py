"""Passes that merge linear operators into the convolution beside them."""
